"""Show examples as the model will get them."""

import itertools
from collections.abc import Iterator
from typing import Any

from shardwise.finetune.data.store import Store
from shardwise.finetune.data.tokens import Document, TokenStore
from shardwise.finetune.tasks import documents_of

_EXAMPLES_SHOWN = 3


def preview(store: Store | TokenStore, tokenizer: Any, max_length: int) -> Iterator[str]:
    yield "what is learnt stands [[between double brackets]]"
    for number in range(min(_EXAMPLES_SHOWN, store.count)):
        if isinstance(store, Store) and store.labels:
            ids = tokenizer(*store.texts(number), truncation=True, max_length=max_length)["input_ids"]
            yield f"\n--- example {number + 1}: {len(ids)} tokens\n{tokenizer.decode(ids)}\n[[{store.label(number)}]]"
        else:
            [document] = documents_of(store, [number], tokenizer, max_length)
            counts = f"{len(document.ids)} tokens, {sum(document.is_learnt[1:])} learnt"
            yield f"\n--- example {number + 1}: {counts}\n{''.join(_marked(document, tokenizer))}"


def _marked(document: Document, tokenizer: Any) -> Iterator[str]:
    """Each run of tokens is decoded after those before it, on which its spaces depend."""
    shown, end = 0, 0
    for is_learnt, run in itertools.groupby([False, *document.is_learnt[1:]]):
        end += len(list(run))
        text = tokenizer.decode(document.ids[:end], clean_up_tokenization_spaces=False)
        yield f"[[{text[shown:]}]]" if is_learnt else text[shown:]
        shown = len(text)
