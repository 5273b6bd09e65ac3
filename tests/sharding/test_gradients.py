"""Between backward and the update, `grad` is what it is in one plain process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from loops import LAYOUTS, Loop, assert_like_twin, plain
from ranks import run_ranks
from torch import nn
from twin import (
    Mlp,
    Twin,
    adamw,
    assert_trains_like_twin,
    at_every_stage,
    config_for,
    engine_for,
    inputs,
    plain_loss,
    seeded,
    sgd,
)

import shardwise
from shardwise.sharding.tensors.shards import GradientShard


def _clipping(loop):
    norms = []

    def clip(model):
        for order, foreach in ((2, None), (1, False), (float("inf"), None)):
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3 * (1 + (order == 1)), order, foreach=foreach))
        nn.utils.clip_grad_value_(model.parameters(), 0.01)

    loop.train(after_backward=clip)
    return norms


def _editing(loop):
    def edit(model):
        model.first.weight.grad *= 3
        model.first.weight.grad[2:5, 1] = 0.5
        model.first.bias.grad.data.view(-1)[::2].zero_()
        model.last.weight.grad = model.last.weight.grad.sign() / 10
        model.blocks[0][0].weight.grad = model.blocks[1][0].weight.grad.T + 1
        model.blocks[1][0].bias.grad = torch.ones(13)
        model.blocks[1][0].bias.grad.mul_(0.1)
        model.blocks[2][0].weight.grad = None
        dist.all_reduce(model.last.bias.grad)

    loop.train(after_backward=edit)
    return loop.optimizer.state.get(loop.model.blocks[2][0].weight) is None


def _holding_on(loop):
    assert loop.model.first.weight.grad is None
    loop.backward()
    held, row = loop.model.first.weight.grad, loop.model.last.weight.grad[0]
    loop.step()
    assert loop.model.first.weight.grad is None
    loop.train([1])
    return held, row, held.tolist()


def _dropping_one_between_backwards(loop):
    loop.backward(0)
    loop.model.first.weight.grad = None
    loop.model.blocks[0].zero_grad()
    loop.backward(1)
    gradients = plain([p.grad for p in loop.model.parameters()])
    loop.step()
    return gradients


def _assigning_from_autograd(loop):
    parameters = list(loop.model.parameters())
    for batch in range(2):
        for parameter, gradient in zip(parameters, torch.autograd.grad(loop.loss(batch), parameters), strict=True):
            parameter.grad = gradient
        nn.utils.clip_grad_norm_(parameters, 0.5)
        loop.optimizer.step()
        loop.optimizer.zero_grad()


def _choosing_inputs(loop):
    for batch in range(2):
        loop.loss(batch).backward(inputs=list(loop.model.blocks[1].parameters()))
        assert loop.model.first.weight.grad is None
        loop.step()


def _hooks(loop):
    seen = []
    loop.model.first.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    removed = loop.model.last.weight.register_hook(lambda gradient: gradient * 0)
    loop.model.last.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(plain(bias.grad.mul_(2))))
    loop.train([0])
    removed.remove()
    loop.train([1, 2])
    (returned,) = torch.autograd.grad(plain_loss(loop.model, 0, 0), [loop.model.first.weight])
    return seen, returned


def _error_feedback(loop):
    loop.backward()
    weight = loop.model.first.weight
    before = weight.grad.data
    weight.grad.data = before * (before.abs() > 0.1)
    residual, own = before - weight.grad.data, torch.zeros_like(weight.grad)
    own += 1 if loop.is_twin else (dist.get_rank() == 0)
    if not loop.is_twin:
        dist.all_reduce(own)
    old = weight.data
    weight.data = old * 0.5
    loop.step()
    return residual, own, old


def _scripts(*scripts):
    for script in scripts:
        assert_like_twin(script)


@pytest.mark.parametrize("world_size", [1, 3])
def test_gradients_can_be_clipped_edited_replaced_dropped_and_held(world_size):
    run_ranks(world_size, _scripts, _clipping, _editing, _holding_on, _dropping_one_between_backwards)


def test_assigned_gradients_chosen_inputs_and_hooks_give_the_plain_result():
    run_ranks(2, _scripts, _assigning_from_autograd, _choosing_inputs, _hooks, _error_feedback)


def _hooked_early():
    model = Mlp()
    model.last.weight.register_hook(torch.sign)
    return model


def _hooks_and_routes():
    def loss_of(model, rank, batch):
        return model(inputs(rank, batch), [[0], [1], []][(rank + batch) % 3]).square().mean()

    def script(loop):
        loop.model.blocks[0][0].weight.register_hook(torch.tanh)
        missing = []
        loop.train(after_backward=lambda model: missing.append([p.grad is None for p in model.parameters()]))
        return missing

    assert_like_twin(script, build=_hooked_early, make_optimizer=adamw, loss_of=loss_of)


def test_all_ranks_see_a_gradient_and_run_its_hooks_if_any_rank_used_the_parameter():
    run_ranks(2, _hooks_and_routes)


def _hooks_on_one_rank():
    def script(loop):
        if dist.get_rank() == 0:
            loop.model.first.weight.register_hook(lambda gradient: None)
        loop.train()

    assert_like_twin(script)
    loop = Loop(2)
    if dist.get_rank() == 0:
        loop.model.first.weight.register_hook(torch.sign)
    with pytest.raises(shardwise.RankMismatchError, match=r"first\.weight, but only some ranks"):
        loop.backward()


def test_a_hook_on_one_rank_may_watch_but_not_change():
    run_ranks(2, _hooks_on_one_rank)


def _optimizer_in_backward():
    def script(loop):
        optimizers = {p: adamw([p]) for p in loop.model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda p: (optimizers[p].step(), optimizers[p].zero_grad())[0])
        for batch in range(2):
            loop.backward(batch)

    assert_like_twin(script, ["fully_shard"])


def test_an_optimizer_can_step_inside_a_hook():
    run_ranks(2, _optimizer_in_backward)


def _windows_and_scales(stage):
    for options, weighted, atol in (
        ({}, False, 1e-6),
        ({}, True, 1e-6),
        ({"fp16": {"enabled": True, "auto_cast": True, "initial_scale_power": 10}}, False, 5e-3),
    ):
        twin, engine = Twin(seeded(Mlp)), engine_for(seeded(Mlp), config_for(stage, 2, **options))
        for batch in range(2):
            engine.backward(plain_loss(engine, dist.get_rank(), batch), weight=7 if weighted else None)
            sum(plain_loss(twin.model, rank, batch) / 4 for rank in range(2)).backward()
            so_far = 2 if weighted and batch == 0 else 1  # weights always give a mean
            torch.testing.assert_close(
                plain(engine.module.last.weight.grad), twin.model.last.weight.grad * so_far, rtol=0, atol=atol * 10
            )
            for model in (engine.module, twin.model) if batch else ():
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            engine.step()
            engine.module.first.weight.grad = None  # what `step` has accepted is the engine's
        twin.update()
        twin.assert_matches(engine, atol / 10)


def _overflow_under_edits(stage):
    engine = engine_for(
        seeded(Mlp), config_for(stage, fp16={"enabled": True, "auto_cast": True, "initial_scale_power": 16})
    )
    engine.backward(plain_loss(engine, dist.get_rank(), 0) * 1e3)
    for parameter in engine.parameters():
        parameter.grad.nan_to_num_(0, 0, 0).clamp_(-0.1, 0.1)
    engine.step()
    assert not engine.was_step_applied()


def _each_stage(*functions):
    for stage in LAYOUTS[:4]:
        for function in functions:
            function(stage)


def test_gradients_are_unscaled_within_a_window_and_an_edit_hides_no_overflow():
    run_ranks(2, _each_stage, _windows_and_scales, _overflow_under_edits)


def _refusals():
    loop = Loop(2)
    loop.backward()
    with pytest.raises(shardwise.UsageError, match=r"has shape \[13\], so its grad cannot be \[2\]"):
        loop.model.first.bias.grad = torch.ones(2)
    with pytest.raises(shardwise.RankMismatchError, match=r"rank 0: in linalg_vector_norm.* of first\.bias\.grad"):
        loop.model.first.bias.grad.norm() if dist.get_rank() == 0 else loop.step()
    if dist.get_rank() == 0:
        loop.model.first.bias.grad = None
    with pytest.raises(shardwise.RankMismatchError, match=r"the gradient of first\.bias"):
        loop.step()

    for layout in LAYOUTS:
        loop = Loop(layout)
        loop.backward()
        (own,) = torch.autograd.grad(loop.loss(1), loop.model.first.weight)
        loop.model.first.weight.grad += own
        with pytest.raises(shardwise.RankMismatchError, match=r"different values to first\.weight\.grad.*average"):
            loop.step()

        loop = Loop(layout)
        loop.backward()
        loop.model.first.bias.grad.mul_(torch.eye(13)[dist.get_rank()])
        with pytest.raises(shardwise.RankMismatchError, match=r"different values to first\.bias\.grad"):
            loop.step()
    loop = Loop(2)
    loop.backward()
    with pytest.raises(
        shardwise.RankMismatchError, match=r"made from last\.weight\.grad.* must not depend on the rank"
    ):
        (loop.model.last.weight.grad * (1 + dist.get_rank())).sum()
    loop = Loop("fully_shard")
    with pytest.warns(UserWarning, match="create_graph"):
        loop.loss(0).backward(create_graph=True)
    with pytest.raises(shardwise.UsageError, match="keeps no graph"):
        loop.model.last.weight.grad.norm()
    loop.step()

    loop = Loop(1, make_optimizer=lambda parameters: sgd(list(parameters)[1:]))
    loop.backward()
    with pytest.raises(shardwise.UsageError, match=r"first\.weight\.grad was not kept"):
        sgd([loop.model.first.weight]).step()


def test_what_cannot_be_whole_raises():
    run_ranks(2, _refusals)


def _using_one_grad_again(loop):
    weight, seen = loop.model.first.weight, []
    for batch in range(2):
        loop.backward(batch)
        with torch.inference_mode():
            seen.append(weight.grad.sum().item())
        assert weight.grad is weight.grad
        weight.grad.mul_(2)
        loop.backward(batch + 2)
        seen.append(plain(weight.grad))
        weight.grad.add_(torch.ones((), requires_grad=True))
        loop.model.first.zero_grad(set_to_none=False)
        assert not weight.grad.requires_grad
        loop.step()
    return seen


def _nothing_is_copied(layout):
    loop = Loop(layout)
    with mock.patch.object(GradientShard, "release", side_effect=AssertionError):
        loop.train(after_backward=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1))


def _one_grad():
    assert_like_twin(_using_one_grad_again)
    for layout in LAYOUTS:
        _nothing_is_copied(layout)


def test_grad_is_one_tensor_until_the_update_and_is_copied_only_if_the_script_holds_it():
    run_ranks(2, _one_grad)


class Neighbours(nn.Module):
    """Some of its parameters touch in their buffer, some have padding between them, and one gets no gradient."""

    def __init__(self):
        super().__init__()
        self.values = nn.ParameterList(torch.randn(size) for size in (8, 16, 3, 8, 8, 24, 5))

    def forward(self, x):
        return sum((value * x.mean()).square().sum() for place, value in enumerate(self.values) if place != 4)


def _norm_of_neighbours(stage):
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    assert_trains_like_twin(
        seeded(Neighbours), config_for(stage, gradient_clipping=0.1), lambda m, r, b: m(inputs(r, b))
    )


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_norm_leaves_out_padding_and_parameters_without_gradients(world_size):
    at_every_stage(_norm_of_neighbours, world_size=world_size)
