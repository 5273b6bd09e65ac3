"""The tensors that transformers renames, joins or splits on loading, each made only when it is asked for."""

import copy
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwise.errors import ConfigError


@dataclass(frozen=True)
class Source:
    """A tensor that has not been read."""

    place: str
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]


def converted(model: nn.Module, stored: Mapping[str, Source]) -> dict[str, Source]:
    """By the model's names, as `from_pretrained` would find them. Empty for any other library's model."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return {}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules, state, prefix = (
        get_model_conversion_mapping(model),
        model.state_dict(keep_vars=True),
        model.base_model_prefix,
    )
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found, parts = {}, dict[str, list[tuple[str, str]]]()
    for key in sorted(stored, key=dot_natural_key):  # expert 2 comes before expert 10
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name in state and pattern is None:
            found[name] = stored[key]
        elif name in state and pattern:
            parts.setdefault(name, []).append((key, pattern))
    if not parts:
        return found
    # Conversions look at the model's shapes, which sharding and adapters go on to change.
    with torch.device("meta"):
        outline = type(model)(copy.deepcopy(model.config))

    def convert(name: str, *, reads: bool) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(by_pattern[parts[name][0][1]])
        for key, pattern in parts[name]:
            blank = functools.partial(torch.empty, stored[key].shape, device="meta")
            converter.add_tensor(name, key, pattern, stored[key].read if reads else blank)  # type: ignore[arg-type]
        try:
            made: dict[str, Any] = converter.convert(name, model=outline, config=outline.config)
        except Exception as error:  # each operation has its own
            raise ConfigError(f"cannot make {name} from {stored[parts[name][0][0]].place}: {error}") from None
        return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}

    def read(name: str, target: str) -> torch.Tensor:
        return convert(name, reads=True)[target].contiguous()

    for name, ((key, _), *_) in parts.items():
        for target, blank in convert(name, reads=False).items():
            found[target] = Source(stored[key].place, tuple(blank.shape), functools.partial(read, name, target))
    return found
