"""Move a model's parameters into units. `initialize` and `fully_shard` both end here."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn

from shardwise.construction.initial_values import InitialValues
from shardwise.construction.shared_memory import guarding_views, refuse_shared_memory
from shardwise.distributed.coordinator import Call, Coordinator, Level
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.partition import UnitPlan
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
    refuse_shared_memory(module)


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
    with guarding_views(model.platform.module):
        for plan in plans:
            units.append(unit := Unit(plan, model, values.of))
            model.add(unit)
            after_unit()
    values.place_buffers(buffer_dtype)
    model.platform.finish_building()
    for unit in units:  # only now, since a former owner unhooks the modules as it hands over its last parameter
        for module in unit.modules:
            model.platform.wrap(module, "forward", unit.visit)
    model.publication.overlap_with_forward()
    model.strangers.accept_present()
    model.barrier("the end of sharding")  # from here on any rank may read alone
    return units
