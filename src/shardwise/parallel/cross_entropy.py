"""A language model's head and loss, with the logits of only one tile of tokens at a time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from shardwise.errors import UsageError
from shardwise.parallel.tiles import as_one_pass, map_tiles, saving_plainly, weights_of
from shardwise.torch_internals import never_compiled

Transform = Callable[[torch.Tensor], torch.Tensor]

# Each tile reads the whole head and writes its gradient, which a GPU hides only behind a larger product.
_LOGITS_IN_A_TILE = {"cpu": 1 << 25, "other": 1 << 27}
_USUAL_VOCABULARY = 1 << 17


def loss_tile_size(vocabulary: int, device_type: str) -> int:
    return max(1, _LOGITS_IN_A_TILE.get(device_type, _LOGITS_IN_A_TILE["other"]) // vocabulary)


def tiled_cross_entropy(
    hidden: torch.Tensor,
    head: torch.Tensor | Transform,
    labels: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    transform: Transform | None = None,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum"] = "mean",
    tile_size: int | None = None,
) -> torch.Tensor:
    """The cross entropy of a head's logits, in float32. It never holds them all, and makes none for ignored labels.

    Args:
        hidden: What the head is applied to, with the features last.
        head: The weight of a linear head, or any module or function. The latter runs again in backward.
        labels: A class for each token of `hidden`. They are not shifted here.
        bias: That of a linear head.
        transform: Applied to the logits of a tile, as to scale or cap them. It must have no weights to train.
        ignore_index: The label of tokens that do not count.
        reduction: "mean" over the tokens that count, which is 0 if there are none, or "sum".
        tile_size: Tokens in a tile. By default it has 2**25 logits on a CPU, and 2**27 on a GPU.
    """
    if reduction not in ("mean", "sum"):
        raise UsageError(f'reduction must be "mean" or "sum", not {reduction!r}')
    if hidden.shape[:-1] != labels.shape:
        raise UsageError(f"labels of shape {list(labels.shape)} do not fit hidden states of {list(hidden.shape)}")
    if tile_size is not None and tile_size < 1:
        raise UsageError(f"a tile needs at least one token, not {tile_size}")
    if bias is not None and not isinstance(head, torch.Tensor):
        raise UsageError("bias is for a head that is given as a weight")
    hidden, labels = hidden.reshape(-1, hidden.shape[-1]), labels.to(hidden.device).flatten()
    if len(counted := (labels != ignore_index).nonzero().flatten()) < len(labels):
        hidden, labels = hidden.index_select(0, counted), labels[counted]
    if isinstance(head, torch.Tensor):
        tiles = _Tiles(labels, transform, tile_size or loss_tile_size(len(head), hidden.device.type))
        total = as_one_pass(functools.partial(_through_weight, tiles, hidden, head, bias), [head, bias])
    else:
        size = tile_size or loss_tile_size(_USUAL_VOCABULARY, hidden.device.type)
        loss_of = functools.partial(_through_function, head, transform)
        total = torch.stack(map_tiles(loss_of, [hidden, labels], size, 0, weights_of(head))).sum()
    return total / max(1, len(labels)) if reduction == "mean" else total


def _through_function(
    head: Transform, transform: Transform | None, hidden: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    logits = transform(head(hidden)) if transform else head(hidden)
    return functional.cross_entropy(logits.to(_wide(logits.dtype)), labels, reduction="sum")


@never_compiled
def _through_weight(
    tiles: "_Tiles", hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    # Taking a view fetches a weight that is sharded, once for all tiles.
    operands = [None if tensor is None else tensor.view_as(tensor).to(dtype) for tensor in (hidden, weight, bias)]
    # Without the loss scale, which only backward brings, float16 gradients would underflow.
    early = torch.is_grad_enabled() and dtype != torch.float16
    total: torch.Tensor = _LinearCrossEntropy.apply(tiles, early, *operands)  # type: ignore[no-untyped-call]
    return total


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _LinearCrossEntropy(torch.autograd.Function):
    """The gradients are made while the logits are at hand, and only multiplied in backward."""

    @staticmethod
    def forward(ctx: Any, tiles: "_Tiles", early: bool, *operands: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*operands)
        total, gradients = tiles.run(operands, ctx.needs_input_grad[2:] if early else [False] * 3, 1.0)
        ctx.tiles, ctx.gradients = tiles, gradients if early else None
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # a second backward makes them anew
        if gradients is None:
            return None, None, *ctx.tiles.run(ctx.saved_tensors, ctx.needs_input_grad[2:], scale)[1]
        return None, None, *(None if gradient is None else gradient.mul_(scale) for gradient in gradients)


@dataclass(frozen=True)
class _Tiles:
    labels: torch.Tensor
    transform: Transform | None
    size: int

    def run(
        self, operands: Sequence[Any], wanted: Sequence[bool], scale: torch.Tensor | float
    ) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
        """The sum of the losses, and `scale` times its wanted gradients for the hidden states, weight and bias."""
        hidden, weight, bias = operands
        wide = _wide(weight.dtype)
        of_hidden, of_weight, of_bias = gradients = [
            torch.zeros(operand.shape, dtype=wide, device=hidden.device) if is_wanted else None
            for operand, is_wanted in zip(operands, wanted, strict=True)
        ]
        total = hidden.new_zeros((), dtype=wide)
        # On a CPU, fresh memory for each tile would cost a page fault for every 4 KB.
        reused = hidden.new_empty(min(self.size, len(hidden)), len(weight)) if weight.dtype == wide else None
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), self.size):
                rows = slice(start, start + self.size)
                tile = hidden[rows]
                if reused is None:
                    logits = functional.linear(tile, weight, bias)
                else:
                    logits = torch.mm(tile, weight.T, out=reused[: len(tile)])
                    logits = logits if bias is None else logits.add_(bias)
                loss, of_logits = self._loss(logits, self.labels[rows, None], scale if any(wanted) else None)
                total += loss
                if of_hidden is not None:
                    of_hidden[rows] = of_logits @ weight
                if of_weight is not None:
                    of_weight.add_(of_logits.T @ tile) if reused is None else of_weight.addmm_(of_logits.T, tile)
                if of_bias is not None:
                    of_bias += of_logits.sum(0, dtype=wide)
                del logits, of_logits
        return total, gradients

    def _loss(
        self, logits: torch.Tensor, labels: torch.Tensor, scale: torch.Tensor | float | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Of one tile, and with a `scale` the gradient of its logits, which may be written over them."""
        if self.transform is None:
            values = logits.to(_wide(logits.dtype))
        else:
            with torch.set_grad_enabled(scale is not None), saving_plainly():
                logits = logits.detach().requires_grad_(scale is not None)
                final = self.transform(logits)
            values = final.detach().to(_wide(final.dtype), copy=True)
        chosen = values.sub_(values.amax(1, keepdim=True)).gather(1, labels)
        sums = values.exp_().sum(1, keepdim=True)
        loss = (sums.log() - chosen).sum()
        if scale is None:
            return loss, values
        values.mul_(scale / sums).scatter_add_(1, labels, -scale * torch.ones_like(sums))
        if self.transform is None:
            return loss, values.to(logits.dtype)
        return loss, torch.autograd.grad(final, logits, values.to(final.dtype))[0]
