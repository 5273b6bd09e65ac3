"""Sequence parallelism for a transformers model.

The model embeds whole sequences, and makes its masks and positions for them, with its own code. Only its layers get
slices. So packing, padding, sliding windows and scaled positions are as in one process, whatever the architecture.
"""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from shardwise.errors import ConfigError, UsageError
from shardwise.parallel.attention import attend, refuse_token_mixing
from shardwise.parallel.group import SequenceGroup
from shardwise.parallel.peers import even_sizes, narrowed, ranges_of
from shardwise.sharding.platform import Platform
from shardwise.torch_internals import never_compiled

SPLIT = "shardwise_split"
"""A keyword that transformers hands down to the attention, in recomputation too."""

_CACHES = ("cache", "past_key_values")
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")


@dataclass(frozen=True)
class _Split:
    group: SequenceGroup
    lengths: Sequence[int]
    whole_after: Sequence[nn.Module]
    """The layers whose output is gathered."""
    attended: set[str] = field(default_factory=set)
    layer: str = ""
    position_ids: torch.Tensor | None = None

    @property
    def length(self) -> int:
        return sum(self.lengths)

    def cut(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        return narrowed(tensor, dim, ranges_of(self.lengths)[self.group.rank])

    def join(self, label: str, slices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self.group.join(label, slices, 1, self.lengths)


def pretrained_models(model: nn.Module) -> dict[str, Any]:
    """The transformers models in it, from the outermost. If the library has not been imported, there are none."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def by_name(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call of its forward."""
    return dict(zip(_parameter_names(type(module).forward), args, strict=False)) | dict(kwargs)


@never_compiled
@functools.cache
def _parameter_names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def around_attention(around: Callable[..., Any]) -> None:
    """From now on, transformers calls `around(attention, ...)` in place of any attention. It has no narrower hook."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    registry: Any = ALL_ATTENTION_FUNCTIONS
    installed, choose = vars(registry).setdefault("shardwise_wrappers", set()), registry.get_interface
    if around not in installed:
        installed.add(around)
        registry.get_interface = lambda *args, **kwargs: functools.partial(around, choose(*args, **kwargs))


class SplitLayers:
    """Building it changes nothing, and refuses a model that cannot be split.

    Args:
        model: A transformers model, or any that holds one.
        given_slices: The script cuts the batch, and gets slices back.
        whole_in_eval: Do nothing in evaluation mode.
    """

    def __init__(self, model: nn.Module, *, given_slices: bool, whole_in_eval: bool = False) -> None:
        found = pretrained_models(model)
        texts = {name: part for name, part in found.items() if "input_ids" in _parameter_names(type(part).forward)}
        inner = {name: part for name, part in texts.items() if sum(m in texts.values() for m in part.modules()) == 1}
        if len(inner) != 1 or any(getattr(part.config, "is_encoder_decoder", False) for part in found.values()):
            raise ConfigError(
                f"sequence parallelism needs a transformers model with one stack of layers for text, which "
                f"{type(model).__name__} is not; in a model of your own, wrap attention in shardwise.sequence_parallel"
            )
        [(prefix, self._stack)] = inner.items()
        from transformers.modeling_layers import GradientCheckpointingLayer

        self._layers: dict[str, nn.Module] = {}
        for name, module in self._stack.named_modules(prefix=prefix):
            if isinstance(module, GradientCheckpointingLayer) and not name.startswith(
                tuple(f"{outer}." for outer in self._layers)
            ):
                self._layers[name] = module
                refuse_token_mixing(module.named_modules(prefix=name))
                _refuse_own_positions(module.named_modules(prefix=name))
        if not self._layers:
            raise ConfigError(f"sequence parallelism finds no layers in {type(self._stack).__name__}")
        self._around_stack = [part for part in texts.values() if part is not self._stack]
        # GPT-2's forward ends by giving the hidden states the shape of its input.
        self._reshapes_its_output = "view" in inspect.unwrap(type(self._stack).forward).__code__.co_names
        self._given_slices = given_slices
        self._whole_in_eval = whole_in_eval
        self._keeps_slices = given_slices
        self.group: SequenceGroup

    def install(self, group: SequenceGroup, platform: Platform) -> None:
        self.group = group
        around_attention(_attention)
        for name, layer in self._layers.items():
            platform.wrap(layer, "forward", functools.partial(_layer_forward, name, layer))
        platform.wrap(self._stack, "forward", self._stack_forward)
        for part in self._around_stack[:1] if self._given_slices else ():
            platform.wrap(part, "forward", self._with_whole_mask)

    @contextlib.contextmanager
    def keeping_slices(self) -> Iterator[None]:
        """For a head that can work on the slices which the last layer leaves."""
        before, self._keeps_slices = self._keeps_slices, True
        try:
            yield
        finally:
            self._keeps_slices = before

    def _stays_whole(self, arguments: Mapping[str, Any]) -> bool:
        """Generation needs all keys and values on each rank."""
        if self._whole_in_eval and not self._stack.training:
            return True
        has_cache = any(arguments.get(name) is not None for name in _CACHES)
        if has_cache and self._given_slices and torch.is_grad_enabled():
            raise UsageError("a batch that the script has cut cannot be trained on with a cache, as in prefix tuning")
        return has_cache or bool(arguments.get("use_cache") and not self._given_slices and not torch.is_grad_enabled())

    def _with_whole_mask(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A mixture of experts weighs the router's choices by it, and those are of whole sequences."""
        mask = kwargs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.ndim == 2 and not self._stays_whole(kwargs):
            kwargs = {**kwargs, "attention_mask": self.group.gather(mask)}
        return forward(*args, **kwargs)

    def _stack_forward(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, group, config = by_name(self._stack, args, kwargs), self.group, self._stack.config
        tokens = next((arguments[name] for name in _PER_TOKEN[:2] if arguments.get(name) is not None), None)
        if tokens is None or self._stays_whole(arguments):
            return forward(*args, **kwargs)

        def wants(output: str) -> bool:
            return bool(getattr(config, output, False) if arguments.get(output) is None else arguments[output])

        if wants("output_attentions") or arguments.get("encoder_hidden_states") is not None:
            raise UsageError("sequence parallelism supports neither output_attentions nor cross-attention")
        if self._given_slices:
            lengths = group.lengths("forward", tokens, 1)
            arguments |= self._whole_inputs(arguments, lengths)
        else:
            lengths = even_sizes(tokens.shape[1], group.size)
            group.require_same("forward", [v for _, v in sorted(arguments.items()) if isinstance(v, torch.Tensor)])
        layers = list(self._layers.values())
        last = layers[-1:] if self._reshapes_its_output or not self._keeps_slices else []
        split = _Split(group, lengths, layers if wants("output_hidden_states") else last)
        as_tuple = arguments.get("return_dict") is False or not (arguments.get("return_dict") or config.return_dict)
        arguments |= {"use_cache": False, "return_dict": True}
        # Layers cannot take an empty slice. So few tokens are computed whole, by every member.
        output = forward(**arguments, **({SPLIT: split} if all(lengths) else {}))
        if all(lengths) and not split.attended:
            raise UsageError(f"sequence parallelism cannot split {type(self._stack).__name__}: it hands no keywords on")
        self._finish(output, split, len(tokens))
        return output.to_tuple() if as_tuple else output

    def _whole_inputs(self, arguments: Mapping[str, Any], lengths: Sequence[int]) -> dict[str, torch.Tensor]:
        slices = {name: arguments[name] for name in _PER_TOKEN if arguments.get(name) is not None}
        if "position_ids" not in slices:
            raise UsageError("a batch that the script has cut needs position_ids, as UlyssesSPDataLoaderAdapter gives")
        if (mask := arguments.get("attention_mask")) is not None:
            if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
                raise UsageError("a batch that the script has cut needs an attention_mask of [batch, tokens], or none")
            if any(row[0] != sum(lengths) for row in self.group.share("the mask", [mask.shape[1]])):
                slices["attention_mask"] = mask
        for name, tensor in slices.items():
            if self.group.lengths(name, tensor, 1) != lengths:
                raise UsageError(f"{name} of shape {list(tensor.shape)} is not cut like the tokens, into {lengths}")
        return {name: self.group.join(name, [tensor], 1, lengths)[0] for name, tensor in slices.items()}

    def _finish(self, output: Any, split: _Split, rows: int) -> None:
        is_whole = output.last_hidden_state.shape[1] == split.length
        if is_whole and (self._given_slices or (self._keeps_slices and split.attended)):
            output.last_hidden_state = split.cut(output.last_hidden_state)
            if self._given_slices and output.get("hidden_states"):
                output.hidden_states = tuple(map(split.cut, output.hidden_states))
        elif not is_whole and not self._keeps_slices:  # the last layer was dropped
            [output.last_hidden_state] = split.join("the last hidden state", [output.last_hidden_state])
        if split.attended and (choices := output.get("router_logits")):
            # The loss that balances the experts is not a sum over tokens.
            whole = split.join("router_logits", [layer.reshape(rows, -1, layer.shape[-1]) for layer in choices])
            output.router_logits = tuple(
                w.flatten(0, 1) if c.ndim == 2 else w for w, c in zip(whole, choices, strict=True)
            )


def _refuse_own_positions(modules: Iterator[tuple[str, nn.Module]]) -> None:
    for name, module in modules:
        if getattr(module, "attn_temperature_tuning", False) and not getattr(module, "use_rope", False):
            raise ConfigError(
                f"sequence parallelism cannot split {name} ({type(module).__name__}), which counts positions by itself"
            )


def _layer_forward(
    name: str, layer: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if (split := kwargs.get(SPLIT)) is None:
        return forward(*args, **kwargs)
    names = itertools.chain(_parameter_names(type(layer).forward), itertools.repeat(""))
    split = replace(split, layer=name, position_ids=by_name(layer, args, kwargs).get("position_ids"))
    args = tuple(_slice_of(split, key, value) for key, value in zip(names, args, strict=False))
    refusal = UsageError(
        f"sequence parallelism cannot split {name} ({type(layer).__name__}), which does not hand its slice to "
        "transformers' attention interface"
    )
    try:
        output = forward(*args, **{key: _slice_of(split, key, value) for key, value in kwargs.items()} | {SPLIT: split})
    except (RuntimeError, ValueError) as error:  # as when an attention of its own meets the mask of whole sequences
        if name in split.attended or type(error) not in (RuntimeError, ValueError) or "size" not in str(error):
            raise
        raise refusal from error
    if name not in split.attended:
        raise refusal
    if layer not in split.whole_after:
        return output
    [whole] = split.join(name, [output[0] if isinstance(output, tuple) else output])
    return (whole, *output[1:]) if isinstance(output, tuple) else whole


def _slice_of(split: _Split, name: str, value: Any) -> Any:
    """Of a layer's argument, if that has something for every token. Masks are for the attention, and stay whole."""
    if isinstance(value, tuple):
        return tuple(_slice_of(split, name, item) for item in value)
    if not isinstance(value, torch.Tensor) or "mask" in name or name.startswith("cu_seq"):
        return value
    dim = -2 if value.is_floating_point() or value.is_complex() else -1
    if value.ndim < -dim or value.shape[dim] != split.length:
        return value
    return split.cut(value, dim).clone() if value.requires_grad else split.cut(value, dim)  # a view keeps the whole


class _WithFewerHeads:
    """An attention module, as the attention function is to see it."""

    def __init__(self, module: nn.Module, heads: range, key_heads: int) -> None:
        self._module, self._heads = module, heads
        self.num_key_value_groups = len(heads) // key_heads

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return narrowed(value, 0, self._heads) if name == "sinks" and value is not None else value


def _attention(attention: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if (split := kwargs.pop(SPLIT, None)) is None:
        return attention(module, *args, **kwargs)
    operands = [*args[:3], *(kwargs.pop(name) for name in ("query", "key", "value")[len(args) - 3 :] if name in kwargs)]
    mask = args[3] if len(args) > 3 else kwargs.get("attention_mask")
    own = split.lengths[split.group.rank]
    biases = [name for name, v in kwargs.items() if torch.is_tensor(v) and v.is_floating_point() and v.ndim > 1]
    mask_fits = not torch.is_tensor(mask) or (mask.shape[-1] == split.length and (mask.ndim < 4 or mask.shape[1] == 1))
    if set(biases) - {"attention_mask"} or not mask_fits or any(operand.shape[2] != own for operand in operands):
        raise UsageError(
            f"sequence parallelism cannot split {split.layer} ({type(module).__name__}), whose attention has a bias, "
            "a mask or keys of its own"
        )
    if kwargs.get("position_ids") is not None:  # flash attention finds packed documents by them
        kwargs["position_ids"] = split.position_ids

    def on_whole(heads: range, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        sinks = {} if kwargs.get("s_aux") is None else {"s_aux": narrowed(kwargs["s_aux"], 0, heads)}
        seen = _WithFewerHeads(module, heads, key.shape[1])
        output: torch.Tensor = attention(seen, query, key, value, *args[3:], **kwargs | sinks)[0]
        return output.transpose(1, 2)

    split.attended.add(split.layer)
    output = attend(split.group, split.layer, on_whole, operands, split.lengths, split.lengths)
    return output.transpose(1, 2).contiguous(), None
