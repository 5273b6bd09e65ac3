"""The tiled head and loss in a transformers causal language model.

The model's own forward still runs. Its head returns a stand-in, which notes how the logits are scaled or capped.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from shardwise.errors import UsageError
from shardwise.parallel.cross_entropy import Transform, tiled_cross_entropy
from shardwise.parallel.group import SequenceGroup
from shardwise.parallel.pretrained_layers import SplitLayers, by_name
from shardwise.platforms.pytorch.methods import WrappedMethod
from shardwise.torch_internals import never_compiled

_OWN_LOSS = "_loss_function"


class UntileableHeadError(UsageError, AttributeError):
    """The model does something to its logits that needs them all."""


def has_tileable_head(model: Any) -> bool:
    """Whether this transformers model passes its head's output to the library's loss for causal language models."""
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    loss = vars(model).get(_OWN_LOSS) or LOSS_MAPPING.get(getattr(model, "loss_type", ""), ForCausalLMLoss)
    calls_it = "loss_function" in inspect.unwrap(type(model).forward).__code__.co_names
    return calls_it and loss is ForCausalLMLoss and isinstance(model.get_output_embeddings(), nn.Module)


def runs_as_its_class_does(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    while isinstance(forward, WrappedMethod):
        forward = forward.replaced
    return forward is None or getattr(forward, "__func__", None) is type(module).forward


def tiled_forward(
    model: Any,
    tile_size: int | None,
    layers: SplitLayers | None,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """In place of the model's forward. Given labels, it returns no logits. With `layers`, each rank scores a slice."""
    arguments = by_name(model, args, kwargs)
    if arguments.get("labels") is None:
        return forward(*args, **kwargs)
    keeps_all = isinstance(kept := arguments.get("logits_to_keep", 0), int) and not kept
    layers = layers if keeps_all else None
    with (
        layers.keeping_slices() if layers else contextlib.nullcontext(),
        tiling_head(model, tile_size, layers.group if layers else None),
    ):
        output = forward(*args, **kwargs)
    if isinstance(output, Mapping) and any(isinstance(value, _Logits) for value in output.values()):
        return type(output)(**{name: value for name, value in output.items() if not isinstance(value, _Logits)})
    return tuple(None if isinstance(v, _Logits) else v for v in output) if isinstance(output, tuple) else output


@contextlib.contextmanager
def tiling_head(
    model: Any, tile_size: int | None = None, group: SequenceGroup | None = None
) -> Iterator[list[torch.Tensor]]:
    """Tile the loss of forwards with labels. Yields a list that collects it, without what the model adds to it."""
    head, before = model.get_output_embeddings(), vars(model).get(_OWN_LOSS)
    is_linear = type(head) is nn.Linear and runs_as_its_class_does(head)
    loss = _TiledLoss(head if is_linear else head.forward, tile_size, group)
    if isinstance(before, _TiledLoss):
        loss.head, loss.results = before.head, before.results
    width = getattr(head, "out_features", None) or model.config.get_text_config().vocab_size
    deferred = WrappedMethod(head, "forward", lambda _, args, __: _Logits(args[0], width))
    vars(model)[_OWN_LOSS] = loss
    try:
        yield loss.results
    finally:
        deferred.remove()
        del vars(model)[_OWN_LOSS]
        vars(model).update({_OWN_LOSS: before} if before else {})


class _TiledLoss:
    """Takes what `ForCausalLMLoss` does."""

    def __init__(self, head: nn.Linear | Transform, tile_size: int | None, group: SequenceGroup | None) -> None:
        self.head = head
        self.results: list[torch.Tensor] = []
        self._tile_size = tile_size
        self._group = group

    @never_compiled
    def __call__(
        self,
        logits: "_Logits",
        labels: torch.Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: torch.Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor:
        if not isinstance(logits, _Logits):
            raise UntileableHeadError("the loss cannot be tiled: this model's logits are not its output embeddings'")
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels[..., 1:], (0, min(1, labels.shape[-1])), value=ignore_index)
        hidden, head, group = logits.hidden, self.head, self._group
        count = (shift_labels != ignore_index).sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        is_slice = group is not None and hidden.shape[1] < shift_labels.shape[1]
        total = tiled_cross_entropy(
            hidden,
            head.weight if isinstance(head, nn.Linear) else head,
            group.cut(shift_labels) if group and is_slice else shift_labels,
            bias=head.bias if isinstance(head, nn.Linear) else None,
            transform=functools.partial(_applied, logits.steps) if logits.steps else None,
            ignore_index=ignore_index,
            reduction="sum",
            tile_size=self._tile_size,
        )
        if group and is_slice:
            total = group.join("the loss", [total[None]], 0, [1] * group.size)[0].sum()
        self.results.append(total / (count.to(total.device) if isinstance(count, torch.Tensor) else count))
        return self.results[-1].clone()  # the model may add to it in place


def _applied(steps: tuple[Transform, ...], logits: torch.Tensor) -> torch.Tensor:
    return functools.reduce(lambda value, step: step(value), steps, logits)


class _Logits:
    """What a head would make of `hidden`, after `steps`, each of which treats every token alike and apart."""

    def __init__(self, hidden: torch.Tensor, width: int, steps: tuple[Transform, ...] = ()) -> None:
        self.hidden, self.steps = hidden, steps
        self.shape, self.device = torch.Size([*hidden.shape[:-1], width]), hidden.device

    def __mul__(self, factor: object) -> "_Logits":
        return self._then(lambda logits: logits * factor) if isinstance(factor, int | float) else _refuse("*")

    __rmul__ = __mul__

    def __truediv__(self, divisor: object) -> "_Logits":
        return self._then(lambda logits: logits / divisor) if isinstance(divisor, int | float) else _refuse("/")

    def __add__(self, _: object) -> NoReturn:
        _refuse("+")

    def __getitem__(self, index: Any) -> "_Logits":
        if not (isinstance(index, tuple) and len(index) == 2 and index[0] is ... and isinstance(index[1], slice)):
            _refuse("indexing")
        return _Logits(self.hidden, len(range(self.shape[-1])[index[1]]), (*self.steps, lambda logits: logits[index]))

    def tanh(self) -> "_Logits":
        return self._then(torch.tanh)

    def float(self) -> "_Logits":
        return self._then(torch.Tensor.float)

    def contiguous(self) -> "_Logits":
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return args[0].tanh() if func is torch.tanh else _refuse(func.__name__)

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(name)

    def _then(self, step: Transform) -> "_Logits":
        return _Logits(self.hidden, self.shape[-1], (*self.steps, step))


def _refuse(operation: str) -> NoReturn:
    raise UntileableHeadError(
        f"the loss cannot be tiled, because this model applies {operation} to its logits; "
        "call it without labels, and compute the loss yourself"
    )
