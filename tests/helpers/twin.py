"""The oracle: one plain PyTorch process that sees every rank's data."""

import copy

import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn

import shardwise

STAGES = (0, 1, 2, 3)


def config_for(stage, accumulation=1, zero=None, **settings):
    """Thresholds are tiny, so that tiny models have many buckets and shard every parameter."""
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100, **(zero or {})}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0,
        "zero_optimization": zero,
        **settings,
    }


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    # With a smaller eps, Adam turns the rounding noise in a gradient of zero into a full-sized step.
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4, weight_decay=0.1)


class Mlp(nn.Module):
    """No size divides evenly among 2 or 3 ranks."""

    def __init__(self, depth=3):
        super().__init__()
        self.first = nn.Linear(5, 13)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(13, 13), nn.LayerNorm(13), nn.Tanh()) for _ in range(depth))
        self.last = nn.Linear(13, 1)

    def forward(self, x, route=None):
        x = self.first(x)
        for number in range(len(self.blocks)) if route is None else route:
            x = x + self.blocks[number](x)
        return self.last(x)


def seeded(build, *args, seed=0, **kwargs):
    torch.manual_seed(seed)
    return build(*args, **kwargs)


def inputs(rank, batch, width=5):
    return torch.randn(4, width, generator=torch.Generator().manual_seed(1000 * batch + rank))


def plain_loss(model, rank, batch):
    return (model(inputs(rank, batch)).float() - 1).square().mean()


def engine_for(model, config, make_optimizer=sgd, **options):
    optimizer = make_optimizer(model.parameters())
    return shardwise.initialize(model=model, optimizer=optimizer, config=config, **options)[0]


class Twin:
    def __init__(self, model, make_optimizer=sgd, clip=0):
        self.model = copy.deepcopy(model)
        self.optimizer = make_optimizer(self.model.parameters())
        self.clip = clip

    def step(self, loss_of, batches):
        """One update from the mean loss of these batches on every rank. Returns the gradient norm."""
        return self.step_on(loss_of, [(rank, batch) for batch in batches for rank in range(dist.get_world_size())])

    def step_on(self, loss_of, pairs):
        for rank, batch in pairs:
            (loss_of(self.model, rank, batch) / len(pairs)).backward()
        return self.update()

    def update(self):
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.clip or float("inf"))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    def assert_matches(self, model, atol=1e-5):
        state = shardwise.full_state_dict(getattr(model, "module", model))
        torch.testing.assert_close(state, dict(self.model.state_dict()), rtol=0, atol=atol)


def train_step(engine, loss_of, batch):
    engine.backward(loss_of(engine, dist.get_rank(), batch))
    engine.step()


def assert_trains_like_twin(model, config, loss_of=plain_loss, make_optimizer=sgd, steps=3):
    twin = Twin(model, make_optimizer, config["gradient_clipping"])
    engine = engine_for(model, config, make_optimizer)
    count = engine.gradient_accumulation_steps()
    for step in range(steps):
        batches = range(step * count, (step + 1) * count)
        for batch in batches:
            train_step(engine, loss_of, batch)
        torch.testing.assert_close(
            float(engine.get_global_grad_norm()), twin.step(loss_of, batches), rtol=1e-4, atol=1e-6
        )
        assert gathered_units(engine) == []
    twin.assert_matches(engine)
    return engine, twin


def gathered_units(engine):
    return [unit.name for unit in engine._sharded.units if unit.reshards and unit.buffers and unit.present]


def profiled_ranges(action):
    """The names of the ranges that a real profiler saw, in the order that they began."""
    with torch.profiler.profile(acc_events=True) as profiler:
        action()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    return [event.name for event in events if event.is_user_annotation and not event.name.startswith("gloo:")]


def _each_stage(function, *args):
    return [function(stage, *args) for stage in STAGES]


def at_every_stage(function, *args, world_size=2):
    """Run `function(stage, *args)` for each stage in turn, on one set of ranks."""
    return run_ranks(world_size, _each_stage, function, *args)
