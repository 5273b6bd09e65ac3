"""The script's optimizer under either front end: its state, its groups, and what may change in mid-run."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from loops import LAYOUTS, Loop, assert_like_twin, plain
from ranks import run_ranks
from torch import nn, optim
from twin import Mlp, adamw, config_for, inputs, sgd

import shardwise

SINGLE_RANK_STATE = Path(__file__).parents[1] / "data" / "optimizer_state_of_ranks"


def adafactor(parameters):
    return optim.Adafactor(parameters, lr=0.02)


def _state_is_whole(loop):
    loop.train(range(2))
    state = loop.optimizer.state[loop.model.first.weight]
    for key, value in state.items():
        if key != "step":
            value.mul_(0.5)
    first = next(key for key in state if key != "step")
    state[first] = plain(state[first]) * 2
    saved = copy.deepcopy(loop.optimizer.state_dict())
    loop.train([2])
    loop.optimizer.load_state_dict(copy.deepcopy(saved))
    loop.train([3])
    assert loop.optimizer.param_groups[0]["params"][0] is loop.model.first.weight
    return saved["state"], [loop.optimizer.state[p] for p in loop.model.parameters()]


def _whole_state():
    for make_optimizer in (adamw, adafactor, lambda parameters: optim.Adagrad(parameters, 0.1, eps=1e-3)):
        assert_like_twin(_state_is_whole, make_optimizer=make_optimizer)


def test_state_can_be_read_edited_replaced_saved_and_loaded_whole():
    run_ranks(3, _whole_state)


def _partly_frozen():
    model = Mlp()
    model.first.requires_grad_(False)
    model.blocks[1].requires_grad_(False)
    return model


def _unfreezing(loop):
    for batch in range(5):
        loop.model.first.weight.requires_grad_(batch in (1, 2, 4))
        loop.model.blocks[1].requires_grad_(batch >= 2)
        loop.train([batch])
    return loop.model.first.bias.grad is None


def _adding_a_group(loop):
    loop.train([0])
    loop.model.first.requires_grad_(True)
    loop.optimizer.add_param_group({"params": loop.model.first.parameters(), "lr": 0.03})
    loop.train([1, 2])


def _changes_in_mid_run(folder):
    def by_route(model, rank, batch):
        return model(inputs(rank, batch), [[0, 2], [1]][(rank + batch) % 2]).square().mean()

    def only_trained(parameters):
        return adamw([tensor for tensor in parameters if tensor.requires_grad])

    offloaded = config_for(3, zero={"offload_param": {"device": "nvme", "nvme_path": str(folder)}})
    for make_optimizer in (adamw, adafactor):
        options = {"build": _partly_frozen, "make_optimizer": make_optimizer}
        assert_like_twin(_unfreezing, [*LAYOUTS, offloaded], loss_of=by_route, **options)
    assert_like_twin(_adding_a_group, build=_partly_frozen, make_optimizer=only_trained)
    loop = Loop(2, make_optimizer=lambda parameters: sgd(list(parameters)[1:]))
    with pytest.raises(shardwise.UsageError, match="not a parameter of the model"):
        loop.engine.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    loop.backward()
    with pytest.raises(shardwise.UsageError, match="joined the optimizer after backward"):
        loop.engine.optimizer.add_param_group({"params": [loop.model.first.weight]})


def test_parameters_can_be_unfrozen_and_groups_added(tmp_path):
    run_ranks(2, _changes_in_mid_run, tmp_path)


def _unfrozen_in_half_precision(folder):
    for stage in (1, 3):
        loops = [
            Loop(config_for(stage, bf16={"enabled": True, "auto_cast": True}), _partly_frozen, adamw) for _ in "ab"
        ]
        loops[0].model.first.requires_grad_(True)
        loops[0].train(range(2))
        masters = shardwise.safe_get_full_fp32_param(loops[0].model.first.weight)
        assert not torch.equal(masters, masters.bfloat16().float())
        loops[0].engine.save_checkpoint(folder)
        loops[1].engine.load_checkpoint(folder)  # while it is still frozen there
        loops[1].model.first.requires_grad_(True)
        for loop in loops:
            loop.train([2, 3])
        torch.testing.assert_close(*(shardwise.full_state_dict(loop.model) for loop in loops), rtol=0, atol=0)


def test_an_unfrozen_parameter_gets_masters_and_resumes_with_them(tmp_path):
    run_ranks(2, _unfrozen_in_half_precision, tmp_path)


def _orders():
    def by_route(model, rank, batch):
        return model(inputs(rank, batch), [[0], [1]][rank]).square().mean()

    def listed(parameters):
        return list(parameters)[:: -1 if dist.get_rank() else 1]

    def a_group_each(parameters):
        return sgd(listed({"params": [p], "lr": 0.01 * (1 + n)} for n, p in enumerate(parameters)))

    for make_optimizer in (lambda p: sgd(listed(p)), lambda p: adafactor(listed(p)), a_group_each):
        assert_like_twin(lambda loop: loop.train(), make_optimizer=make_optimizer, loss_of=by_route)


def test_each_rank_may_list_parameters_and_groups_in_its_own_order():
    run_ranks(2, _orders)


def _differences():
    rank = dist.get_rank()

    def grouped(parameters):
        first, second, *rest = parameters
        return sgd([{"params": [first, *rest[: rank + 1]]}, {"params": [second, *rest[rank + 1 :]], "lr": 1}])

    with pytest.raises(shardwise.RankMismatchError, match=r"optimizers, at blocks\.0\.0\.bias"):
        Loop(1, make_optimizer=grouped)
    with pytest.raises(shardwise.RankMismatchError, match="groups, options and gradients"):
        Loop("fully_shard", make_optimizer=grouped).train([0])
    for layout, message in ((2, "weight_decay of group 0"), ("fully_shard", "groups, options")):
        loop = Loop(layout)
        loop.optimizer.param_groups[0]["weight_decay"] = rank
        with pytest.raises(shardwise.RankMismatchError, match=message):
            loop.train([0])


def test_groups_or_options_that_really_differ_raise():
    run_ranks(2, _differences)


def _own_step_and_hooks():
    def script(loop):
        schedule, norms = optim.lr_scheduler.StepLR(loop.optimizer, 1, 0.5), []
        parameters = list(loop.model.parameters())
        loop.optimizer.register_step_pre_hook(lambda *_: norms.append(nn.utils.clip_grad_norm_(parameters, 0.05)))
        for batch in range(3):
            loop.backward(batch)
            loop.optimizer.step()
            loop.optimizer.zero_grad()
            schedule.step()
        return norms

    for make_optimizer in (adamw, adafactor):
        assert_like_twin(script, make_optimizer=make_optimizer)


def test_the_optimizer_that_was_passed_in_steps_and_its_hooks_see_whole_gradients():
    run_ranks(2, _own_step_and_hooks)


def _state_of_single_ranks():
    """Release 0.1.0 wrote these on 2 ranks, after two batches. They are never written again."""
    saved = torch.load(SINGLE_RANK_STATE / f"rank{dist.get_rank()}.pt")
    for (layout, name), state in saved.items():

        def make_optimizer(parameters, name=name):
            return {"adamw": adamw, "adafactor": adafactor}[name](list(parameters)[::-1])

        twin, loop = Loop(None, make_optimizer=make_optimizer), Loop(layout, make_optimizer=make_optimizer)
        twin.train(range(2))
        shardwise.load_full_state_dict(loop.model, twin.model.state_dict())
        loop.optimizer.load_state_dict(state)
        for each in (twin, loop):
            each.train([2, 3])
        torch.testing.assert_close(
            shardwise.full_state_dict(loop.model), dict(twin.model.state_dict()), rtol=0, atol=1e-5
        )
        torch.testing.assert_close(plain(loop.optimizer.state_dict()["state"]), twin.optimizer.state_dict()["state"])
    return len(saved)


def test_state_dicts_that_held_one_ranks_share_still_load():
    assert run_ranks(2, _state_of_single_ranks) == [5, 5]
