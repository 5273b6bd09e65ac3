"""Tokenised examples on disk, which all ranks map."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_TOKEN = np.dtype([("id", np.int32), ("is_learnt", np.bool_)])


@dataclass(frozen=True)
class Document:
    ids: list[int]
    is_learnt: list[bool]
    """For each token, whether the loss covers predicting it."""


@dataclass(frozen=True)
class TokenStore:
    folder: Path
    count: int
    digest: str

    @classmethod
    def write(cls, folder: Path, documents: Iterable[Document], digest: str) -> "TokenStore":
        folder.mkdir()
        bounds = array("q", [0])
        with (folder / "tokens").open("wb") as file:
            for document in documents:
                file.write(np.rec.fromarrays([document.ids, document.is_learnt], _TOKEN).tobytes())
                bounds.append(bounds[-1] + len(document.ids))
        (folder / "bounds").write_bytes(bounds)
        return cls(folder, len(bounds) - 1, digest)

    def document(self, example: int) -> Document:
        tokens = self._tokens[self._bounds[example] : self._bounds[example + 1]]
        return Document(tokens["id"].tolist(), tokens["is_learnt"].tolist())

    def longest_first(self) -> NDArray[np.intp]:
        return np.argsort(-np.diff(self._bounds), kind="stable")

    @cached_property
    def _tokens(self) -> NDArray[np.void]:
        return np.memmap(self.folder / "tokens", _TOKEN, "r")

    @cached_property
    def _bounds(self) -> NDArray[np.int64]:
        return np.memmap(self.folder / "bounds", np.int64, "r")
