"""Steps that repeat until they are replayed, and then one in which ranks do something else, against the twin."""

import copy
import random

import torch
import torch.distributed as dist
from loops import Loop
from twin import Mlp, config_for, inputs

import shardwise
from shardwise.distributed import coordinator, replay
from shardwise.distributed.coordinator import Coordinator

SURPRISES = (
    *("route", "no layers", "read at the seam", "evaluate at the seam", "two forwards", "no backward"),
    *("edit at the seam", "collective in forward", "collective in backward", "raise in forward", "skip backward"),
)


def count_rounds(action):
    counts, share = [], Coordinator.share
    Coordinator.share = lambda self, row: counts.append(1) or share(self, row)
    try:
        action()
    finally:
        Coordinator.share = share
    return len(counts)


class Surprising(Mlp):
    """`meet` is a place in forward where all ranks are in a collective of the script's own."""

    def forward(self, x, route=None, meet=None, fail=False):
        x = self.first(x)
        for number in range(len(self.blocks)) if route is None else route:
            x = x + self.blocks[number](x)
        if meet == "forward":
            dist.barrier()
        if meet == "backward":
            x.register_hook(lambda _: dist.barrier())
        if fail:
            raise ValueError("a bad batch")
        return self.last(x)


def _gentle(parameters):
    """With the usual rate, so many steps on this loss diverge."""
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.5, weight_decay=0.01)


def _step(loop, step, surprise, odd_rank, route, device):
    model, own = loop.engine or loop.model, dist.get_rank()
    ranks, total = range(dist.get_world_size()) if loop.is_twin else [own], 0
    for rank in ranks:
        is_odd, x, options = rank == odd_rank, inputs(rank, step).to("cpu" if loop.is_twin else device), {}
        if is_odd and surprise in ("route", "no layers", "collective in forward"):
            options["route"] = [] if surprise == "no layers" else route
        if surprise.startswith("collective") and not loop.is_twin:
            options["meet"] = surprise.split()[-1]
        if is_odd and surprise == "raise in forward":
            try:
                model(x, fail=True)
            except ValueError:
                x = x + 1
        loss = (model(x, **options) - 1).square().mean()
        total = total + (loss + model(x * 2).mean() if surprise == "two forwards" else loss) / len(ranks)
    seen = None
    if surprise == "read at the seam" and own == odd_rank:
        seen = copy.deepcopy(loop.model.blocks[1][0].weight).detach().cpu()
    if surprise == "evaluate at the seam" and own == odd_rank:
        with torch.no_grad():
            seen = model(x.new_ones(1, 5)).cpu()
    if surprise == "edit at the seam":
        loop.model.last.bias.data.add_(0.1)
    if not loop.is_twin:
        dist.barrier()
    loop.optimizer.zero_grad()  # it must not drop what other ranks have sent meanwhile
    if surprise == "skip backward":
        return seen
    if surprise != "no backward":
        loop.backward(loss=total)
    loop.step()
    return seen


def surprising_run(seed, layout, device="cpu", surprises=SURPRISES):
    """Returns the rounds of a step just before each surprise."""
    coordinator._PATIENCE_WITH_COMPUTATION, replay._BACK_OFF = 0.3, 1
    choices, rounds = random.Random(seed), []
    layout = config_for(layout[0], zero=layout[1]) if isinstance(layout, list) else layout
    twin, loop = Loop(None, Surprising, _gentle), Loop(layout, Surprising, _gentle, device=device)
    for number, surprise in enumerate(choices.sample(surprises, len(surprises))):
        odd_rank, route = choices.randrange(dist.get_world_size()), choices.choices(range(3), k=choices.randint(1, 4))
        described = f"after {surprise!r} at {layout}: {{}}".format
        for step in range(6 * number, 6 * number + 6):
            arguments = step, surprise if step % 6 == 5 else "", odd_rank, route, device
            results = [_step(twin, *arguments)]
            count = count_rounds(lambda: results.append(_step(loop, *arguments)))  # noqa: B023
            torch.testing.assert_close(*results, msg=described)
            rounds += [count] * (step % 6 == 4)
        state = shardwise.full_state_dict(loop.model)
        torch.testing.assert_close(state, dict(twin.model.state_dict()), rtol=0, atol=1e-5, msg=described)
    return rounds
