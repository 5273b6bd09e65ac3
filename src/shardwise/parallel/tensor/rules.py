"""Which layers to split, by a config's patterns or a transformers model's own plan."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from torch import nn

from shardwise.config.schema import Config
from shardwise.config.tensor_parallel import LayerRule
from shardwise.errors import ConfigError
from shardwise.parallel.pretrained_layers import pretrained_models


class Style(Enum):
    COLUMNS = 1
    """Each member makes some of the outputs, and passes only those on."""
    GATHERED_COLUMNS = 2
    """The same, but the members join them."""
    ROWS = 3
    """Each member takes some of the inputs, and the members add up their results."""
    VOCABULARY = 4
    """Each member embeds some of the tokens."""


@dataclass(frozen=True)
class Rule:
    name: str
    module: nn.Module
    style: Style
    fused: int | tuple[int, ...] = 1
    """The number of equal parts that the weight joins, or their sizes. Each is split by itself."""
    is_asked_for: bool = False
    """The config names it, so it is an error if it cannot be followed."""
    unknown_style: str | None = None


# The plan's other styles are for whole parameters, whose gradients need no help here, and for routed experts.
_OF_PLAN = {
    "colwise": (Style.COLUMNS, 1),
    "unit_colwise": (Style.COLUMNS, 1),
    "packed_colwise": (Style.COLUMNS, 2),
    "colwise_rep": (Style.GATHERED_COLUMNS, 1),
    "colwise_gather_output": (Style.GATHERED_COLUMNS, 1),
    "rowwise": (Style.ROWS, 1),
    "rowwise_rep": (Style.ROWS, 1),
    "rowwise_split_input": (Style.ROWS, 1),
    "embedding_rowwise": (Style.VOCABULARY, 1),
}


def base_of(module: Any) -> nn.Module:
    """The layer inside PEFT's wrapper, if it is one."""
    base: nn.Module = getattr(module, "base_layer", module)
    return base


def is_linear(module: nn.Module) -> bool:
    """With no computation of its own besides."""
    return type(module).forward is nn.Linear.forward or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def rules_for(model: nn.Module, config: Config) -> list[Rule]:
    """In the model's order."""
    section = config.tensor_parallel.partition_config
    given, pretrained = section.rules, pretrained_models(model)
    kinds = {str(part.config.model_type).lower() for part in pretrained.values()}
    given = [each for each in given if not each.model_types or kinds & {kind.lower() for kind in each.model_types}]
    plan = {
        (re.escape(f"{prefix}.") if prefix else "") + pattern.replace("*", r"\d+"): style
        for prefix, part in pretrained.items()
        for pattern, style in (part.tp_plan or {}).items()
        if ("colwise" in style or "rowwise" in style) and (section.use_default_specs or not section.layer_specs)
    }
    layers, rules = dict(_layers(model, "", skips_experts=config.expert_parallel.size > 1)), {}
    for name, module in layers.items():
        match = next((each for each in given if any(re.match(p, f"{name}.weight") for p in each.patterns)), None)
        if match and match.partition_type != "skip":
            rules[module] = _from_config(name, module, match)
        elif not match and (planned := next((plan[p] for p in plan if re.fullmatch(p, name)), None)):
            rules[module] = _from_plan(name, module, planned)
        elif not match and section.strict_mode and is_linear(base_of(module)):
            raise ConfigError(f"tensor_parallel.partition_config.strict_mode is on, but no rule matches {name}")
    names = {module: name for name, module in layers.items()}
    for part in list(pretrained.values())[:1]:
        _settle_vocabulary(part, config, names, rules)
    return [rules[module] for module in names if module in rules]


def _layers(module: nn.Module, name: str, *, skips_experts: bool) -> Iterator[tuple[str, nn.Module]]:
    """The modules that have a weight. An adapter's layers go with the one that it adapts."""
    if base_of(module) is not module or "weight" in dict(module.named_parameters(recurse=False)):
        yield name, module
        return
    for key, child in module.named_children():
        if not (skips_experts and key in ("experts", "deepspeed_experts")):
            yield from _layers(child, f"{name}.{key}".lstrip("."), skips_experts=skips_experts)


def _from_plan(name: str, module: nn.Module, style: str) -> Rule:
    if style in _OF_PLAN:
        return Rule(name, module, *_OF_PLAN[style])
    return Rule(name, module, Style.ROWS if "rowwise" in style else Style.COLUMNS, unknown_style=style)


def _from_config(name: str, module: nn.Module, rule: LayerRule) -> Rule:
    base = base_of(module)
    if isinstance(base, nn.Embedding):
        return Rule(name, module, Style.VOCABULARY, is_asked_for=True)
    columns = Style.GATHERED_COLUMNS if rule.gather_output else Style.COLUMNS
    style, dim = (Style.ROWS, 1) if rule.partition_type == "row" else (columns, 0)
    shape = rule.shape or [-1, -1]
    if rule.partition_dim not in (None, dim) or len(shape) != 2 or isinstance(shape[1 - dim], list):
        raise ConfigError(
            f"tensor_parallel cannot split {name} with partition_dim {rule.partition_dim} and shape {rule.shape}: "
            "a column rule cuts dimension 0 of [outputs, inputs], and a row rule dimension 1"
        )
    parts = shape[dim]
    return Rule(name, module, style, tuple(parts) if isinstance(parts, list) else max(parts, 1), is_asked_for=True)


def _settle_vocabulary(model: Any, config: Config, names: dict[nn.Module, str], rules: dict[nn.Module, Rule]) -> None:
    section, head = config.tensor_parallel, model.get_output_embeddings()
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        embedding = None
    wants_head, wants_embedding = section.vocab_parallel_lm_head, section.vocab_parallel_embedding
    if config.shardwise.tiled_loss or config.sequence_parallel_size > 1:  # the tiled loss takes the whole weight
        if wants_head:
            raise ConfigError(
                "tensor_parallel.vocab_parallel_lm_head cannot be combined with shardwise.tiled_loss or "
                "sequence_parallel_size, which split the head's work by tokens"
            )
        wants_head = False
    for module, wanted, style in (
        (head, wants_head, Style.GATHERED_COLUMNS),
        (embedding, wants_embedding, Style.VOCABULARY),
    ):
        if wanted and module in names:
            rules[module] = Rule(names[module], module, style, is_asked_for=True)
        elif wanted is False:
            rules.pop(module, None)
    if head in rules and rules[head].style is not Style.ROWS:
        rules[head] = replace(rules[head], style=Style.GATHERED_COLUMNS)
    if head in names and embedding in names and base_of(head).weight is base_of(embedding).weight:
        if head in rules and rules[head].style is Style.GATHERED_COLUMNS:
            rules.setdefault(embedding, Rule(names[embedding], embedding, Style.VOCABULARY))
        elif not wants_embedding:
            rules.pop(embedding, None)
