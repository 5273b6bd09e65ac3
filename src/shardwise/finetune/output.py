"""The output folder: what may be replaced in it, and when it counts as finished."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError

PLOT = "losses.png"
PLANNED_CONFIG = "planned_config.json"
_METRICS = "metrics.json"
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors", "pytorch_model*.bin*")
_CONFIGS = ("config.json", "adapter_config.json")
_REPLACED_FILES = (*_CONFIGS, *_WEIGHT_FILES, "adapter_model.safetensors", "adapter_model.bin")
_MODEL_FILES = (*_REPLACED_FILES, "tokenizer*.json", PLOT)


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoints = folder / "checkpoints"
        self.draft = folder / ".draft"
        self._facts = self.checkpoints / "finetune.json"

    @property
    def has_checkpoint(self) -> bool:
        return (self.checkpoints / "latest").is_file() and self._facts.is_file()

    def check(self, *, overwrite: bool, resume: bool) -> None:
        """Changes nothing."""
        nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if os.path.lexists(path))
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise ConfigError(f"cannot write to {self.folder}: {error.strerror}") from None
        if not self._facts.exists() and self.checkpoints.exists() and any(self.checkpoints.glob("*")):
            raise ConfigError(f"{self.checkpoints} was not written by finetune; move it, or choose another --output")
        if overwrite:
            return
        if (self.folder / _METRICS).exists():
            raise ConfigError(f"{self.folder} holds a finished run; choose another --output, or give --overwrite")
        if resume and self.has_checkpoint:
            return
        if (self.checkpoints / "latest").exists():
            raise ConfigError(f"{self.folder} holds an unfinished run; give --resume, or --overwrite to start again")
        if found := [path.name for pattern in _MODEL_FILES for path in self.folder.glob(pattern)]:
            raise ConfigError(f"{self.folder} already holds {found[0]}; choose another --output, or give --overwrite")

    def saved_facts(self) -> dict[str, Any]:
        """What the run that wrote the checkpoints was given."""
        try:
            return dict(json.loads(self._facts.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise ConfigError(f"cannot resume: {self._facts} is damaged") from None

    def start_checkpoints(self, facts: dict[str, Any]) -> None:
        """Before a new run's first save. Until then, those of the run that it replaces are kept."""
        self.drop_checkpoints()
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        _write_json(self._facts, facts)

    def drop_checkpoints(self) -> None:
        if self._facts.exists():
            (self.checkpoints / "latest").unlink(missing_ok=True)
            shutil.rmtree(self.checkpoints)

    def publish(self, metrics: dict[str, Any]) -> None:
        """An earlier output stays whole until the new one has been written. The metrics come last, to mark the end."""
        names = sorted(path.name for path in self.draft.iterdir())
        _write_json(self.draft / _METRICS, {**metrics, "files": names})
        weights = {path.name for pattern in _REPLACED_FILES for path in self.folder.glob(pattern)}
        stale = (self._earlier_files() | weights) - set(names)
        (self.folder / _METRICS).unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.name in stale and path.is_file():
                path.unlink()
        for name in [*names, _METRICS]:
            if (self.folder / name).is_dir():
                shutil.rmtree(self.folder / name)
            (self.draft / name).replace(self.folder / name)
        self.draft.rmdir()

    def _earlier_files(self) -> set[str]:
        """Another model's files would be loaded along with ours."""
        try:
            return set(json.loads((self.folder / _METRICS).read_bytes())["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return set()


def replace_folder(folder: Path, source: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with path.open("w", encoding="utf-8") as file:
        json.dump(content, file, indent=2, ensure_ascii=False)
        file.write("\n")
        file.flush()
        os.fsync(file.fileno())
