"""Which layers get adapters."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwise.errors import ConfigError


def head_of(model: Any) -> list[nn.Module]:
    """The modules that turn the body's last states into logits."""
    body = {module for name, module in model.base_model.named_modules() if "pooler" not in name.split(".")}
    head = [module for module in model.modules() if module not in body and module is not model]
    return [*head, *filter(None, [model.get_output_embeddings()])]


def linear_layers(model: Any) -> dict[str, Any]:
    """Those of the body. A subclass, such as a router, may do more than an adapter or a 4-bit layer would copy."""
    head = set(head_of(model))
    return {name: module for name, module in model.named_modules() if _is_linear(module) and module not in head}


def choose_targets(model: Any, asked: Sequence[str]) -> list[str]:
    """Full names. PEFT alone would pass over a misspelt target, as long as another one matches."""
    names = list(linear_layers(model))
    chosen = {target: [name for name in names if f".{name}".endswith(f".{target}")] for target in asked}
    if unknown := [target for target, found in chosen.items() if not found]:
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
        raise ConfigError(f"--lora-targets: the model's body has no linear layer {unknown[0]!r}; it has {known}")
    if not names:
        raise ConfigError("--lora finds no linear layers in this model")
    return sorted({name for found in chosen.values() for name in found}) if asked else sorted(names)


def _is_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
