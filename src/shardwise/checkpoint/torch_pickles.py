"""Read what `torch.save` wrote without importing or calling anything that the file names.

torch's own `weights_only` refuses a whole file over one unknown class, and DeepSpeed's files always have some.
"""

import argparse
import codecs
import collections
import pickle
import types
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import CheckpointError
from shardwise.torch_internals import REBUILD_PARAMETER, REBUILD_SUBCLASS, REBUILD_TENSOR


class Inert:
    """Stands for any other class or function. It keeps the attributes that it is given, and does nothing."""

    original = ""
    fields: Mapping[str, Any] = {}

    def __init__(self, *_: object, **__: object) -> None: ...

    def __setstate__(self, state: object) -> None:
        self.fields = state if isinstance(state, dict) else {}

    def __setitem__(self, *_: object) -> None: ...

    def append(self, _: object) -> None: ...


def _plain_tensor(rebuild: Callable[..., Any], _kind: object, arguments: tuple[Any, ...], _state: object) -> Any:
    return rebuild(*arguments)


def _data_only(data: object, *_: object) -> object:
    return data


def _latin1(text: str, _encoding: object) -> bytes:
    return codecs.latin_1_encode(text)[0]


_ALLOWED: dict[str, Any] = {
    "_codecs.encode": _latin1,  # how protocol 2 spells bytes
    "argparse.Namespace": argparse.Namespace,
    "collections.Counter": collections.Counter,
    "collections.OrderedDict": collections.OrderedDict,
    **{f"{home}.{kind.__name__}": kind for home in ("builtins", "__builtin__") for kind in (set, frozenset, complex)},
    **{str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)},
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch.storage.UntypedStorage": torch.UntypedStorage,
    REBUILD_SUBCLASS: _plain_tensor,
    **dict.fromkeys(REBUILD_PARAMETER, _data_only),
    **REBUILD_TENSOR,
}


def read_pickle(path: Path, *, allow_pickle: bool) -> Any:
    """Tensors are mapped, not read. Even with `allow_pickle`, DeepSpeed's own classes are not imported."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if allow_pickle and module.partition(".")[0] != "deepspeed":
                return super().find_class(module, name)
            return _ALLOWED.get(f"{module}.{name}") or type("Inert", (Inert,), {"original": f"{module}.{name}"})

    restricted = types.ModuleType("restricted")
    vars(restricted)["Unpickler"] = Unpickler
    check_archive(path, only="data.pkl")
    try:
        return torch.load(path, "cpu", restricted, weights_only=False, mmap=True)
    except Exception as error:
        raise CheckpointError(f"{path} cannot be read: {type(error).__name__}: {error}") from error


def check_archive(path: Path, only: str = "") -> None:
    """torch writes a checksum for each member of its archives, and never looks at them."""
    if not path.exists():
        raise CheckpointError(f"{path} is missing")
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            # Given TorchScript, or the format from before archives, torch.load would not use our unpickler.
            if members[0].header_offset or any(m.filename.lower().endswith("constants.pkl") for m in members):
                raise CheckpointError(f"{path} is not a file of torch.save")
            for member in (m for m in members if m.CRC and m.filename.endswith(only)):  # zero: switched off
                with archive.open(member) as content:
                    while content.read(1 << 20):
                        pass
    except (zipfile.BadZipFile, EOFError, IndexError, NotImplementedError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None


def first_inert(value: Any) -> str | None:
    """The name of a class or function that was left out of this value, if any."""
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, Inert) or (isinstance(item, type) and issubclass(item, Inert)):
            return item.original
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, Mapping | argparse.Namespace):
                fields = item if isinstance(item, Mapping) else vars(item)
                waiting += [*fields, *fields.values()]
            elif isinstance(item, list | tuple | set | frozenset):
                waiting += item
    return None
