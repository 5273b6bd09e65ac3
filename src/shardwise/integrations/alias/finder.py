"""Answers the import system, and `importlib.metadata`, for `deepspeed`."""

import functools
import importlib
import importlib.metadata
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from shardwise.integrations.alias.names import MODULES, VERSION, not_offered

Adjustment = Callable[[ModuleType], None]


class AliasFinder:
    """First on `sys.meta_path`, so that it hides a DeepSpeed that is installed."""

    def __init__(self, adjustments: Mapping[str, Adjustment]) -> None:
        self._adjustments = adjustments

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MODULES:
            # As packages, so that `from deepspeed.x import y` asks here too, and gets our message.
            return ModuleSpec(name, _TableLoader(), origin="shardwise", is_package=True)  # type: ignore[arg-type]
        if name.startswith("deepspeed."):
            raise ModuleNotFoundError(not_offered(name))
        if name not in self._adjustments:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) and spec.loader:
                spec.loader = _AdjustingLoader(spec.loader, self._adjustments[name])  # type: ignore[assignment]
                return spec
        return None

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        """Only when asked by name: a list of what is installed must not claim that DeepSpeed is."""
        if (getattr(context, "name", None) or "").lower() == "deepspeed":
            yield _Distribution()


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {VERSION}\nSummary: Shardwise, under this name\n"
        return fields if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _TableLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = MODULES[module.__name__]
        vars(module).update(
            __all__=[name for name in names if not name.startswith("_")],
            __getattr__=functools.partial(_look_up, module.__name__),
        )


def _look_up(module: str, name: str) -> Any:
    if name in MODULES[module]:
        return pkgutil.resolve_name(MODULES[module][name])
    if f"{module}.{name}" in MODULES:
        return importlib.import_module(f"{module}.{name}")
    raise AttributeError(not_offered(f"{module}.{name}"))


class _AdjustingLoader:
    """Loads a module as its own loader would, and adjusts it before anyone can take names from it."""

    def __init__(self, loader: Any, adjust: Adjustment) -> None:
        self._loader = loader
        self._adjust = adjust

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._adjust(module)
