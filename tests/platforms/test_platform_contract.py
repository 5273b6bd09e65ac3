"""What every platform must do, against gradients worked out by hand. `make test-mindspore` runs it on both."""

import importlib.util

import numpy as np
import pytest
import torch
import torch.distributed as dist
from twin import at_every_stage, config_for, gathered_units, profiled_ranges

import shardwise

PLATFORMS = [name for name in ("torch", "mindspore") if importlib.util.find_spec(name)]
START = np.random.default_rng(0).normal(size=(4, 5, 5)).astype(np.float32) / 2
FROZEN, UNUSED = 1, 3
SCHEDULE = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}


def _build(platform):
    """A chain of matrices, and the function that makes the platform's tensors."""
    if platform == "torch":
        base, chain, parameter, tensor = torch.nn.Module, torch.nn.ModuleList, torch.nn.Parameter, torch.tensor
    else:
        import mindspore as ms

        base, chain, parameter, tensor = ms.nn.Cell, ms.nn.CellList, ms.Parameter, ms.Tensor

    class Link(base):
        def __init__(self, number):
            super().__init__()
            self.weight = parameter(tensor(START[number]), requires_grad=number != FROZEN)

        def forward(self, x):
            return x @ self.weight

        construct = forward

    class Chain(base):
        def __init__(self):
            super().__init__()
            self.links = chain([Link(number) for number in range(4)])

        def forward(self, x):
            for number in range(UNUSED):
                x = self.links[number](x)
            return x

        construct = forward

    return Chain(), tensor


def _rows(rank, batch):
    """None at all on one occasion."""
    return np.random.default_rng(10 * batch + rank).normal(size=((rank + batch) % 4, 5)).astype(np.float32)


def _by_hand():
    weights = START.astype(np.float64)
    for step in range(3):
        x = np.concatenate([_rows(rank, batch) for rank in range(2) for batch in (2 * step, 2 * step + 1)])
        hidden = x @ weights[0] @ weights[1]
        slope = 2 * (hidden @ weights[2]) / x.size
        gradients = {0: x.T @ slope @ (weights[1] @ weights[2]).T, 2: hidden.T @ slope}
        for number, gradient in gradients.items():
            weights[number] -= 0.1 * 0.5**step * (gradient + 0.01 * weights[number])
    return weights


def _start(stage, platform):
    model, tensor = _build(platform)
    optimizer = {"type": "SGD", "params": {"lr": 0.1, "weight_decay": 0.01}}
    config = config_for(stage, accumulation=2, optimizer=optimizer, scheduler=SCHEDULE)
    return shardwise.initialize(model=model, config=config)[0], tensor


def _loss(engine, x, fails_in=None):
    output = engine(x)
    if fails_in == "forward":
        raise ZeroDivisionError
    if fails_in == "backward":
        output.register_hook(lambda _: 1 / 0)
    return (output * output).mean(), "more"


def _train(engine, tensor, batches):
    for batch in batches:
        rows = _rows(dist.get_rank(), batch)
        x = tensor(rows if len(rows) else np.full((1, 5), np.nan, np.float32))
        loss, more = engine.forward_backward(_loss, engine, x=x, weight=len(rows))
        assert more == "more"
        np.testing.assert_equal(loss.item(), _loss(engine, x)[0].item())
        engine.step()


def _contract(stage, platform, folder):
    engine, tensor = _start(stage, platform)
    x = tensor(_rows(0, 1))
    for where in ("forward", "backward"):
        with pytest.raises(ZeroDivisionError):
            engine.forward_backward(_loss, engine, x, where)
    _train(engine, tensor, range(3))
    engine.save_checkpoint(folder / str(stage))  # in the middle of a window

    engine, tensor = _start(3 - stage, PLATFORMS[PLATFORMS.index(platform) - 1])  # the other one, if there is one
    engine.load_checkpoint(folder / str(stage))
    _train(engine, tensor, range(3, 6))
    assert gathered_units(engine) == []
    state = shardwise.full_state_dict(engine.module)

    engine, _ = _start(stage, platform)
    engine.forward_backward(_loss, engine, x)
    ranges = profiled_ranges(lambda: engine.forward_backward(_loss, engine, x))
    return np.stack([state[f"links.{number}.weight"] for number in range(4)]), ranges


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_contract(platform, tmp_path):
    for results in at_every_stage(_contract, platform, tmp_path):
        for weights, _ in results:
            np.testing.assert_allclose(weights, _by_hand(), rtol=0, atol=1e-5)
        assert [label for label in results[3][1] if label.startswith("pre_")] == [
            *("pre_forward prefetch:links.0", "pre_forward unshard:links.0", "pre_forward prefetch:links.1"),
            *("pre_forward unshard:links.1", "pre_forward prefetch:links.2", "pre_forward unshard:links.2"),
            *("pre_backward unshard:links.2", "pre_backward prefetch:links.1"),  # the last of forward stays gathered
            *("pre_backward unshard:links.1", "pre_backward prefetch:links.0", "pre_backward unshard:links.0"),
        ]
