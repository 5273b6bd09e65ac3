"""Settle a config with what only the running script knows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shardwise.config.auto import Caller, fill_auto
from shardwise.config.reading import without_lines
from shardwise.config.schema import Config
from shardwise.config.shards import shard_sizes
from shardwise.config.validation import review_config
from shardwise.errors import ConfigError


def settle_config(
    raw: Mapping[str, Any],
    model: nn.Module,
    optimizer: Optimizer | None,
    scheduler: object,
    auto: Mapping[str, Any],
    ranks: Sequence[int],
) -> tuple[dict[str, Any], Config]:
    """The config as written but with "auto" filled in, and as typed settings."""
    if not isinstance(auto, Mapping):
        raise ConfigError(f'auto must be a dict of values for the keys that are "auto", not {type(auto).__name__}')
    caller = Caller(
        supplied=auto,
        world_size=len(ranks),
        hidden_size=hidden_size(getattr(model, "config", None)),
        dtype=_main_dtype(model),
        optimizer_groups=[_plain(group) for group in optimizer.param_groups] if optimizer else None,
        has_scheduler=scheduler is not None,
    )
    review = review_config(raw, caller)
    with review.collecting():
        shard_sizes(review.config.zero_optimization, max(1, len(ranks) // review.config.pipeline.size))
    if (options := review.config.compile.options) is not None:
        try:
            torch.compile(lambda: None, **options)
        except Exception as error:  # torch has a class of its own for a wrong backend
            review.findings.add("error", "compile", str(error).strip().partition("\n")[0])
    config = review.accept(quiet=dist.get_rank() != ranks[0])
    return without_lines(fill_auto(raw, review.resolved)), config


def hidden_size(model_config: object) -> int | None:
    """Where transformers looks for it."""
    for holder in (model_config, getattr(model_config, "text_config", None)):
        size, sizes = getattr(holder, "hidden_size", None), getattr(holder, "hidden_sizes", None)
        if not isinstance(size, int) and isinstance(sizes, list | tuple) and sizes:
            size = max(sizes)
        if isinstance(size, int) and size > 0:
            return size
    return None


def _main_dtype(model: nn.Module) -> str | None:
    """That of most weights, so that float32 adapters or norms do not decide."""
    counts = Counter[str]()
    for tensor in model.parameters():
        if tensor.is_floating_point() and not nn.parameter.is_lazy(tensor):
            counts[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
    return max(counts, key=counts.__getitem__, default=None)


def _plain(group: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: group[name] for name in ("betas", "eps", "weight_decay", "momentum") if name in group}
    rate = group.get("initial_lr", group.get("lr"))  # a scheduler has already lowered `lr`
    return settings if rate is None else {**settings, "lr": float(rate)}
