"""Move a model's parameters into units. `initialize` and `fully_shard` both end here."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn

from shardwise.construction.initial_values import InitialValues
from shardwise.distributed.coordinator import Call, Coordinator, Level
from shardwise.errors import ConfigError
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.parameter import sharded_parameter
from shardwise.sharding.partition import UnitPlan
from shardwise.sharding.tensors.gathered import TIED_TO
from shardwise.sharding.unit import Unit


def check_model(
    call: str, coordinator: Coordinator, module: nn.Module, plans: Sequence[UnitPlan], facts: Mapping[str, str]
) -> None:
    """Raise on all ranks unless they have the same model and `facts`, and it can be sharded. Changes nothing."""
    coordinator.wait(Call(Level.COLLECTIVE, call))
    parameters = [parameter for plan in plans for parameter in plan.parameters]
    own = {
        p.name: f"{list(p.shape)}, {p.tensor.dtype}, {'trained' if p.trainable else 'not trained'}" for p in parameters
    }
    buffers = {name: f"{list(buffer.shape)}, {buffer.dtype}" for name, buffer in module.named_buffers()}
    coordinator.require_same("model", {**own, **buffers, **facts})
    _refuse_shared_memory(module)


def build_units(
    model: ShardedModel,
    plans: Sequence[UnitPlan],
    values: InitialValues,
    *,
    buffer_dtype: torch.dtype | None = None,
    after_unit: Callable[[], None] = lambda: None,
) -> list[Unit]:
    """Shard the planned parameters, starting from the same values on all ranks, and hook their modules. Collective."""
    units = []
    for plan in plans:
        units.append(unit := Unit(plan, model, values.of))
        model.add(unit)
        after_unit()
    values.place_buffers(buffer_dtype)
    model.platform.finish_building()
    for unit in units:  # only now, since a former owner unhooks the modules as it hands over its last parameter
        for module in unit.modules:
            model.platform.wrap(module, "forward", unit.visit)
    model.strangers.accept_present()
    return units


def _refuse_shared_memory(module: nn.Module) -> None:
    """Each parameter moves to a place of its own, so an update of one would no longer reach the other."""
    names = {tensor: name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    pairs = [(tensor, tie.tensor()) for tensor in names if (tie := getattr(tensor, TIED_TO, None))]
    by_storage: dict[object, list[torch.Tensor]] = {}
    for tensor in names:
        if not (
            sharded_parameter(tensor) or tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "to_local")
        ):
            by_storage.setdefault((tensor.device, tensor.untyped_storage().data_ptr()), []).append(tensor)
    for sharing in by_storage.values():
        pairs += [pair for pair in itertools.combinations(sharing, 2) if _overlap(*pair)]
    for first, second in pairs:
        if second in names and (first.requires_grad or second.requires_grad):
            raise ConfigError(
                f"{names[first]} and {names[second]} share memory, and sharding would part them; register one "
                "parameter in both places and transpose or slice it in forward, or clone one of them"
            )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def extent(tensor: torch.Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize

    (start, stop), (other_start, other_stop) = extent(first), extent(second)
    if not (first.numel() and second.numel()) or stop <= other_start or other_stop <= start:
        return False
    if first.itemsize != second.itemsize:
        return True
    # Columns of one matrix interleave without touching.
    marks = torch.zeros(first.untyped_storage().nbytes() // first.itemsize, dtype=torch.bool, device="cpu")
    marks.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(marks.as_strided(second.shape, second.stride(), second.storage_offset()).any())
