"""Find a model's tensors in safetensors files or transformers' pickles, without reading them until they are needed."""

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from shardwise.construction.conversions import Source, converted
from shardwise.errors import ConfigError

_OLD_SPELLINGS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


class WeightFiles:
    """A tensor that is missing from them is an error, unless it is new for each task."""

    def __init__(self, path: str | os.PathLike[str], model: nn.Module) -> None:
        stored = {key: source for file in _files(Path(path)) for key, source in _sources_in(file).items()}
        by_name, prefix = converted(model, stored), getattr(model, "base_model_prefix", "")
        self._sources: dict[int, Source] = {}
        self.resized: list[str] = []
        """Those of a new head that the files have in another shape. They are among `missing`."""
        state = {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
        for name, tensor in state.items():
            source = by_name.get(name) or next((stored[key] for key in _spellings(name, prefix) if key in stored), None)
            if source is None:
                continue
            if source.shape == tuple(tensor.shape):
                self._sources.setdefault(id(tensor), source)
            elif _may_be_new(name, model, prefix) and "pooler" not in name.split("."):
                self.resized.append(name)
            else:
                raise ConfigError(
                    f"{name} has shape {list(tensor.shape)} in the model, but {list(source.shape)} in {source.place}"
                )
        self.missing = [name for name, tensor in state.items() if tensor not in self]
        needed = [name for name in self.missing if not _may_be_new(name, model, prefix)]
        if needed:
            raise ConfigError(f"{path} lacks {len(needed)} of the model's tensors, such as {', '.join(needed[:3])}")

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._sources

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Mapped, not copied: only the pages that are touched are read, and they go when the result does."""
        return self._sources[id(tensor)].read()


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
    if files := _listed(path / "model.safetensors") or sorted(path.glob("*.safetensors")):
        return files
    if files := _listed(path / "pytorch_model.bin"):
        return files
    raise ConfigError(f"{path} holds no safetensors files, and no pytorch_model.bin")


def _listed(single: Path) -> list[Path]:
    """That file, or else those that its index names."""
    index = single.with_name(f"{single.name}.index.json")
    if single.exists() or not index.exists():
        return [single] * single.exists()
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return [single.with_name(Path(name).name) for name in names]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ConfigError(f"{index} is not a {single.suffix[1:]} index") from None


def _sources_in(file: Path) -> dict[str, Source]:
    if file.suffix == ".bin":
        shapes = {key: tuple(tensor.shape) for key, tensor in _unpickled(file).items()}
    else:
        try:
            with safe_open(file, "pt") as content:
                shapes = {key: tuple(content.get_slice(key).get_shape()) for key in content.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"cannot read weights from {file}: {error}") from None
    return {key: Source(str(file), shape, functools.partial(_read, file, key)) for key, shape in shapes.items()}


def _read(file: Path, key: str) -> torch.Tensor:
    if file.suffix == ".bin":
        return _unpickled(file)[key].detach().contiguous()
    with safe_open(file, "pt") as content:
        value: torch.Tensor = content.get_tensor(key)
    return value


def _unpickled(file: Path) -> dict[str, torch.Tensor]:
    """Mapped, and with none of its code run."""
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        return {str(key): value for key, value in content.items() if torch.is_tensor(value)}
    except Exception as error:  # a damaged pickle can raise anything
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"cannot map the weights in {file}: {cause}") from None


def _spellings(name: str, prefix: str) -> Iterator[str]:
    """A transformers file may have been saved with or without a head, and so with or without the base's prefix."""
    for key in (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}") if prefix else (name,):
        yield key
        yield from (key.removesuffix(new) + old for new, old in _OLD_SPELLINGS.items() if key.endswith(new))
