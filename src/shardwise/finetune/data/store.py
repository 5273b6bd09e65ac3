"""Examples on disk. Ranks map the files, so the system keeps one copy for all of them."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Store:
    folder: Path
    count: int
    texts_each: int
    labels: dict[str, int]
    """How many examples have each label, in order of first appearance."""
    digest: str

    @classmethod
    def write(cls, folder: Path, examples: Iterable[tuple[Sequence[str], str | None]]) -> "Store":
        folder.mkdir()
        bounds, codes, count, digest = array("q", [0]), array("q"), 0, hashlib.sha256()
        numbers: dict[str, int] = {}
        with (folder / "texts").open("wb") as file:
            for texts, label in examples:
                count += 1
                digest.update(repr((texts, label)).encode())
                for text in texts:
                    bounds.append(bounds[-1] + file.write(text.encode()))
                if label is not None:
                    codes.append(numbers.setdefault(label, len(numbers)))
        (folder / "bounds").write_bytes(bounds)
        (folder / "labels").write_bytes(codes)
        counts = Counter(codes)
        labels = {label: counts[number] for label, number in numbers.items()}
        return cls(folder, count, (len(bounds) - 1) // count, labels, digest.hexdigest())

    def texts(self, example: int) -> list[str]:
        first = example * self.texts_each
        bounds = self._bounds[first : first + self.texts_each + 1]
        return [self._texts[bounds[i] : bounds[i + 1]].tobytes().decode() for i in range(self.texts_each)]

    def label(self, example: int) -> str:
        return self._label_names[int(self._codes[example])]

    def longest_first(self) -> NDArray[np.intp]:
        return np.argsort(-np.diff(self._bounds[:: self.texts_each]), kind="stable")

    @cached_property
    def _texts(self) -> NDArray[np.uint8]:
        return np.memmap(self.folder / "texts", np.uint8, "r")

    @cached_property
    def _bounds(self) -> NDArray[np.int64]:
        return np.memmap(self.folder / "bounds", np.int64, "r")

    @cached_property
    def _codes(self) -> NDArray[np.int64]:
        return np.memmap(self.folder / "labels", np.int64, "r")

    @cached_property
    def _label_names(self) -> list[str]:
        return list(self.labels)
