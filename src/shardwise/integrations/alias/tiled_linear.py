"""`zero.TiledLinear`. Its tiles are separate modules, so stage 3 never gathers the whole matrix."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.errors import UsageError
from shardwise.state.gathered import GatheredParameters


class TiledLinear(nn.Module):
    """A linear layer in `out_splits` x `in_splits` tiles, named as in DeepSpeed's state dicts."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        in_splits: int = 1,
        out_splits: int = 1,
        input_is_already_split: bool = False,
        combine_out_splits: bool = True,
        linear_cls: Callable[..., nn.Module] = nn.Linear,
        init_linear: nn.Linear | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.in_splits, self.out_splits = in_splits, out_splits
        self.input_is_already_split, self.combine_out_splits = input_is_already_split, combine_out_splits
        self._widths, self._heights = _sizes(in_features, in_splits), _sizes(out_features, out_splits)
        self.linears: Any = nn.ModuleList(
            nn.ModuleList(
                linear_cls(width, height, bias=bias and place == in_splits - 1, **kwargs)
                for place, width in enumerate(self._widths)
            )
            for height in self._heights
        )
        if init_linear is not None:
            self.copy_params_from(init_linear)

    def forward(self, input_: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor | list[torch.Tensor]:
        parts = input_.split(self._widths, dim=-1) if isinstance(input_, torch.Tensor) else input_
        rows: list[Any] = [sum(tile(part) for tile, part in zip(row, parts, strict=True)) for row in self.linears]
        return torch.cat(rows, dim=-1) if self.combine_out_splits else rows

    @torch.no_grad()
    def copy_params_from(self, other: nn.Linear) -> None:
        """Take the values of a plain layer, as rank 0 has them if this one is sharded."""
        has_bias = self.linears[0][-1].bias is not None
        if other.weight.shape != (self.out_features, self.in_features) or has_bias != (other.bias is not None):
            raise UsageError(f"{other} is not of this layer's shape")
        biases = other.bias.split(self._heights) if has_bias else [None] * self.out_splits
        for row, band, bias in zip(self.linears, other.weight.split(self._heights), biases, strict=True):
            for tile, weight in zip(row, band.split(self._widths, dim=1), strict=True):
                with GatheredParameters(tile.parameters(), modifier_rank=0):
                    tile.weight.copy_(weight)
                    if tile.bias is not None:
                        tile.bias.copy_(bias)


def _sizes(count: int, parts: int) -> list[int]:
    if not 1 <= parts <= count:
        raise UsageError(f"{count} features cannot be cut into {parts} tiles")
    return [count // parts + (part < count % parts) for part in range(parts)]
