"""MMEngine's own state in a form that loads without running code."""

import time
from collections.abc import Mapping
from typing import Any

import mmengine
from mmengine.logging import HistoryBuffer
from mmengine.utils import get_git_hash


def stamped(extra: Mapping[str, Any] | None, seed: int) -> dict[str, Any]:
    facts = {"seed": seed, "time": time.strftime("%Y%m%d_%H%M%S"), "mmengine": mmengine.__version__ + get_git_hash()}
    return {**(extra or {}), "meta": {**(extra or {}).get("meta", {}), **facts}}


def without_objects(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    plain = dict(checkpoint)
    if hub := plain.get("message_hub"):
        histories = {name: [part.tolist() for part in kept.data] for name, kept in hub["log_scalars"].items()}
        plain["message_hub"] = {**hub, "log_scalars": histories}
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
