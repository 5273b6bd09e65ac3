"""MMEngine's own state in a form that loads without running code."""

import time
from collections.abc import Mapping
from typing import Any

import mmengine
import numpy as np
from mmengine.logging import HistoryBuffer
from mmengine.utils import get_git_hash

from shardwise.torch_internals import tree_map_only


def stamped(extra: Mapping[str, Any] | None, seed: int) -> dict[str, Any]:
    facts = {"seed": seed, "time": time.strftime("%Y%m%d_%H%M%S"), "mmengine": mmengine.__version__ + get_git_hash()}
    return {**(extra or {}), "meta": {**(extra or {}).get("meta", {}), **facts}}


def at_its_true_position(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """After a new best score the runner saves again, and counts an epoch or iteration that a resume would then skip."""
    begun, meta = checkpoint.get("message_hub", {}).get("runtime_info", {}), checkpoint.get("meta", {})
    corrected = {key: meta[key] - 1 for key in ("epoch", "iter") if key in begun and meta.get(key) == begun[key] + 2}
    return {**checkpoint, "meta": {**meta, **corrected}} if corrected else dict(checkpoint)


def without_objects(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    plain = dict(checkpoint)
    if hub := plain.get("message_hub"):
        histories = {name: [part.tolist() for part in kept.data] for name, kept in hub["log_scalars"].items()}
        facts = tree_map_only(np.generic, lambda number: number.item(), hub["runtime_info"])  # time left, best scores
        plain["message_hub"] = {**hub, "log_scalars": histories, "runtime_info": facts}
    if isinstance(states := plain.get("param_schedulers"), list):
        # One-cycle schedulers keep a function, which their constructor sets again.
        plain["param_schedulers"] = [{key: v for key, v in state.items() if not callable(v)} for state in states]
    return plain


def with_objects(plain: Mapping[str, Any], *, trusted: bool) -> dict[str, Any]:
    checkpoint = dict(plain)
    if hub := plain.get("message_hub"):
        histories = {name: HistoryBuffer(*v) if isinstance(v, list) else v for name, v in hub["log_scalars"].items()}
        checkpoint["message_hub"] = {**hub, "log_scalars": histories}
    if "meta" in plain and not trusted:  # the runner would execute this entry as a Python file
        checkpoint["meta"] = {key: value for key, value in plain["meta"].items() if key != "config"}
    return checkpoint
