"""Tokenise dialogues before training, so that a bad one is named at once and those with nothing to learn are known."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.errors import ConfigError
from shardwise.finetune.chat.template import ChatTemplate, Transcript
from shardwise.finetune.data.dialogues import BadRow
from shardwise.finetune.data.store import Store
from shardwise.finetune.data.tokens import Document, TokenStore

_CHARACTERS_AT_ONCE = 1_000_000


class DialogueEncoder:
    """Encodes one store, and then has `notes` on it."""

    def __init__(self, template: ChatTemplate, tokenizer: Any, max_length: int) -> None:
        if not tokenizer.is_fast:
            raise ConfigError("dialogues need a tokenizer that says where its tokens are: one with a tokenizer.json")
        self._template = template
        self._tokenizer = tokenizer
        self._max_length = max_length
        # Of the dialogues and not of their tokens, as some templates write today's date.
        self._digest = hashlib.sha256()
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def encode(self, dialogues: Store, folder: Path) -> TokenStore:
        store = TokenStore.write(folder, self._documents(dialogues), "")
        if not store.count:
            raise ConfigError("; ".join([*self.notes(), "none is left, so raise --max-length"]))
        self._digest.update(str(store.count).encode())
        return dataclasses.replace(store, digest=self._digest.hexdigest())

    def notes(self) -> list[str]:
        return [f"{count} {what} (first: {self._first[what]})" for what, count in self._counts.items()]

    def _documents(self, dialogues: Store) -> Iterator[Document]:
        limit = self._max_length
        for batch in self._batches(dialogues):
            texts = [transcript.text for _, transcript in batch]
            encoded = self._tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            for (place, transcript), ids, offsets in zip(batch, encoded.input_ids, encoded.offset_mapping, strict=True):
                starts, ends = np.array(offsets[:limit]).T
                is_learnt = np.zeros(len(starts), bool)
                for start, end in transcript.answers:
                    is_learnt |= (ends > start) & (starts < end)
                if not is_learnt[1:].any():
                    self._count(f"example(s) are left out, with nothing to learn in their first {limit} tokens", place)
                    continue
                if len(ids) > limit:
                    self._count(f"example(s) lose the end of an answer, being cut at {limit} tokens", place)
                yield Document(ids[:limit], is_learnt.tolist())

    def _batches(self, dialogues: Store) -> Iterator[list[tuple[str, Transcript]]]:
        batch: list[tuple[str, Transcript]] = []
        size = 0
        for number in range(dialogues.count):
            dialogue, place = dialogues.texts(number)
            self._digest.update(dialogue.encode())
            try:
                transcripts = self._template.transcripts(json.loads(dialogue), self._max_length)
            except BadRow as error:
                raise ConfigError(f"{place}: {error}") from None
            if len(transcripts) > 1:
                self._count("dialogue(s) become several examples, as the template rewrites earlier turns", place)
            batch += [(place, transcript) for transcript in transcripts]
            size += sum(len(transcript.text) for transcript in transcripts)
            if size >= _CHARACTERS_AT_ONCE or number == dialogues.count - 1:
                yield batch
                batch, size = [], 0

    def _count(self, what: str, place: str) -> None:
        self._counts[what] += 1
        self._first.setdefault(what, place)
