"""Layers that are built only on the ranks that run them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from shardwise.errors import ConfigError


class LayerSpec:
    """How to build one layer of a `PipelineModule`.

    Args:
        typename: The layer's class.
        *module_args: For its constructor.
        **module_kwargs: Likewise.
    """

    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        if not (isinstance(typename, type) and issubclass(typename, nn.Module)):
            raise ConfigError(f"LayerSpec needs a subclass of torch.nn.Module, not {typename!r}")
        self.typename = typename
        self.module_args = module_args
        self.module_kwargs = module_kwargs

    def __repr__(self) -> str:
        arguments = [*map(repr, self.module_args), *(f"{name}={value!r}" for name, value in self.module_kwargs.items())]
        return f"{self.typename.__name__}({', '.join(arguments)})"

    def build(self, log: bool = False) -> nn.Module:
        """Make the layer. `log` is accepted for DeepSpeed's sake."""
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """A layer that is one module wherever its `key` appears, on however many stages.

    Args:
        key: The module's name in `tied_modules`.
        typename: The layer's class.
        *module_args: For its constructor.
        forward_fn: Called as `forward_fn(module, inputs)` at this place, instead of the module.
        tied_weight_attr: Accepted for DeepSpeed's sake. All the module's parameters are tied, so that the model does
            not depend on where it is cut.
        **module_kwargs: For its constructor.
    """

    def __init__(
        self,
        key: str,
        typename: type[nn.Module],
        *module_args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = ("weight",),
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        self.key = key
        self.forward_fn = forward_fn
        self.tied_weight_attr = [tied_weight_attr] if isinstance(tied_weight_attr, str) else list(tied_weight_attr)


Layer = LayerSpec | Callable[[Any], Any]
