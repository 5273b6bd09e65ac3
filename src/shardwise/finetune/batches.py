"""Lay documents out as a causal language model's inputs: one to a row, or packed."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence

from shardwise.finetune.data.tokens import Document

NO_TARGET = -100

Rows = list[list[Document]]


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, torch.Tensor]
    targets: torch.Tensor
    """The token to predict at each position."""


def padded(documents: Sequence[Document], pad_id: int) -> Batch:
    rows = [[document] for document in documents]
    mask = _stacked([[1] * len(document.ids) for document in documents], 0)
    return Batch({"input_ids": _ids(rows, pad_id), "attention_mask": mask}, _targets(rows))


def packed(rows: Rows, pad_id: int) -> Batch:
    """Given no mask, transformers starts a new document wherever the positions start again."""
    positions = [[place for document in row for place in range(len(document.ids))] for row in rows]
    return Batch({"input_ids": _ids(rows, pad_id), "position_ids": _stacked(positions, 0)}, _targets(rows))


def pack(documents: Sequence[Document], longest_row: int) -> Rows:
    """Rows of the width that needs the least padding. Of equals the narrowest, since attention costs its square."""
    ordered = sorted(documents, key=lambda document: -len(document.ids))
    widths = range(len(ordered[0].ids), longest_row + 1)
    fewest = len(_first_fit(ordered, longest_row))
    narrowest = bisect.bisect_left(widths, True, key=lambda width: len(_first_fit(ordered, width)) <= fewest)
    choices = [_first_fit(ordered, width) for width in (widths[0], widths[narrowest])]
    return min(choices, key=lambda rows: len(rows) * max(sum(len(document.ids) for document in row) for row in rows))


def _first_fit(documents: Sequence[Document], width: int) -> Rows:
    rows: Rows = []
    room: list[int] = []
    for document in documents:
        number = next((number for number, left in enumerate(room) if left >= len(document.ids)), len(rows))
        if number == len(rows):
            rows.append([])
            room.append(width)
        rows[number].append(document)
        room[number] -= len(document.ids)
    return rows


def _ids(rows: Rows, pad_id: int) -> torch.Tensor:
    return _stacked([[token for document in row for token in document.ids] for row in rows], pad_id)


def _targets(rows: Rows) -> torch.Tensor:
    def following(document: Document) -> list[int]:
        pairs = zip(document.ids[1:], document.is_learnt[1:], strict=True)
        return [*(token if is_learnt else NO_TARGET for token, is_learnt in pairs), NO_TARGET]

    return _stacked([[target for document in row for target in following(document)] for row in rows], NO_TARGET)


def _stacked(rows: list[list[int]], filler: int) -> torch.Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True, padding_value=filler)
