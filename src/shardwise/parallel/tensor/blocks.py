"""Group the layers that pass split features to each other, and deal those features out to the members."""

import inspect
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise.errors import ConfigError
from shardwise.parallel.peers import even_sizes, ranges_of
from shardwise.parallel.tensor.rules import Rule, Style, base_of, is_linear, is_transposed
from shardwise.platforms.pytorch.platform import has_forward

logger = logging.getLogger(__name__)

Ranges = tuple[tuple[range, ...], ...]
"""For each member, the features that it has."""

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head")
_HEADS = ("num_heads", "n_heads", "n_head", "num_attention_heads", "num_attn_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "kv_n_heads")
_WIDTHS = ("split_size", "all_head_size", "inner_dim", "embed_dim", "hidden_size", "d_model", "n_embd")
# All that the forward of a scaled embedding mentions. One that looks at the tokens would mistake the members' numbers.
_ONLY_SCALES = {"super", "forward", "embed_scale", "to", "weight", "dtype"}


class _UnsplittableError(Exception):
    pass


@dataclass(frozen=True)
class Layer:
    rule: Rule
    ranges: Ranges
    keeps_weights: bool = False
    """Several members need the same key-value head. Each computes all of them, and passes its own on."""

    @property
    def width(self) -> int:
        return max(part.stop for theirs in self.ranges for part in theirs)

    def linears(self) -> Iterator[tuple[Any, bool]]:
        """The modules that it computes with, and whether each is split. Of LoRA's two factors, only one is."""
        module: Any = self.rule.module
        yield base_of(module), not self.keeps_weights
        if base_of(module) is not module:
            is_rows = self.rule.style is Style.ROWS
            yield from ((factor, is_rows) for factor in module.lora_A.values())
            yield from ((factor, not (is_rows or self.keeps_weights)) for factor in module.lora_B.values())

    def cuts(self) -> Iterator[tuple[torch.Tensor, tuple[int, Ranges]]]:
        """Its split parameters, with the dimension and ranges of each."""
        is_rows = self.rule.style is Style.ROWS
        for module in (module for module, is_split in self.linears() if is_split):
            yield module.weight, (int(is_rows != is_transposed(module)), self.ranges)
            if not is_rows and getattr(module, "bias", None) is not None:
                yield module.bias, (0, self.ranges)


@dataclass
class Block:
    """Such as an attention or an MLP, or else one layer that takes and gives whole features."""

    name: str
    module: nn.Module | None
    rules: list[Rule] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    attributes: list[tuple[nn.Module, str, int]] = field(default_factory=list)
    """Counts that describe this member's part, for the length of the block's forward."""
    is_doubtful: bool = False
    """Its code may not have been written for parts of its layers."""

    @property
    def is_asked_for(self) -> bool:
        return any(rule.is_asked_for for rule in self.rules)


def plan_blocks(
    model: nn.Module, rules: Sequence[Rule], size: int, member: int, *, may_be_none: bool = False
) -> list[Block]:
    """A block of the model's own plan that cannot be split stays whole. For one of the config's, that is an error."""
    blocks, reasons = [], dict[str, list[str]]()

    def give_up(block: Block, reason: str) -> None:
        if block.is_asked_for:
            raise ConfigError(f"tensor_parallel cannot split {block.name or 'the model'}: {reason}")
        reasons.setdefault(reason, []).append(block.name)

    for block in _grouped(model, rules):
        try:
            _deal_out(model, block, size, member)
            blocks.append(block)
        except _UnsplittableError as error:
            give_up(block, str(error))
    users = Counter(tensor for module in model.modules() for tensor in module.parameters(recurse=False))
    while True:
        cuts = Counter(cut for block in blocks for layer in block.layers for cut in _by_identity(layer))
        counts = {id(tensor): count for tensor, count in users.items()}
        torn = [b for b in blocks if any(cuts[c] < counts[c[0]] for layer in b.layers for c in _by_identity(layer))]
        if not torn:
            break
        for block in torn:
            give_up(block, "it shares a weight with a module that is not split in the same way")
        blocks = [block for block in blocks if not any(block is other for other in torn)]
    left = "; ".join(f"{names[0]}{' and others' * (len(names) > 1)}, since {why}" for why, names in reasons.items())
    if not (blocks or may_be_none):
        advice = "name its linear layers in tensor_parallel.partition_config"
        raise ConfigError(
            f"tensor_parallel finds nothing to split in {type(model).__name__}; {f'not {left}' if left else advice}"
        )
    if dist.is_initialized() and ((left and dist.get_rank() == 0) or not (blocks or member)):  # a plan has no ranks
        logger.warning("tensor_parallel leaves whole: %s", left or f"all the layers of rank {dist.get_rank()}")
    return blocks


def _by_identity(layer: Layer) -> list[tuple[int, tuple[int, Ranges]]]:
    return [(id(tensor), cut) for tensor, cut in layer.cuts()]


def ancestors(name: str) -> list[str]:
    """From the nearest to the root."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in reversed(range(len(parts)))]


def _grouped(model: nn.Module, rules: Sequence[Rule]) -> list[Block]:
    """Columns belong to the lowest module that also has rows, and rows to the lowest of those that has them."""
    above_rows = {name for rule in rules if rule.style is Style.ROWS for name in ancestors(rule.name)}
    homes = {
        rule.name: next((name for name in ancestors(rule.name) if name in above_rows), None)
        for rule in rules
        if rule.style is Style.COLUMNS
    }
    found = set(homes.values())
    rows = {
        rule.name: next((name for name in ancestors(rule.name) if name in found), None)
        for rule in rules
        if rule.style is Style.ROWS
    }
    complete, blocks = set(rows.values()), dict[str, Block]()
    for rule in rules:
        home = homes.get(rule.name, rows.get(rule.name))
        # A container has no forward in which to try the split, so its layers pass whole features to each other.
        if home is not None and home in complete and has_forward(model.get_submodule(home)):
            blocks.setdefault(home, Block(home, model.get_submodule(home))).rules.append(rule)
        else:
            alone = replace(rule, style=Style.GATHERED_COLUMNS) if rule.style is Style.COLUMNS else rule
            blocks[rule.name] = Block(rule.name, None, [alone])
    return list(blocks.values())


def _deal_out(model: nn.Module, block: Block, size: int, member: int) -> None:
    parts = [_part_sizes(rule) for rule in block.rules]
    widths = [width for sizes in parts for width in sizes]
    units = math.gcd(*widths)
    columns = [rule for rule in block.rules if rule.style is Style.COLUMNS]
    holders = list(dict.fromkeys(model.get_submodule(ancestors(rule.name)[0]) for rule in columns))
    inner = next((sum(sizes) for rule, sizes in zip(block.rules, parts, strict=True) if rule.style is Style.ROWS), 0)
    head_size, heads = _count(holders, _HEAD_SIZES), _count(holders, _HEADS)
    # A layer such as a gate may have one feature for each head.
    if head_size and not any(width % head_size and width * head_size != inner for width in [*widths, inner]):
        heads = inner // head_size
        units = math.gcd(*(width if width % head_size else width // head_size for width in widths))
    elif heads:
        units = math.gcd(units, heads, _count(holders, _KEY_HEADS) or heads)
    if heads and any(list(holder.parameters(recurse=False)) for holder in holders) and not block.is_asked_for:
        raise _UnsplittableError("its attention has parameters outside its layers")
    if units >= size:
        shares, keys = ranges_of(even_sizes(units, size)), list[range]()
    elif head_size and heads >= -(-size // units) * units and all(len(sizes) == 1 for sizes in parts):
        shares, keys = _sharing_key_heads(heads, units, size)
    else:
        raise _UnsplittableError(f"it has fewer independent {'heads' if heads else 'features'} than the {size} ranks")
    count = heads if keys else units
    for rule, sizes in zip(block.rules, parts, strict=True):
        if keys and sizes == [units * head_size]:
            block.layers.append(Layer(rule, _scaled(keys, units, sizes), keeps_weights=True))
        elif any(width % count for width in sizes):
            raise _UnsplittableError(f"its layers' widths do not fit its {heads} heads")
        else:
            block.layers.append(Layer(rule, _scaled(shares, count, sizes)))
    own = len(shares[member])
    block.is_doubtful = block.is_asked_for or bool(heads and not any(map(_uses_attention_interface, holders)))
    for holder in holders:
        counts = {"num_key_value_groups": own, **dict.fromkeys(_KEY_HEADS, 1)} if keys else {}
        for name in (*_HEADS, *_KEY_HEADS, *_WIDTHS) if block.is_doubtful and heads else ():
            if (whole := _count([holder], [name])) and (name not in _WIDTHS or whole == inner):
                counts.setdefault(name, whole * own // count)
        block.attributes += [(holder, name, value) for name, value in counts.items() if name in vars(holder)]


def _uses_attention_interface(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names


def _sharing_key_heads(heads: int, key_heads: int, size: int) -> tuple[list[range], list[range]]:
    """Each member's query heads, and its one key-value head."""
    members = even_sizes(size, key_heads)
    counts = [count for sharing in members for count in even_sizes(heads // key_heads, sharing)]
    return ranges_of(counts), [range(key, key + 1) for key, sharing in enumerate(members) for _ in range(sharing)]


def _scaled(shares: Sequence[range], count: int, sizes: Sequence[int]) -> Ranges:
    """The features of each share of `count` units, in a weight that joins parts of these sizes."""
    starts = itertools.accumulate(sizes, initial=0)
    parts = [(start, width // count) for start, width in zip(starts, sizes, strict=False)]
    return tuple(tuple(range(at + own.start * step, at + own.stop * step) for at, step in parts) for own in shares)


def _count(modules: Sequence[nn.Module], names: Sequence[str]) -> int:
    values = (vars(module).get(name) for module in modules for name in names)
    return next((value for value in values if isinstance(value, int)), 0)


def _part_sizes(rule: Rule) -> list[int]:
    module: Any = rule.module
    base: Any = base_of(module)
    if rule.unknown_style:
        raise _UnsplittableError(f"its plan has the unknown style {rule.unknown_style}")
    if rule.style is Style.VOCABULARY:
        only_looks_up = type(base).forward is nn.Embedding.forward
        only_looks_up |= isinstance(base, nn.Embedding) and set(type(base).forward.__code__.co_names) <= _ONLY_SCALES
        fits = only_looks_up and base is module and base.max_norm is None and not base.scale_grad_by_freq
    else:
        is_lora = (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")
        fits = is_linear(base) and (base is module or (is_lora and not module.lora_variant))
    if not fits or "weight" not in dict(base.named_parameters(recurse=False)):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        raise _UnsplittableError(f"it has a {kind} that is no plain linear layer, embedding or LoRA layer")
    width = base.weight.shape[int((rule.style is Style.ROWS) != is_transposed(base))]
    sizes = [width // rule.fused] * rule.fused if isinstance(rule.fused, int) else list(rule.fused)
    if sum(sizes) != width:
        raise _UnsplittableError(f"the {width} features of {rule.name} are not the parts of its rule's shape")
    return sizes
