"""Attention over packed rows, a document at a time. A CPU would otherwise compute the scores that the mask drops."""

from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_WORTH_A_CALL = 32  # tokens


def attend_by_document() -> None:
    """For this process, whose model must keep documents apart. Some models act on the name `sdpa`, so it stays."""
    transformers.AttentionInterface.register("sdpa", _attention)


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **settings: Any
) -> tuple[torch.Tensor, None]:
    """Each piece gets its own part of the model's mask, so windows hold."""
    positions, (rows, _, length, _) = settings.get("position_ids"), query.shape
    has_bias = any(torch.is_tensor(setting) for name, setting in settings.items() if name != "position_ids")
    is_square = attention_mask is not None and attention_mask.shape[-2:] == (length, length)
    if positions is None or positions.shape != (rows, length) or has_bias or not is_square:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **settings)
    outputs, masks = [], attention_mask.expand(rows, -1, -1, -1)
    for places, *row, mask in zip(positions, *(tensor.split(1) for tensor in (query, key, value, masks)), strict=True):
        sizes, start = _pieces(places), 0
        for size, q, k, v in zip(sizes, *(tensor.split(sizes, 2) for tensor in row), strict=True):
            own = mask[..., start : start + size, start : start + size]
            outputs.append(sdpa_attention_forward(module, q, k, v, own, **settings)[0])
            start += size
    return torch.cat(outputs, 1).squeeze(0).unflatten(0, (rows, length)), None


def _pieces(positions: torch.Tensor) -> list[int]:
    """The lengths of runs of whole documents."""
    cuts = [0]
    for start in (positions == 0).nonzero().flatten().tolist():
        if start - cuts[-1] >= _WORTH_A_CALL:
            cuts.append(start)
    return [stop - start for start, stop in zip(cuts, [*cuts[1:], len(positions)], strict=True)]
