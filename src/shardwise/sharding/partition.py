"""Cut a model into units: the groups of parameters that are gathered and reduced together."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import nn
from torch.jit import ScriptModule

from shardwise.config.schema import Zero
from shardwise.distributed.mesh import Placement
from shardwise.sharding.parameter import ShardedParameter
from shardwise.sharding.platform import ModuleNode

_LARGEST_UNIT = 1 << 28
# Small units share a reduction up to this many elements. Larger buckets would only delay the overlap with backward.
_LARGEST_BUCKET = 1 << 22
# Below this many elements, a gather costs little more than its messages' latency.
_WORTH_A_GATHER = 1 << 18
_MANY_UNITS = 24
_FEWEST_JOINED_UNITS = 6


@dataclass
class UnitPlan:
    name: str
    reshards: bool
    parameters: list[ShardedParameter] = field(default_factory=list)
    modules: Sequence[nn.Module] = ()
    """The modules whose forward needs these parameters gathered."""
    users: list[nn.Module] = field(default_factory=list)
    """The same for parameters that stay whole."""


def plan_units(root: ModuleNode, zero: Zero) -> list[UnitPlan]:
    """Units by module for the parameters that reshard, and buckets for those that stay whole."""
    units, buckets = [], list[UnitPlan]()
    bucket_limit, filled = min(zero.reduce_bucket_size, _LARGEST_BUCKET), 0
    for node, parameters in _parameters_by_unit(root).items():
        sharded = [p for p in parameters if p.spec.storage.placement.reshards]
        if sharded or (zero.stage == 3 and node is root and not isinstance(node.module, ScriptModule)):
            units.append(UnitPlan(node.name, True, sharded, [node.module]))
        if resident := [p for p in parameters if not p.spec.storage.placement.reshards]:
            if not buckets or filled + _size(resident) > bucket_limit:
                buckets.append(UnitPlan(node.name, False))
                filled = 0
            buckets[-1].parameters += resident
            buckets[-1].users += [node.module] * node.has_forward
            filled += _size(resident)
    return [*units[:1], *_join_tiny(units[1:]), *buckets]


def plan_buffers(plan: UnitPlan) -> list[list[ShardedParameter]]:
    """One for each kind of parameter. One that dwarfs the rest stands alone, so that its gradient needs no copy."""
    sizes = Counter[Placement]()
    for parameter in plan.parameters:
        sizes[parameter.spec.storage.placement] += parameter.spec.planned_numel
    kinds: dict[object, list[ShardedParameter]] = {}
    for parameter in plan.parameters:
        storage = parameter.spec.storage
        is_large = parameter.spec.planned_numel > max(_LARGEST_BUCKET, sizes[storage.placement] // 2)
        kinds.setdefault((storage, parameter.trainable, is_large), []).append(parameter)
    return list(kinds.values())


def _join_tiny(plans: Sequence[UnitPlan]) -> list[UnitPlan]:
    """In a model of many units, neighbours share one while it stays small, both in itself and beside the model."""
    if len(plans) <= _MANY_UNITS:
        return list(plans)
    limit = min(_WORTH_A_GATHER, sum(_size(plan.parameters) for plan in plans) // _FEWEST_JOINED_UNITS)
    joined, filled = list[UnitPlan](), 0
    for plan in plans:
        if not joined or filled + _size(plan.parameters) > limit:
            joined.append(UnitPlan(plan.name, plan.reshards))
            filled = 0
        joined[-1].parameters += plan.parameters
        joined[-1].modules = [*joined[-1].modules, *plan.modules]
        filled += _size(plan.parameters)
    return joined


def _size(parameters: Sequence[ShardedParameter]) -> int:
    return sum(parameter.spec.planned_numel for parameter in parameters)


def _parameters_by_unit(root: ModuleNode) -> dict[ModuleNode, list[ShardedParameter]]:
    """A parameter belongs to the lowest unit that contains all its users."""
    units: dict[int, ModuleNode] = {}
    for node in [root, *_choose_units(root)]:
        units.setdefault(id(node.module), node)
    shared_by: dict[ShardedParameter, list[ModuleNode]] = {}

    def visit(node: ModuleNode, enclosing: list[ModuleNode]) -> None:
        if id(node.module) in units:
            enclosing = [*enclosing, units[id(node.module)]]
        for parameter in node.parameters:
            shared_by[parameter] = [unit for unit in shared_by.get(parameter, enclosing) if unit in enclosing]
        for child in node.children:
            visit(child, enclosing)

    visit(root, [])
    owned: dict[ModuleNode, list[ShardedParameter]] = {unit: [] for unit in units.values()}
    for parameter, candidates in shared_by.items():
        owned[candidates[-1]].append(parameter)
    return owned


def _choose_units(root: ModuleNode) -> Iterator[ModuleNode]:
    """The members of containers (blocks) and what lies beside them (embeddings, heads), unless they are too large."""

    @functools.cache
    def size(node: ModuleNode) -> int:
        return _size(node.parameters) + sum(map(size, node.children))

    limit = min(size(root) // 2, _LARGEST_UNIT)

    def below(parent: ModuleNode) -> Iterator[ModuleNode]:
        for node in filter(size, parent.children):
            is_block = parent.is_container or not any(inner.is_container for inner in node.walk())
            is_whole = node.has_forward and is_block and size(node) <= limit
            if is_whole or (node.has_forward and node.parameters):
                yield node
            if not is_whole:
                yield from below(node)

    return below(root)
