"""Parameters that several stages hold.

Each has a flat buffer to itself, so that counterparts on those stages own the same range of it. They start from the
same values, add their gradients in the same order and run the same kernels, and so stay equal to the bit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from shardwise.distributed.coordinator import Coordinator, digest
from shardwise.distributed.dims import Dim, ParallelDims
from shardwise.errors import ConfigError, RankMismatchError
from shardwise.offload.disk import evict
from shardwise.parallel.pipeline.link import Link
from shardwise.parallel.pipeline.module import PipelineModule
from shardwise.platforms.pytorch.platform import has_forward
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.partition import UnitPlan
from shardwise.sharding.tensors.checksums import checksum

_PIECE = 1 << 21


@dataclass(eq=False)
class _Tie:
    name: str
    stages: list[int]
    parameter: ShardedParameter | None
    """None on the other stages."""
    edits_seen: int = 0
    was_edited: bool = False


class Ties:
    def __init__(self, module: PipelineModule, plans: Sequence[UnitPlan], job: Coordinator, dims: ParallelDims) -> None:
        """Collective over the job. It changes nothing, and raises on all ranks."""
        self._module, self._stage = module, module.stage_id
        own = {module.first_names.get(p.name, p.name): p for plan in plans for p in plan.parameters}
        buffers = [name for name, _ in module.tied_modules.named_buffers("tied_modules")]
        everyone = job.share_json([{name: _kept_as(parameter) for name, parameter in own.items()}, buffers])
        by_stage, all_buffers = zip(*(everyone[rank] for rank in dims.group(Dim.PIPELINE, 0)), strict=True)
        self._buffers = {
            name: [stage for stage, theirs in enumerate(all_buffers) if name in theirs]
            for names in all_buffers
            for name in names
        }
        if empty := [stage for stage, names in enumerate(by_stage) if not names]:
            raise ConfigError(
                f"pipeline stage {empty[0]} has no parameters; use fewer stages or another partition_method"
            )
        self._ties = []
        for name in dict.fromkeys(name for names in by_stage for name in names):
            kept = {stage: names[name] for stage, names in enumerate(by_stage) if name in names}
            if len(set(kept.values())) > 1:
                ways = "; ".join(f"stage {stage}: {way}" for stage, way in kept.items())
                raise ConfigError(f"the stages that share {name} must keep it alike ({ways})")
            if len(kept) > 1:
                self._ties.append(_Tie(name, list(kept), own.get(name)))

    def __bool__(self) -> bool:
        return bool(self._ties)

    def set_apart(self, plans: Sequence[UnitPlan]) -> list[UnitPlan]:
        """The same plans, with a unit for each tied parameter."""
        tied = [tie.parameter for tie in self._ties if tie.parameter]
        kept = []
        for plan in plans:
            rest = [parameter for parameter in plan.parameters if parameter not in tied]
            if rest or self._module in plan.modules:
                kept.append(UnitPlan(plan.name, plan.reshards, rest, plan.modules, plan.users))
        for parameter in tied:
            users = [
                module
                for module in self._module.modules()
                if has_forward(module) and any(own is parameter.tensor for own in module.parameters(recurse=False))
            ]
            reshards = parameter.spec.storage.placement.reshards
            kept.append(UnitPlan(parameter.name, reshards, [parameter], users * reshards, users * (not reshards)))
        return kept

    def copy_first_values(self, link: Link) -> None:
        """Start every copy from that of the first stage. Collective over the job, after a barrier."""
        for tie in self._ties:
            whole = tie.parameter.full_master() if tie.parameter and self._stage == tie.stages[0] else None
            whole = link.broadcast(whole, tie.stages[0], tie.stages[1:])
            if tie.parameter and self._stage != tie.stages[0]:
                tie.parameter.write(whole)
        for name, (first, *others) in self._buffers.items():
            buffer = self._module.get_buffer(name) if self._stage in (first, *others) else None
            value = link.broadcast(buffer, first, others)
            if buffer is not None and value is not buffer:
                buffer.copy_(value)

    def add_gradients(self, link: Link, optimizer: Optimizer) -> None:
        """Give every copy the sum of the stages' gradients. Collective over the job, once reductions have ended."""
        own = [_condition(tie, optimizer) for tie in self._ties]
        table = link.share([number for numbers in own for number in numbers])
        for place, tie in enumerate(self._ties):
            rows = (table[stage][4 * place : 4 * place + 4] for stage in tie.stages)
            sizes, have_gradients, were_edited, options = zip(*rows, strict=True)
            if len(set(options)) > 1:
                raise RankMismatchError(
                    f"stages {tie.stages} share {tie.name}, but would update it differently; freeze it on all or "
                    "none, and put it in parameter groups with the same options"
                )
            if any(were_edited):
                self._require_equal(tie, link)
            if any(have_gradients):
                self._add(tie, link, int(max(sizes)))

    def note_edits(self) -> None:
        """Before a step's first backward, at whose end a stage forgets what its ranks have written."""
        for tie in self._ties:
            if parameter := tie.parameter:
                tie.was_edited = parameter.edit_count != tie.edits_seen or parameter.may_be_edited()
                if parameter.model.coordinator.size == 1 and not parameter.unit.reshards:
                    parameter.forget_writes()  # no other rank has to hear of them

    def note_update(self) -> None:
        for tie in self._ties:
            tie.edits_seen = tie.parameter.edit_count if tie.parameter else 0

    def surplus_squares(self, sum_of_squares: Callable[[torch.Tensor], float]) -> float:
        """What this rank has added to its stage's squared norm for copies that an earlier stage counts."""
        copies = [tie.parameter for tie in self._ties if tie.parameter and tie.stages[0] != self._stage]
        return sum(
            sum_of_squares(gradient) / parameter.buffer.placement.replicas
            for parameter in copies
            if parameter.has_gradient and (gradient := parameter.gradient()) is not None
        )

    def _require_equal(self, tie: _Tie, link: Link) -> None:
        own = digest(int(checksum(tie.parameter.weight_shard().read()))) if tie.parameter else 0
        table = link.share([own])
        if len({table[stage][0] for stage in tie.stages}) > 1:
            raise RankMismatchError(
                f"stages {tie.stages} share {tie.name}, but have written different values to it, as rank "
                f"{dist.get_rank()} has found; make the same edit on each, or make it before initialize on the first"
            )

    def _add(self, tie: _Tie, link: Link, size: int) -> None:
        gradient, others = None, [stage for stage in tie.stages if stage != self._stage]
        if parameter := tie.parameter:
            if not parameter.has_gradient:
                parameter.model.gradients.start_keeping(parameter)
                parameter.buffer.gradients.add_reduced(parameter.index, torch.zeros((), device="cpu"))
            gradient = parameter.gradient()
        for start in range(0, size, _PIECE):
            if gradient is None:
                link.swap([], [])
                continue
            kept = gradient.view(-1)[start : start + _PIECE]
            own = kept.to(link.device)
            terms = {stage: own if stage == self._stage else torch.empty_like(own) for stage in tie.stages}
            link.swap([(stage, own) for stage in others], [(stage, terms[stage]) for stage in others])
            total, *rest = terms.values()
            for term in rest:
                total.add_(term)
            evict(kept if total is kept else kept.copy_(total))


def _kept_as(parameter: ShardedParameter) -> str:
    spec, storage = parameter.spec, parameter.spec.storage
    boxes = spec.division.boxes
    return ", ".join(
        [
            f"{list(spec.shape)}",
            f"{storage.dtypes.compute}",
            "trained" if parameter.trainable else "not trained",
            f"state on {storage.state_store.device.type}",
            f"split along dimension {boxes.dim} as {boxes.ranges}" if boxes else "not split",
        ]
    )


def _condition(tie: _Tie, optimizer: Optimizer) -> list[float]:
    """The size of its gradient, whether it has one, whether it was edited, and a digest of how it is updated."""
    if (parameter := tie.parameter) is None:
        return [0, 0, 0, 0]
    gradient = parameter.gradient() if parameter.has_gradient else None
    options = [
        {name: repr(value) for name, value in group.items() if isinstance(value, int | float | tuple)}
        for group in optimizer.param_groups
        if any(tensor is parameter.tensor for tensor in group["params"])
    ]
    size = 0 if gradient is None else gradient.numel()
    return [size, gradient is not None, tie.was_edited, digest([options, parameter.tensor.requires_grad])]
