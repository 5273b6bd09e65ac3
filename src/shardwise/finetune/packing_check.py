"""Try whether a model keeps packed documents apart. One that does not would train without complaint."""

import torch

from shardwise.engine.engine import Engine
from shardwise.errors import ConfigError
from shardwise.finetune.batches import packed
from shardwise.finetune.data.tokens import Document

_LONGEST_DOCUMENT = 8
# Shares of the change that a visible neighbour makes. Rounding accounts for more where the document itself has moved.
_LEAK_ALLOWED = 1e-3
_SHIFT_ALLOWED = 0.25


@torch.no_grad()
def check_packing(engine: Engine, vocabulary_size: int, max_length: int) -> None:
    length = min(_LONGEST_DOCUMENT, max_length // 2)
    tokens = torch.randint(vocabulary_size, (3, length), generator=torch.Generator().manual_seed(0))
    watched, neighbour, other = (Document(ids, [True] * length) for ids in tokens.tolist())

    def logits(*documents: Document, apart: bool) -> torch.Tensor:
        inputs = packed([list(documents)], 0).inputs
        given = {name: value.to(engine.device) for name, value in inputs.items() if apart or name == "input_ids"}
        halves: torch.Tensor = engine(**given, use_cache=False).logits[0].unflatten(0, (2, length))
        return halves[documents.index(watched)]

    engine.eval()
    alone, joined = logits(watched, neighbour, apart=False), logits(neighbour, watched, apart=False)
    behind, behind_other = logits(neighbour, watched, apart=True), logits(other, watched, apart=True)
    effect, leak, shift = (
        (a - b).float().abs().mean() for a, b in ((joined, alone), (behind, behind_other), (behind, alone))
    )
    rounding = 8 * torch.finfo(torch.bfloat16 if engine.bfloat16_enabled() else torch.float16).eps
    is_half = engine.bfloat16_enabled() or engine.fp16_enabled()
    if leak > effect * (rounding if is_half else _LEAK_ALLOWED) or shift > effect * _SHIFT_ALLOWED:
        kind = type(engine.module).__name__
        raise ConfigError(f"{kind} does not keep packed documents apart; leave out --packing")
