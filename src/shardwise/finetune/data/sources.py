"""What a value of --data stands for: files, a folder saved by `datasets`, or a data set on the Hub."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError
from shardwise.finetune.libraries import failing_as, require

TRAINING_SPLITS = ("train",)
HELD_OUT_SPLITS = ("validation", "test")

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.[A-Za-z]+$")


@dataclass(frozen=True)
class NamedDataset:
    name: str
    dataset: Any

    def __str__(self) -> str:
        return self.name


def find_sources(values: Sequence[str], usual_splits: Sequence[str]) -> Iterator[Path | NamedDataset]:
    for value in map(os.path.expanduser, values):
        name, *choices = [value] if os.path.exists(value) else value.split(":")
        if os.path.isdir(name):
            yield _saved_dataset(name, choices, usual_splits)
        elif not os.path.exists(value) and (matches := sorted(glob.glob(value))):
            yield from map(Path, matches)
        elif _is_on_the_hub(name):
            yield _hub_dataset(name, choices, usual_splits)
        else:
            yield Path(value)


def _is_on_the_hub(name: str) -> bool:
    """A mistyped path is not sent there."""
    found = _HUB_NAME.fullmatch(name)
    return found is not None and not os.path.exists(found["owner"]) and not _FILE_ENDING.search(name)


def _saved_dataset(folder: str, choices: list[str], usual_splits: Sequence[str]) -> NamedDataset:
    if not any(Path(folder, name).is_file() for name in ("state.json", "dataset_dict.json")):
        example = os.path.join(folder, "*.jsonl")
        raise ConfigError(f"{folder} is a folder that `datasets` did not save; name its files, as in '{example}'")
    with failing_as(f"cannot read {folder}"):
        loaded = require("datasets", "a saved data set").load_from_disk(folder)
    if isinstance(loaded, dict):
        return _split_of(folder, loaded, [":".join(choices)] if choices else usual_splits)
    if choices:
        raise ConfigError(f"{folder} has no splits to choose from")
    return NamedDataset(folder, loaded)


def _hub_dataset(name: str, choices: list[str], usual_splits: Sequence[str]) -> NamedDataset:
    if len(choices) > 2:
        raise ConfigError(f"write a data set on the Hub as {name}, {name}:SPLIT or {name}:SUBSET:SPLIT")
    with failing_as(f"there is no file {name}, and the Hub gives no such data set"):
        splits = require("datasets", "a data set on the Hub").load_dataset(name, *choices[:-1])
    return _split_of(":".join([name, *choices[:-1]]), splits, choices[-1:] or usual_splits)


def _split_of(name: str, splits: dict[str, Any], wanted: Sequence[str]) -> NamedDataset:
    for split in wanted:
        if split in splits:
            return NamedDataset(f"{name}:{split}", splits[split])
    raise ConfigError(f"{name} has no split {' or '.join(wanted)}; write {name}:SPLIT with one of {', '.join(splits)}")
