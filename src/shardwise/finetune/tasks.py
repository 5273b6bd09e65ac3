"""Turn examples into a batch, and a batch into a loss."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch.nn.functional import cross_entropy

from shardwise.engine.engine import Engine
from shardwise.errors import ConfigError
from shardwise.finetune.batches import NO_TARGET, Batch, pack, packed, padded
from shardwise.finetune.data.store import Store
from shardwise.finetune.data.tokens import Document, TokenStore
from shardwise.parallel.pretrained_head import UntileableHeadError, tiling_head


@dataclass(frozen=True)
class Score:
    loss: torch.Tensor
    """The mean over `targets`."""
    targets: int
    correct: torch.Tensor
    """Counted only for classes."""
    at_max_length: int
    tokens: int
    """Padding does not count."""
    auxiliary: torch.Tensor | None = None
    """Trained on beside the loss, but not reported as part of it."""

    @classmethod
    def of(cls, logits: torch.Tensor, targets: torch.Tensor, lengths: list[int], max_length: int) -> "Score":
        count, targets = int((targets != NO_TARGET).sum()), targets.to(logits.device)
        loss = cross_entropy(logits.float(), targets, ignore_index=NO_TARGET, reduction="sum") / max(1, count)
        return cls(loss, count, (logits.argmax(-1) == targets).sum(), lengths.count(max_length), sum(lengths))

    @property
    def objective(self) -> torch.Tensor:
        return self.loss if self.auxiliary is None else self.loss + self.auxiliary


class Task(Protocol):
    def score(self, engine: Engine, store: Store | TokenStore, examples: Sequence[int]) -> Score: ...


class Classification:
    def __init__(self, tokenizer: Any, max_length: int, classes: list[str], padding_side: str) -> None:
        self._padding_side = padding_side
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._numbers = {name: number for number, name in enumerate(classes)}

    def score(self, engine: Engine, store: Store | TokenStore, examples: Sequence[int]) -> Score:
        assert isinstance(store, Store)
        batch = self._tokenizer(
            *map(list, zip(*map(store.texts, examples), strict=True)),
            truncation=True,
            max_length=self._max_length,
            padding=True,
            padding_side=self._padding_side,
            return_attention_mask=True,
            return_tensors="pt",
        )
        lengths = batch["attention_mask"].sum(1).tolist()
        targets = torch.tensor([self._numbers.get(store.label(example), NO_TARGET) for example in examples])
        return Score.of(engine(**batch.to(engine.device)).logits, targets, lengths, self._max_length)


@dataclass
class LanguageModelling:
    tokenizer: Any
    max_length: int
    packing: bool = False
    aux_loss_weight: float = 0.0
    tiled: bool = False
    """The loss is computed a tile of tokens at a time, until the model turns out to need all its logits."""

    def score(self, engine: Engine, store: Store | TokenStore, examples: Sequence[int]) -> Score:
        documents = documents_of(store, examples, self.tokenizer, self.max_length)
        batch = self._batch(documents)
        inputs: dict[str, Any] = {name: value.to(engine.device) for name, value in batch.inputs.items()}
        targets, lengths = batch.targets, [len(document.ids) for document in documents]
        if balancing := bool(self.aux_loss_weight and engine.training):
            inputs["output_router_logits"] = True
        if self.tiled:
            labels = targets.roll(1, 1).to(engine.device)  # the loss shifts them back; no row ends in a target
            try:
                with tiling_head(engine.module) as losses:
                    output = engine(**inputs, labels=labels, use_cache=False)
            except UntileableHeadError:
                self.tiled = False
                return self.score(engine, store, examples)
            count = int((targets != NO_TARGET).sum())
            score = Score(losses[0], count, labels.new_zeros(()), lengths.count(self.max_length), sum(lengths))
        else:
            if isinstance(store, TokenStore) and _takes_positions_for_logits(engine.module):
                positions = (targets != NO_TARGET).any(0).nonzero().flatten()
                inputs["logits_to_keep"], targets = positions.to(engine.device), targets[:, positions]
            output = engine(**inputs, use_cache=False)
            score = Score.of(output.logits.flatten(0, 1), targets.flatten(), lengths, self.max_length)
        if balancing and not torch.is_tensor(output.get("aux_loss")):
            raise ConfigError("this model computes no load-balancing loss; give --aux-loss-weight 0")
        return replace(score, auxiliary=self.aux_loss_weight * output.aux_loss) if balancing else score

    def _batch(self, documents: list[Document]) -> Batch:
        if not self.packing:
            return padded(documents, self.tokenizer.pad_token_id)
        # Packed rows have no mask, so padding would count towards the experts' load. One row has none.
        rows = [documents] if self.aux_loss_weight else pack(documents, self.max_length)
        return packed(rows, self.tokenizer.pad_token_id)


def documents_of(store: Store | TokenStore, examples: Sequence[int], tokenizer: Any, max_length: int) -> list[Document]:
    """Plain texts are tokenised as they are needed. Each ends with the end-of-text token, unless it is cut."""
    if isinstance(store, TokenStore):
        return [store.document(example) for example in examples]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    encoded = tokenizer([store.texts(example)[0] for example in examples], verbose=False)["input_ids"]
    rows = [(row if row[-1:] == end else row + end)[:max_length] for row in encoded]
    return [Document(row, [True] * len(row)) for row in rows]


def _takes_positions_for_logits(model: Any) -> bool:
    """The head is then spared the questions."""
    parameter = inspect.signature(type(model).forward).parameters.get("logits_to_keep")
    return parameter is not None and "Tensor" in str(parameter.annotation)
