"""Ulysses attention: trade slices of the sequence for slices of the heads, attend, and trade back."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.errors import ConfigError, UsageError
from shardwise.parallel.group import SequenceGroup
from shardwise.parallel.peers import Trade, even_sizes, ranges_of
from shardwise.sharding.platform import Platform

_MIXES_TOKENS = re.compile("Mamba|DeltaNet|DeltaAttention|Recurrent|Rwkv|LSTM|LinearAttention|LightningAtt|ShortConv")


def attend(
    group: SequenceGroup,
    label: str,
    attention: Callable[[range, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor],
    operands: Sequence[torch.Tensor],
    query_lengths: Sequence[int],
    key_lengths: Sequence[int],
) -> torch.Tensor:
    """Tensors are [batch, heads, sequence, features]. `attention` is also told which query heads it is given."""
    query, key, value = operands
    sharing, rest = divmod(query.shape[1], key.shape[1])
    if rest or key.shape[1] != value.shape[1]:
        counts = [operand.shape[1] for operand in operands]
        raise UsageError(f"{label} has {counts} query, key and value heads, which do not form equal groups")
    counts = even_sizes(query.shape[1], group.size)
    heads = ranges_of(counts)
    key_heads = [range(own[0] // sharing, own[-1] // sharing + 1) if own else range(0) for own in heads]
    trades = [Trade(1, heads, 2, query_lengths), *[Trade(1, key_heads, 2, key_lengths)] * 2]
    query, key, value = group.exchange(label, operands, trades)
    own = heads[group.rank]
    if key.shape[1] > 1 and (own.start % sharing or own.stop % sharing):  # its groups of heads are not of one size
        places = [head // sharing - key_heads[group.rank].start for head in own]
        key, value = (torch.stack([tensor[:, place] for place in places], 1) for tensor in (key, value))
    # A rank without a head stays in the graph, since its slices get gradients from the others.
    output = attention(own, query, key, value) if own else query.sum().expand(*query.shape[:-1], value.shape[-1])
    back = Trade(2, ranges_of(query_lengths), 1, counts)
    return group.exchange(f"the output of {label}", [output.to(value.dtype)], [back])[0]


class SequenceParallelAttention(nn.Module):
    """What `sequence_parallel` returns. Until an engine splits its model's sequences, it only calls the attention."""

    def __init__(self, attention: Callable[..., torch.Tensor], sequence_dim: int, head_dim: int) -> None:
        super().__init__()
        self.attention = attention
        self.dims = head_dim, sequence_dim
        self.split_among = 1

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.attention(query, key, value, *args, **kwargs)

    def split_over(self, group: SequenceGroup, label: str, platform: Platform, *, needs_cut: bool) -> None:
        self.split_among = group.size
        platform.wrap(self, "forward", functools.partial(self._split, group, label, needs_cut))

    def _split(
        self,
        group: SequenceGroup,
        label: str,
        needs_cut: bool,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> torch.Tensor:
        if needs_cut and not group.has_cut:
            raise UsageError(f"{label} takes slices of the sequences; cut the batch with engine.sequence_group.cut")
        kwargs = dict(kwargs)
        given = [*args[:3], *(kwargs.pop(name) for name in ("query", "key", "value")[len(args) :])]
        if any(operand.ndim != 4 for operand in given):
            raise UsageError(f"{label} needs tensors with dimensions for the batch, heads, sequence and features")
        operands = [operand.movedim(self.dims, (1, 2)) for operand in given]

        def attention(_: range, *whole: torch.Tensor) -> torch.Tensor:
            output: torch.Tensor = forward(*(t.movedim((1, 2), self.dims) for t in whole), *args[3:], **kwargs)
            return output.movedim(self.dims, (1, 2))

        lengths = [group.lengths(label, operand, 2) for operand in operands[:2]]
        return attend(group, label, attention, operands, *lengths).movedim((1, 2), self.dims).contiguous()


def sequence_parallel(attention: Callable[..., torch.Tensor], *, sequence_dim: int = 2, head_dim: int = 1) -> nn.Module:
    """Wrap a model's attention, so that under `sequence_parallel_size` it sees whole sequences and some of the heads.

    Assign the result to an attribute of the model, where `initialize` finds it. It adds nothing to the state dict.

    Args:
        attention: Takes query, key and value, and returns a tensor laid out like the query. Further arguments reach
            it unchanged, so a mask must be that of whole sequences.
        sequence_dim: The dimension of the tokens. The defaults fit `scaled_dot_product_attention`.
        head_dim: The dimension of the heads.
    """
    return SequenceParallelAttention(attention, sequence_dim, head_dim)


def refuse_token_mixing(modules: Iterable[tuple[str, nn.Module]]) -> None:
    """Such a layer would start afresh at each cut."""
    for name, module in modules:
        convolves = isinstance(module, nn.Conv1d | nn.ConvTranspose1d) and module.kernel_size != (1,)
        kind = type(module).__name__
        if convolves or isinstance(module, nn.RNNBase | nn.MultiheadAttention) or _MIXES_TOKENS.search(kind):
            raise ConfigError(
                f"sequence parallelism cannot split {name or 'the model'} ({kind}), which passes information between "
                "tokens other than by an attention that can be wrapped; use tiling and recomputation instead"
            )
