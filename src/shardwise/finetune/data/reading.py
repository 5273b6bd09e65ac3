"""All of a run's data, from the flags to one store for training and one for evaluation."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardwise.errors import ConfigError
from shardwise.finetune.data.columns import ANY_FORMAT, Columns
from shardwise.finetune.data.files import DataFile
from shardwise.finetune.data.sources import HELD_OUT_SPLITS, TRAINING_SPLITS, find_sources
from shardwise.finetune.data.store import Store


@dataclass(frozen=True)
class Data:
    columns: Columns
    train: Store
    evaluation: Store | None
    notes: list[str]


def read_data(train: Sequence[str], held_out: Sequence[str], wanted: Columns, scratch: Path) -> Data:
    """The first file decides the task. Files of dialogues may differ in format."""
    first, *others = find_sources(train, TRAINING_SPLITS)
    files = [DataFile(first, wanted)]
    columns = files[0].columns
    if len(columns.texts) > 1 and not columns.label and not columns.dialogue:
        raise ConfigError("two text columns make a pair to classify, which needs --label-column")
    alike = Columns(dialogue=ANY_FORMAT) if columns.dialogue else columns
    files += [DataFile(source, alike, labelled=bool(columns.label)) for source in others]
    tests = [
        DataFile(source, alike, labelled=bool(columns.label)) for source in find_sources(held_out, HELD_OUT_SPLITS)
    ]
    store = Store.write(scratch / "train", itertools.chain(*files))
    evaluation = Store.write(scratch / "evaluation", itertools.chain(*tests)) if tests else None
    notes = ["; ".join([f"{file.name}: {file.count} examples", *file.notes()]) for file in (*files, *tests)]
    return Data(columns, store, evaluation, notes)


def hold_out(data: Data, share: float, seed: int, scratch: Path) -> Data:
    """Moves a random share of the training examples to evaluation."""
    store = data.train
    count = max(1, round(share * store.count))
    if count >= store.count:
        raise ConfigError(f"--eval-share {share} leaves none of the {store.count} example(s) to train on")
    is_held_out = np.random.default_rng(seed).permutation(store.count) < count

    def examples(chosen: np.ndarray) -> Iterator[tuple[list[str], str | None]]:
        return ((store.texts(n), store.label(n) if store.labels else None) for n in map(int, np.flatnonzero(chosen)))

    return dataclasses.replace(
        data,
        train=Store.write(scratch / "kept", examples(~is_held_out)),
        evaluation=Store.write(scratch / "held_out", examples(is_held_out)),
        notes=[*data.notes, f"held out {count} of {store.count} examples for evaluation"],
    )
