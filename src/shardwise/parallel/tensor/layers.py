"""Run a block's own code on this member's part of its layers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise import torch_internals as internals
from shardwise.errors import UsageError
from shardwise.parallel.tensor.blocks import Block, Layer
from shardwise.parallel.tensor.exchanges import Exchanges, features_of
from shardwise.parallel.tensor.generators import OwnNumbers
from shardwise.parallel.tensor.rules import Style
from shardwise.platforms.pytorch.graph import tensors_in
from shardwise.sharding.platform import Platform
from shardwise.sharding.tensors.box import showing_boxes

Forward = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Far above the rounding of half precision, and far below the effect of mixing up heads.
_LARGEST_ERROR = 0.05


class SplitBlock:
    """With `on_trial`, its first forward is compared with that of the whole block."""

    def __init__(self, block: Block, exchanges: Exchanges, *, on_trial: bool) -> None:
        self._block, self._exchanges, self._on_trial = block, exchanges, on_trial
        self._member = exchanges.group.rank
        self._numbers = OwnNumbers(self._member)
        self._is_open = self._runs_whole = False
        self._row_inputs: list[torch.Tensor] | None = None
        """During a trial, this member's part of what each row layer is given."""

    def install(self, platform: Platform) -> None:
        block = self._block
        for layer in block.layers:
            if layer.rule.style is Style.VOCABULARY:
                platform.wrap(layer.rule.module, "forward", functools.partial(self._embedding, layer))
                continue
            is_rows = layer.rule.style is Style.ROWS
            for module, _ in layer.linears():
                platform.wrap(module, "forward", functools.partial(self._linear, module, is_rows))
            platform.wrap(
                layer.rule.module, "forward", functools.partial(self._rows if is_rows else self._columns, layer)
            )
        if block.module:
            platform.wrap(block.module, "forward", self._forward)

    @internals.never_compiled
    def _forward(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if self._on_trial:
            self._compare_with_whole(forward, args, kwargs)
        with self._as_part():
            return forward(*args, **kwargs)

    @contextlib.contextmanager
    def _as_part(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, name, value in self._block.attributes:
                stack.enter_context(_showing(module, name, value))
            stack.enter_context(_showing(self, "_is_open", True))
            stack.callback(self._numbers.end)
            yield

    @internals.never_compiled
    def _linear(self, module: Any, is_rows: bool, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if self._runs_whole:
            return forward(*args, **kwargs)
        with showing_boxes(module), contextlib.ExitStack() as stack:
            if is_rows and module.bias is not None:  # the sum must have it once, and all members a gradient for it
                stack.enter_context(_showing(module, "bias", module.bias * (self._member == 0)))
            if "nf" in vars(module):  # transformers' Conv1D
                stack.enter_context(_showing(module, "nf", module.weight.shape[1]))
            return forward(*args, **kwargs)

    @internals.never_compiled
    def _columns(self, layer: Layer, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        self._numbers.end()  # an adapter's dropout is of the whole input
        output, rule = forward(*args, **kwargs), layer.rule
        if self._runs_whole:
            return output
        if rule.style is Style.GATHERED_COLUMNS:
            return self._exchanges.joined(rule.name, output, layer.ranges)
        if self._is_open and rule.module.training:
            self._numbers.begin(output.device)
        return features_of(output, layer.ranges[self._member]) if layer.keeps_weights else output

    @internals.never_compiled
    def _rows(self, layer: Layer, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        features, others, keywords = _first_argument(args, kwargs)
        if features.shape[-1] == layer.width:
            features = features_of(features, layer.ranges[self._member])
        if self._row_inputs is not None:
            self._row_inputs.append(features.clone())
        if self._runs_whole:
            return forward(*args, **kwargs)
        if layer.rule.module.training:
            self._numbers.begin(features.device)
        try:
            output = forward(features, *others, **keywords)
        finally:
            self._numbers.end()
        return self._exchanges.summed(layer.rule.name, output)

    @internals.never_compiled
    def _embedding(self, layer: Layer, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        module: Any = layer.rule.module
        (tokens, args, kwargs), [own] = _first_argument(args, kwargs), layer.ranges[self._member]
        elsewhere = (tokens < own.start) | (tokens >= own.stop)
        nowhere = (tokens < 0) | (tokens >= layer.width)  # these fail on all members, as in one process
        places = (tokens - own.start).masked_fill(elsewhere, 0).masked_fill(nowhere, len(own))
        padding = (
            module.padding_idx - own.start if module.padding_idx is not None and module.padding_idx in own else None
        )
        with showing_boxes(module), _showing(module, "padding_idx", padding):
            output = forward(places, *args, **kwargs)
        return self._exchanges.summed(layer.rule.name, output.masked_fill(elsewhere.unsqueeze(-1), 0))

    def _compare_with_whole(self, forward: Forward, args: Args, kwargs: Kwargs) -> None:
        """Rules cannot know how the block's code arranges its heads."""
        assert self._block.module
        args, kwargs = tuple(map(_unless_cache, args)), {name: _unless_cache(value) for name, value in kwargs.items()}
        refusal = UsageError(
            f"{self._block.name or 'the model'} does not compute the same when tensor_parallel splits "
            "it. In partition_config, skip its layers, or give a fused weight its shape. The module must take its "
            "number of heads from an attribute num_heads, or from its layers' outputs and an attribute head_dim"
        )
        of_whole, of_split = list[torch.Tensor](), list[torch.Tensor]()
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for module in self._block.module.modules():
                stack.enter_context(_showing(module, "training", False))
            with _showing(self, "_runs_whole", True), _showing(self, "_row_inputs", of_whole):
                whole = next(tensors_in(forward(*_copied(args), **kwargs))).float()
            try:
                with self._as_part(), _showing(self, "_row_inputs", of_split):
                    split = next(tensors_in(forward(*_copied(args), **kwargs))).float()
            except (RuntimeError, ValueError) as error:
                if type(error) not in (RuntimeError, ValueError):
                    raise
                raise refusal from error
        if split.shape != whole.shape or _differ(whole, split):
            raise refusal
        # A residual connection, small weights or a loss can hide the error in the block's output.
        pairs = [pair for pair in zip(of_whole, of_split, strict=False) if pair[0].shape == pair[1].shape]
        differs = any(_differ(expected.float(), found.float()) for expected, found in pairs)
        verdicts = self._exchanges.group.share(f"the trial of {self._block.name}", [differs])
        if any(verdict for (verdict,) in verdicts):
            raise refusal
        self._on_trial = not whole.any()  # zeros show nothing


def _differ(whole: torch.Tensor, split: torch.Tensor) -> bool:
    return bool((split - whole).norm() > _LARGEST_ERROR * whole.norm())


def _unless_cache(value: Any) -> Any:
    return None if hasattr(value, "get_seq_length") else value


def _copied(args: Args) -> list[Any]:
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in args]


def _first_argument(args: Args, kwargs: Kwargs) -> tuple[torch.Tensor, Args, Kwargs]:
    if args:
        return args[0], args[1:], kwargs
    (_, first), *others = kwargs.items()
    return first, (), dict(others)


@contextlib.contextmanager
def _showing(holder: nn.Module | SplitBlock, name: str, value: object) -> Iterator[None]:
    attributes = vars(holder)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
