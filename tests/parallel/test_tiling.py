"""Tiled heads and MLPs give the untiled numbers, and hold only a tile."""

import copy
import itertools

import peft
import pytest
import torch
import torch.distributed as dist
from long_sequences import VOCABULARY, assert_split_trains_like_twin, batch_of, decoder, loss_on
from ranks import run_ranks
from torch import nn
from torch.nn.functional import cross_entropy, linear
from torch.utils._python_dispatch import TorchDispatchMode
from twin import STAGES, Mlp, assert_trains_like_twin, config_for, engine_for, seeded

import shardwise

TILED = {"tiled_loss": True, "tiled_mlp": True, "tile_size": 5}


class RowsOfWidth(TorchDispatchMode):
    """Notes how many rows each product of this width has."""

    def __init__(self, width):
        super().__init__()
        self.width, self.rows = width, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.__name__.startswith(("mm", "addmm.")) and result.shape[-1] == self.width:
            self.rows.append(len(result))
        return result


def _capped(logits):
    return 2 * torch.tanh(logits / 2)


@pytest.mark.parametrize(
    ("as_weight", "transform", "reduction"), [*itertools.product([True, False], [None, _capped], ["mean", "sum"])]
)
def test_the_tiled_loss_and_its_gradients_after_any_scaling(as_weight, transform, reduction):
    head, hidden = seeded(nn.Linear, 4, 11), torch.randn(2, 9, 4, requires_grad=True)
    labels = torch.randint(11, (2, 9)).masked_fill(torch.arange(9) < 2, -100)
    operands = [hidden, head.weight, head.bias]
    plain = cross_entropy((transform or torch.clone)(head(hidden)).mT, labels, reduction=reduction)
    expected = torch.autograd.grad(plain / 16, operands)
    how = {"head": head.weight, "bias": head.bias} if as_weight else {"head": head}
    with RowsOfWidth(11) as made:
        loss = shardwise.tiled_cross_entropy(
            hidden, labels=labels, **how, transform=transform, reduction=reduction, tile_size=4
        )
    assert made.rows == [4, 4, 4, 2]
    torch.testing.assert_close(loss, plain)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss / 16, operands, retain_graph=True), expected)
    with torch.inference_mode():
        torch.testing.assert_close(
            shardwise.tiled_cross_entropy(hidden, labels=labels, **how, transform=transform, reduction=reduction), plain
        )
    nothing = shardwise.tiled_cross_entropy(hidden, labels=torch.full_like(labels, -100), **how, transform=transform)
    assert nothing == 0 and not any(gradient.any() for gradient in torch.autograd.grad(nothing, operands))


def test_float16_gradients_get_the_loss_scale_before_they_are_rounded():
    weight, hidden = torch.tensor([[9.0], [-9.0]]), torch.ones(1, 1)
    labels, half = torch.tensor([0]), weight.half().requires_grad_()
    (shardwise.tiled_cross_entropy(hidden.half(), half, labels) * 2**15).backward()
    (cross_entropy(linear(hidden, weight.requires_grad_()), labels) * 2**15).backward()
    torch.testing.assert_close(half.grad[1].float(), weight.grad[1], rtol=1e-2, atol=0)  # 1.5e-8 without the scale


def test_wrong_arguments_are_named():
    hidden, weight, labels = torch.ones(3, 2), torch.ones(5, 2), torch.zeros(3).long()
    for message, options in {"reduction": {"reduction": "none"}, "at least one": {"tile_size": 0}}.items():
        with pytest.raises(shardwise.UsageError, match=message):
            shardwise.tiled_cross_entropy(hidden, weight, labels, **options)
    with pytest.raises(shardwise.UsageError, match="do not fit"):
        shardwise.tiled_cross_entropy(hidden, weight, labels[:2])
    with pytest.raises(shardwise.UsageError, match="one length"):
        shardwise.tiled(torch.add, hidden, weight, tile_size=2)


@pytest.mark.parametrize("recomputed", [False, True])
def test_tiles_run_twice_keep_only_their_input_and_repeat_their_dropout(recomputed):
    mlp, calls, saved = seeded(lambda: nn.Sequential(nn.Linear(3, 20), nn.Dropout(), nn.Linear(20, 3))), [], []
    x = torch.randn(2, 7, 3, requires_grad=True)
    torch.manual_seed(1)
    plain = torch.cat([mlp(tile) for tile in x.sin().split(3, 1)], 1)
    mlp.register_forward_pre_hook(lambda _, args: calls.append(args[0].shape[1]))

    def block(x):
        return shardwise.tiled(mlp, x.sin(), tile_size=3)

    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        output = shardwise.checkpointing.checkpoint(block, x) if recomputed else block(x)
    operands = [x, *mlp.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), operands) for y in (output, plain)))
    assert sorted(calls) == [1, 1, 3, 3, 3, 3] and sum(saved) == x.numel() * (1 if recomputed else 2)


def _pretrained():
    kinds = [
        ("Llama", {"tie_word_embeddings": True}),
        ("Gemma2", {"final_logit_softcapping": 1.0, "attention": "eager"}),
        ("Cohere", {"logit_scale": 0.3}),
        ("Granite", {"logits_scaling": 3.0}),
    ]
    for stage, (kind, settings) in [*zip(STAGES[::-1], kinds, strict=True), (3, kinds[3])]:
        own = {**TILED, "recompute_activations": kind == "Llama"}
        config = config_for(stage, 2, gradient_clipping=0.5, shardwise=own)
        engine, twin = assert_split_trains_like_twin(decoder(kind, **settings), config)

    batch = batch_of("padded", 9, 0)
    with RowsOfWidth(VOCABULARY) as logits, RowsOfWidth(20) as inner:
        assert engine(**batch).logits is None
    assert logits.rows == [5, 5, 1] and max(inner.rows) == 5
    torch.testing.assert_close(engine(batch["input_ids"]).logits, twin.model(batch["input_ids"]).logits)
    torch.testing.assert_close(*(m(**batch, num_items_in_batch=3, return_dict=False)[0] for m in (engine, twin.model)))
    assert copy.deepcopy(engine.module)(**batch).logits.shape == (2, 9, VOCABULARY)

    for precision, tolerance in (
        ({"fp16": {"enabled": True, "initial_scale_power": 10}}, 0.01),
        ({"torch_autocast": {"enabled": True, "dtype": "bf16"}}, 0.05),
    ):
        model = decoder("Llama", tie_word_embeddings=True)
        assert_split_trains_like_twin(
            model, config_for(3, 2, shardwise=TILED, **precision), steps=1, tolerance=tolerance
        )
    lora = peft.LoraConfig(r=2, target_modules=["up_proj", "lm_head"], init_lora_weights=False)
    assert_split_trains_like_twin(peft.inject_adapter_in_model(lora, decoder("Llama")), config_for(3, shardwise=TILED))
    compiled = config_for(2, shardwise=TILED, compile={"backend": "eager"})
    assert_split_trains_like_twin(decoder("Llama", num_hidden_layers=1), compiled, steps=1)

    for key in ("tiled_loss", "tiled_mlp"):
        with pytest.raises(shardwise.ConfigError, match=f"{key} needs a transformers"):
            engine_for(Mlp(), config_for(0, shardwise={key: True}))
    model = decoder("Llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.log_softmax(-1))
    with pytest.raises(shardwise.UsageError, match="applies log_softmax to its logits"):
        loss_on(engine_for(model, config_for(0, shardwise=TILED)), batch)


def test_the_switches_of_transformers_models():
    run_ranks(2, _pretrained)


def _own_model():
    def loss_of(model, rank, batch):
        """Outside forward, with another number of tiles on each rank."""
        generator = torch.Generator().manual_seed(10 * batch + rank)
        x, labels = torch.randn(3 + 6 * rank, 5, generator=generator), torch.arange(3 + 6 * rank)
        if not isinstance(model, shardwise.Engine):
            return cross_entropy(model.blocks[1][0](model.blocks[0](model.first(x))), labels)
        hidden, head = shardwise.tiled(model.blocks[0], model.first(x), tile_size=2), model.blocks[1][0]
        how = {"head": head.weight, "bias": head.bias} if batch % 2 else {"head": head}
        loss = shardwise.tiled_cross_entropy(hidden, labels=labels, **how, tile_size=2)
        dist.barrier()  # no rank may still need the other's weights
        return loss

    for stage in STAGES:
        assert_trains_like_twin(seeded(Mlp), config_for(stage, 2), loss_of, steps=2)


def test_the_functions_with_different_tile_counts_on_each_rank():
    run_ranks(2, _own_model)
