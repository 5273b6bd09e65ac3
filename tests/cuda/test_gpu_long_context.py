"""Split sequences, tiles and offloaded activations on GPUs."""

import contextlib

import pytest
import torch
from gpus import needs_counts, on_gpus
from long_sequences import assert_split_trains_like_twin, batch_of, decoder, loss_on
from twin import Mlp, config_for, engine_for, seeded

import shardwise

pytestmark = pytest.mark.gpu

INPUT = 2 * 128 * 16 * 4  # bytes that enter a layer
RECOMPUTE = {"recompute_activations": True}
ON_HOST = {"activation_checkpointing": {"cpu_checkpointing": True}}


def _long_batch(group, number):
    return batch_of(["packed", "padded"][number % 2], 91 + group, number)


def _split():
    everything = {**RECOMPUTE, "tiled_mlp": True, "tile_size": 40, "offload_activations": True}
    host = {"device": "cpu", "pin_memory": True}
    for stage, zero, settings, tolerance in (
        (2, {}, {"shardwise": {"offload_activations": True}}, 1e-4),
        (3, {"offload_optimizer": host, "offload_param": host}, {"shardwise": everything}, 1e-4),
        (3, {}, {"bf16": {"enabled": True}, "shardwise": RECOMPUTE, **ON_HOST}, 0.05),
    ):
        config = config_for(stage, 1, zero, sequence_parallel_size=2, gradient_clipping=0.5, **settings)
        model = decoder("Mistral", 6, 3, sliding_window=20).bfloat16().float()
        engine, _ = assert_split_trains_like_twin(model, config, _long_batch, tolerance=tolerance)
        assert engine.device.type == "cuda"


def test_two_sequence_ranks_by_two_data_ranks_match_one_cpu_process():
    on_gpus(4, _split)


def _offload():
    from simulated_cuda import counts

    def run(own, around=contextlib.nullcontext, model=None, **settings):
        """Bytes that forward leaves on the device, bytes that it copies to the host, and the norm."""
        model = model or decoder("Llama", num_hidden_layers=4)
        engine = engine_for(model, config_for(3, shardwise={"tiled_loss": True, **own}, **settings))
        counts.clear()
        before = torch.cuda.memory_allocated()
        with around():
            loss = loss_on(engine, batch_of("plain", 128, 0))
        kept, copied = torch.cuda.memory_allocated() - before, counts.moved("to host")
        engine.backward(loss)
        streams = {name for (path, name), size in counts.traffic.items() if path != "device" and size >= INPUT}
        engine.step()
        return kept, copied // INPUT, streams, float(engine.get_global_grad_norm())

    plain, offloaded = run({}), run({"offload_activations": True})
    assert plain[1] == 0 and offloaded[0] < plain[0] / 8
    assert len(offloaded[2] - plain[2]) == 2  # one stream for each direction, and neither computes
    recomputed, inputs_on_host = run(RECOMPUTE), run(RECOMPUTE, **ON_HOST)
    assert inputs_on_host[1] == 4 and recomputed[0] - inputs_on_host[0] >= 3 * INPUT

    # Hooks of the script's own, as TRL's are, and transformers' own offload.
    with_own_hooks = run({"offload_activations": True}, torch.autograd.graph.save_on_cpu)
    (model := decoder("Llama", num_hidden_layers=4)).activation_checkpointing_enable(offload=True)
    by_transformers = run({}, model=model)
    assert with_own_hooks[1] > 4 and by_transformers[1] >= 4
    for other in (offloaded, recomputed, inputs_on_host, with_own_hooks, by_transformers):
        assert other[3] == pytest.approx(plain[3], rel=1e-5)


@needs_counts
def test_offloaded_activations_leave_the_device_on_the_copy_streams():
    on_gpus(2, _offload)


class Nested(Mlp):
    def forward(self, x, outer):
        inner = shardwise.checkpointing.checkpoint
        return self.last(outer(lambda x: self.blocks[1](inner(self.blocks[0], x.sin())), self.first(x))).sum()


def _nested():
    def torchs(function, x):
        return torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False)

    x = torch.randn(100, 5)
    (plain := seeded(Nested))(x, lambda function, x: function(x)).backward()
    for configured in (False, True):
        shardwise.checkpointing.configure(checkpoint_in_cpu=configured)
        for outer in (shardwise.checkpointing.checkpoint, torchs):
            engine = engine_for(seeded(Nested), config_for(3, **ON_HOST))
            engine.backward(engine(x.cuda(), outer))
            gradient = shardwise.safe_get_full_grad(engine.module.first.weight)
            torch.testing.assert_close(gradient.cpu(), plain.first.weight.grad, rtol=1e-4, atol=1e-4)

    edited = torch.ones(100, 13, device="cuda", requires_grad=True).clone()
    output = shardwise.checkpointing.checkpoint(torch.sin, edited)
    edited.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_nested_checkpoints_keep_their_inputs_on_the_host():
    on_gpus(1, _nested)
