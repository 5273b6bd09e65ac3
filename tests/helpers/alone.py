"""Ranks that read, edit, evaluate, save and wait at random, against the twin."""

import io
import random
import time

import torch
import torch.distributed as dist
from loops import Loop
from twin import Mlp, adamw, config_for, inputs, seeded

import shardwise
from shardwise.distributed import coordinator
from shardwise.sharding import one_sided


def be_impatient():
    """Ranks then go alone at the slightest delay, so that both ways of reading occur, and mix."""
    one_sided.SHORTEST_PATIENCE = one_sided.LONGEST_PATIENCE = coordinator._PATIENCE_WITH_COMPUTATION = 0.01


def _read(model, name, x):
    return model.get_parameter(name).data.cpu().clone()


def _reduce(model, name, x):
    return model.get_parameter(name).square().sum().item()


def _save(model, name, x):
    torch.save(model.state_dict(), file := io.BytesIO())
    return dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))


def _gathered(model, name, x):
    with shardwise.zero.GatheredParameters(model.get_parameter(name)):
        return model.get_parameter(name).detach().cpu().clone()


def _evaluate(model, name, x):
    with torch.no_grad():
        return model(x, [2, 0]).cpu()


def _evaluate_with_graph(model, name, x):
    return model(x).detach().cpu()


def _nothing(model, name, x):
    return None


def _scale(model, name, number):
    with torch.no_grad():
        model.get_parameter(name).mul_(0.9)


def _shift_through_data(model, name, number):
    model.get_parameter(name).data[..., :1] += 0.1


def _edit_gathered(model, name, number):
    with shardwise.zero.GatheredParameters(parameter := model.get_parameter(name)):
        parameter.data.copy_(parameter.data.flip(0) + 0.01)


def _load(model, name, number):
    model.load_state_dict(seeded(Mlp, seed=number).state_dict())


def _load_whole(model, name, number):
    shardwise.load_full_state_dict(model, seeded(Mlp, seed=number).state_dict())


READS = (_read, _reduce, _save, _gathered, _evaluate, _evaluate_with_graph, _nothing, _nothing)
EDITS = (_scale, _shift_through_data, _edit_gathered, _load, _load_whole)


def random_run(seed, device="cpu", steps=14):
    shared, own = random.Random(seed), random.Random(1000 * seed + dist.get_rank())
    offload = {"offload_param": {"device": "cpu", "pin_memory": True}}
    layouts = [3, "fully_shard", config_for(3, zero={"stage3_param_persistence_threshold": 20, **offload})]
    layouts += [(2, 2), config_for(3, zero={"zero_hpz_partition_size": 2})] * (dist.get_world_size() == 4)

    def loss_on(device):
        return lambda model, rank, batch: (model(inputs(rank, batch).to(device)) - 1).square().mean()

    twin = Loop(None, make_optimizer=adamw)
    loop = Loop(layouts[seed % len(layouts)], make_optimizer=adamw, loss_of=loss_on(device), device=device)
    names, history = [name for name, _ in twin.model.named_parameters()], []
    for step in range(steps):
        for read in own.choices(READS, k=own.randrange(3)):
            time.sleep(own.choice([0, 0, 0.03]))
            history.append((read.__name__, name := own.choice(names)))
            found, expected = (
                read(loop.model, name, inputs(0, step).to(device)),
                read(twin.model, name, inputs(0, step)),
            )
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, msg=lambda text: f"{history}: {text}")
        time.sleep(own.choice([0, 0, 0.03]))
        history.append(action := shared.choice(["barrier", "barrier", "train", "train", *EDITS]))
        name = shared.choice(names)
        for each in (twin, loop) if action != "barrier" else ():
            each.train([step]) if action == "train" else action(each.model, name, step)
        if action == "barrier":
            dist.barrier()
    torch.testing.assert_close(shardwise.full_state_dict(loop.model), dict(twin.model.state_dict()), rtol=0, atol=1e-4)
