"""Models whose layers a tensor group splits, trained beside the twin."""

import torch
import torch.distributed as dist
from long_sequences import awkward_batch, loss_on
from twin import Twin, config_for, engine_for

import shardwise
from shardwise.sharding.parameter import sharded_parameter


def tensor_config(stage, size=2, accumulation=1, zero=None, section=None, **settings):
    section = {"autotp_size": size, **(section or {})}
    return config_for(stage, accumulation, zero, tensor_parallel=section, **{"gradient_clipping": 0.5, **settings})


def split_names(model):
    return {name for name, p in model.named_parameters() if sharded_parameter(p).spec.division.boxes}


def assert_trains_split(model, config, split, batches=awkward_batch, loss_of=loss_on, tolerance=1e-4, steps=2):
    """The loss, the norm and the weights. `split` are the ends of names, each of which a split parameter must have."""
    twin = Twin(model, clip=config["gradient_clipping"])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    engine = engine_for(model, config)
    assert all(any(name.endswith(end) for name in split_names(model)) for end in split), split_names(model)
    size, count = engine.dp_world_size, engine.gradient_accumulation_steps()
    data_rank = dist.get_rank() // (dist.get_world_size() // size)
    for step in range(steps):
        numbers = range(step * count, (step + 1) * count)
        for batch in (batches(data_rank, number) for number in numbers):
            loss = loss_of(engine, batch)
            torch.testing.assert_close(loss.float().cpu(), loss_of(twin.model, batch), rtol=tolerance, atol=1e-6)
            engine.backward(loss)
            engine.step()
        pairs = [(data_rank, number) for number in numbers for data_rank in range(size)]
        norm = twin.step_on(lambda plain, *pair: loss_of(plain, batches(*pair)), pairs)
        torch.testing.assert_close(float(engine.get_global_grad_norm()), norm, rtol=tolerance, atol=1e-6)
    ours, theirs = shardwise.full_state_dict(model), twin.model.state_dict()
    error, moved = (torch.cat([(one[n] - theirs[n]).flatten() for n in theirs]).norm() for one in (ours, before))
    assert error < tolerance * moved, (error, moved)
    return engine, twin
