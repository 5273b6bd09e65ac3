"""Find a model's tensors in safetensors files, without reading them until they are needed."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from shardwise.errors import ConfigError

_OLD_SPELLINGS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


class WeightFiles:
    """A tensor that is missing from them is an error, unless it is new for each task."""

    def __init__(self, path: str | os.PathLike[str], model: nn.Module) -> None:
        stored = {key: (file, shape) for file in _files(Path(path)) for key, shape in _shapes(file)}
        prefix = getattr(model, "base_model_prefix", "")
        self._sources: dict[int, tuple[Path, str]] = {}
        state = {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
        for name, tensor in state.items():
            key = next((key for key in _spellings(name, prefix) if key in stored), None)
            if key is None:
                continue
            file, shape = stored[key]
            if shape != list(tensor.shape):
                raise ConfigError(f"{name} has shape {list(tensor.shape)} in the model, but {shape} in {file}")
            self._sources.setdefault(id(tensor), (file, key))
        self.missing = [name for name, tensor in state.items() if tensor not in self]
        needed = [name for name in self.missing if not _may_be_new(name, model, prefix)]
        if needed:
            raise ConfigError(f"{path} lacks {len(needed)} of the model's tensors, such as {', '.join(needed[:3])}")

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._sources

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Mapped, not copied: only the pages that are touched are read, and they go when the result does."""
        file, key = self._sources[id(tensor)]
        with safe_open(file, "pt") as content:
            value: torch.Tensor = content.get_tensor(key)
        return value


def _may_be_new(name: str, model: Any, prefix: str) -> bool:
    """A transformers model's pooler, or its head, unless that predicts tokens or the files were saved with it."""
    if not prefix or "pooler" in name.split("."):
        return bool(prefix)
    in_head = isinstance(getattr(model, prefix, None), nn.Module) and not name.startswith(f"{prefix}.")
    saved_as = getattr(model.config, "architectures", None) or ()
    return in_head and model.get_output_embeddings() is None and type(model).__name__ not in saved_as


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    index, single = path / "model.safetensors.index.json", path / "model.safetensors"
    if single.exists():
        return [single]
    if index.exists():
        try:
            return [
                path / Path(name).name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            ]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ConfigError(f"{index} is not a safetensors index") from None
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise ConfigError(f"{path} holds no safetensors files")


def _shapes(file: Path) -> list[tuple[str, list[int]]]:
    try:
        with safe_open(file, "pt") as content:
            return [(key, content.get_slice(key).get_shape()) for key in content.keys()]  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read weights from {file}: {error}") from None


def _spellings(name: str, prefix: str) -> Iterator[str]:
    """A transformers file may have been saved with or without a head, and so with or without the base's prefix."""
    for key in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}") if prefix else (name,):
        yield key
        yield from (key.removesuffix(new) + old for new, old in _OLD_SPELLINGS.items() if key.endswith(new))
