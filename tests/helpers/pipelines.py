"""A tiny language model as a list of layers, and the one plain process that a pipeline of it must match."""

import torch
import torch.distributed as dist
from torch import nn
from twin import Twin, config_for, sgd

import shardwise
from shardwise import LayerSpec, PipelineModule, TiedLayerSpec

WORDS, WIDTH, CLIP = 19, 6, 0.25


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 14), nn.Linear(14, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def head(embedding, x):
    return nn.functional.linear(x, embedding.weight)


def layers(blocks=4, block=Block):
    return [
        TiedLayerSpec("words", nn.Embedding, WORDS, WIDTH),
        *(LayerSpec(block) for _ in range(blocks)),
        torch.tanh,
        TiedLayerSpec("words", nn.Embedding, WORDS, WIDTH, forward_fn=head),
    ]


def loss_fn(logits, labels):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def micro_batch(data_rank, number):
    """Its shape changes with both."""
    generator = torch.Generator().manual_seed(1000 * number + data_rank)
    return tuple(torch.randint(WORDS, (2, 2 + number % 2, 3 + (number + data_rank) % 3), generator=generator))


class Plain(nn.Module):
    """The same layers under the same names, without Shardwise."""

    def __init__(self, specs):
        super().__init__()
        self.specs, self.tied_modules = specs, nn.ModuleDict()
        for number, spec in enumerate(specs):
            if isinstance(spec, TiedLayerSpec):
                self.tied_modules[spec.key] = spec.build()
            elif isinstance(spec, LayerSpec | nn.Module):
                self.add_module(str(number), spec.build() if isinstance(spec, LayerSpec) else spec)

    def forward(self, x):
        for number, spec in enumerate(self.specs):
            if isinstance(spec, TiedLayerSpec):
                module = self.tied_modules[spec.key]
                x = spec.forward_fn(module, x) if spec.forward_fn else module(x)
            else:
                x = getattr(self, str(number), spec)(x)
        return x


class Job:
    """An engine and its twin. Every rank draws its own first values, as an unseeded script does."""

    def __init__(self, stages, zero, specs=layers, count=3, module=None, optimizer=sgd, data=micro_batch, **settings):
        torch.manual_seed(dist.get_rank())
        options = {"partition_method": "uniform", "loss_fn": loss_fn, **(module or {})}
        self.module = PipelineModule(specs(), stages, **options)
        self.config = config_for(zero, count, settings.pop("zero_options", None), gradient_clipping=CLIP, **settings)
        self.engine = shardwise.initialize(model=self.module, optimizer=optimizer, config=self.config)[0]
        plain = Plain(specs())
        plain.load_state_dict(shardwise.full_state_dict(self.module))
        self.twin, self.data, self.loss_fn, self.seen = Twin(plain, optimizer, clip=CLIP), data, options["loss_fn"], 0

    def next_batches(self):
        """This rank's, and those of all."""
        numbers = range(self.seen, self.seen + self.engine.gradient_accumulation_steps())
        self.seen, group = numbers.stop, self.engine.sequence_group
        own = [self.data(group.data_rank, number) for number in numbers]
        return iter(own), [self.data(rank, number) for rank in range(group.data_size) for number in numbers]

    def plain_loss(self, batches):
        return sum(self.loss_fn(self.twin.model(inputs), labels) for inputs, labels in batches) / len(batches)

    def assert_trains_alike(self, steps=2, tolerance=1e-5):
        for _ in range(steps):
            own, everyone = self.next_batches()
            loss, expected = self.engine.train_batch(own), self.plain_loss(everyone)
            expected.backward()
            norm = self.twin.update()
            assert norm > self.twin.clip, norm
            close = {"rtol": 10 * tolerance, "atol": 0}
            torch.testing.assert_close(loss.cpu(), expected.detach(), **close)
            torch.testing.assert_close(float(self.engine.get_global_grad_norm()), norm, **close)
        self.twin.assert_matches(self.engine, atol=tolerance)

    def assert_evaluates_alike(self):
        own, everyone = self.next_batches()
        torch.testing.assert_close(self.engine.eval_batch(own).cpu(), self.plain_loss(everyone).detach())

    def assert_skips_an_overflow(self, rank):
        """One gradient of one micro-batch is infinite, on one rank, in a weight that no other stage depends on."""
        engine, before = self.engine, shardwise.full_state_dict(self.module)
        scale, poisons = engine.optimizer.cur_scale, [torch.inf] * (dist.get_rank() == rank)

        def poison(norm, inputs, output):
            extra = norm.bias.sum() * 0
            if extra.requires_grad:
                extra.register_hook(lambda gradient: gradient + (poisons.pop() if poisons else 0))
            return output + extra

        norm = next(module for module in self.module.modules() if isinstance(module, nn.LayerNorm))
        with norm.register_forward_hook(poison):
            assert engine.train_batch(self.next_batches()[0]).isfinite()
        assert not poisons and not engine.was_step_applied()
        assert (engine.skipped_steps, engine.optimizer.cur_scale) == (1, scale / 2)
        torch.testing.assert_close(shardwise.full_state_dict(self.module), before, rtol=0, atol=0)

    def assert_ties_are_equal(self):
        """To the bit, on every rank that has them."""
        own = {key: shardwise.full_state_dict(module) for key, module in self.module.tied_modules.items()}
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        for theirs in everyone:
            for key in theirs.keys() & own.keys():
                torch.testing.assert_close(theirs[key], own[key], rtol=0, atol=0)
