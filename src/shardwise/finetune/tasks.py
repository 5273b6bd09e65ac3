"""Turn examples into a batch, and a batch into a loss. Texts are tokenised as they are needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.nn.functional import cross_entropy

from shardwise.engine.engine import Engine
from shardwise.finetune.data.store import Store

_NO_TARGET = -100


@dataclass(frozen=True)
class Score:
    loss: torch.Tensor
    """The mean over `targets`."""
    targets: int
    correct: torch.Tensor
    at_max_length: int

    @classmethod
    def of(cls, logits: torch.Tensor, targets: torch.Tensor, at_max_length: int) -> "Score":
        count, targets = int((targets != _NO_TARGET).sum()), targets.to(logits.device)
        loss = cross_entropy(logits.float(), targets, ignore_index=_NO_TARGET, reduction="sum") / max(1, count)
        return cls(loss, count, (logits.argmax(-1) == targets).sum(), at_max_length)


class Task(Protocol):
    def score(self, engine: Engine, store: Store, examples: Sequence[int]) -> Score: ...


class Classification:
    def __init__(self, tokenizer: Any, max_length: int, classes: list[str], padding_side: str) -> None:
        self._padding_side = padding_side
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._numbers = {name: number for number, name in enumerate(classes)}

    def score(self, engine: Engine, store: Store, examples: Sequence[int]) -> Score:
        batch = self._tokenizer(
            *map(list, zip(*map(store.texts, examples), strict=True)),
            truncation=True,
            max_length=self._max_length,
            padding=True,
            padding_side=self._padding_side,
            return_attention_mask=True,
            return_tensors="pt",
        )
        full = int((batch["attention_mask"].sum(1) == self._max_length).sum())
        targets = torch.tensor([self._numbers.get(store.label(example), _NO_TARGET) for example in examples])
        return Score.of(engine(**batch.to(engine.device)).logits, targets, full)


class LanguageModelling:
    """Each text ends with the end-of-text token, unless it is cut."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length

    def score(self, engine: Engine, store: Store, examples: Sequence[int]) -> Score:
        end = [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        encoded = self._tokenizer([store.texts(example)[0] for example in examples], verbose=False)["input_ids"]
        rows = [(row if row[-1:] == end else row + end)[: self._max_length] for row in encoded]
        batch = self._tokenizer.pad(
            {"input_ids": rows}, padding_side="right", return_attention_mask=True, return_tensors="pt"
        )
        # By the mask and not by the id, since the end-of-text token may also be the padding.
        targets = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, _NO_TARGET).roll(-1, 1)
        targets[:, -1] = _NO_TARGET
        logits = engine(**batch.to(engine.device), use_cache=False).logits
        return Score.of(logits.flatten(0, 1), targets.flatten(), sum(len(row) == self._max_length for row in rows))
