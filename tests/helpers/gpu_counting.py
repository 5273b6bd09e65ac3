"""What a step does on a simulated GPU, for the tests and `make gpu-counts`. Each function runs on ranks."""

import torch
from simulated_cuda import counts
from torch import nn
from twin import adamw, config_for

import shardwise

BF16 = {"bf16": {"enabled": True}}


def _engine(stage, zero=None, *, depth=4, width=64, make_optimizer=adamw):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))
    zero = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 1, **(zero or {})}
    config = config_for(stage, zero=zero, **BF16)
    engine = shardwise.initialize(model=model, optimizer=make_optimizer(model.parameters()), config=config)[0]
    x = torch.ones(1, width, device="cuda", dtype=torch.bfloat16)

    def backward():
        engine.backward(engine(x).sum())

    backward()
    engine.step()
    return engine, backward, depth * width * width / engine.world_size


def update(depth, make_optimizer=adamw):
    """Device bytes for each of this rank's elements, and launches."""
    engine, backward, own = _engine(1, depth=depth, make_optimizer=make_optimizer)
    backward()
    counts.clear()
    engine.step()
    return counts.moved("device") / own, counts.launches.total()


def on_compute_stream(stage, zero=None):
    """The bytes of collectives and of copies to and from the host that a step puts there, and those elsewhere."""
    engine, backward, _ = _engine(stage, zero)
    counts.clear()
    backward()
    engine.step()
    paths = ("network", "to device", "to host")
    own = sum(counts.moved(path, "compute") for path in paths)
    return own, sum(map(counts.moved, paths)) - own


def offload(zero):
    """Bytes for each of this rank's elements."""
    before = counts.pinned_bytes()
    engine, backward, own = _engine(3, zero, depth=16)
    torch.cuda.synchronize()
    pinned = counts.pinned_bytes() - before
    counts.clear()
    backward()
    figures = {"to the device in a micro-batch": counts.moved("to device"), "to the host": counts.moved("to host")}
    engine.optimizer.barrier("counting")
    counts.clear()
    engine.step()
    figures |= {"to the device in the update": counts.moved("to device"), "to the host in it": counts.moved("to host")}
    return {name: size / own for name, size in {**figures, "pinned": pinned}.items()}


def layers_that_overlap_publishing():
    """How many layers of the next forward start before the last new weights have to be there."""
    engine, backward, _ = _engine(2)
    backward()
    engine.step()
    last, found = engine._sharded.groups.streams._communication, []
    time = last.clock[last]
    for layer in engine.module:
        layer.register_forward_hook(lambda *_: found.append(not torch.cuda.current_stream().is_after(last, time)))
    backward()
    return sum(found), len(found)
