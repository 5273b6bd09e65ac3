"""What torch's operators do to their operands."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from shardwise.torch_internals import CAST, schema_of

_aten = torch.ops.aten
FILLED_ALIKE = {op.default for op in (_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like)}
_UNTAGGED = {
    CAST,
    _aten.copy_.default,
    _aten.zero_.default,
    _aten.fill_.Scalar,
    _aten.fill_.Tensor,
    _aten.masked_fill_.Scalar,
}


def is_elementwise(func: Any) -> bool:
    """Whether each element of its one result depends only on the operands' elements in that place."""
    if func in _UNTAGGED:
        return True
    if torch.Tag.nondeterministic_seeded in func.tags or len(schema_of(func).returns) != 1:
        return False
    # Many in-place operators lack the tag that their out-of-place twins have.
    twins = getattr(_aten, func.overloadpacket.__name__.removesuffix("_"), None) if func.namespace == "aten" else None
    twin = getattr(twins, schema_of(func).overload_name or "default", func)
    returns_tensor = isinstance(schema_of(func).returns[0].type, torch.TensorType)
    return returns_tensor and (torch.Tag.pointwise in func.tags or torch.Tag.pointwise in twin.tags)


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    """The places, among the positional and then the keyword arguments, of those that it changes."""
    names = list(kwargs)
    return [
        place if place < len(args) else len(args) + names.index(name)
        for place, name in _written_arguments(func)
        if place < len(args) or name in kwargs
    ]


@functools.cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(schema_of(func).arguments)
    return [
        (place, argument.name) for place, argument in arguments if argument.alias_info and argument.alias_info.is_write
    ]
