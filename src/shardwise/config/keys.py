"""Put every key in its class, and keep those that the schema honours."""

import functools
from collections.abc import Mapping
from typing import Any

from shardwise.config.findings import Findings, shown
from shardwise.config.foreign import DONE_WITHOUT, HINTS, OLD_OFFLOAD, REFUSED, RENAMED
from shardwise.config.named import ARGUMENTS, closest
from shardwise.config.reading import Key
from shardwise.config.schema import FIELDS, block_of

_OTHER_TOOLS_NAMES = {
    **dict.fromkeys(["max_grad_norm", "clip_grad", "clip_grad_norm", "gradient_clip_val"], "gradient_clipping"),
    **dict.fromkeys(["per_device_train_batch_size", "micro_batch_size"], "train_micro_batch_size_per_gpu"),
    **dict.fromkeys(["batch_size", "global_batch_size"], "train_batch_size"),
    "learning_rate": "optimizer.params.lr",
    "lr_scheduler": "scheduler",
    "zero": "zero_optimization",
    "zero_stage": "zero_optimization.stage",
    "gradient_checkpointing": "shardwise.recompute_activations",
}
_SIZES = ("autotp_size", "autoep_size", "tp_size", "stages")
_OFF, _ON = ("false", "none", "no", "off", "0", "0.0", ""), ("true", "yes", "on", "1", "1.0")
# Comparing a key with every name that we know is slow, and a file with this many strangers is not a config.
_MOST_GUESSES = 100


def honoured_keys(raw: Mapping[str, Any], findings: Findings, prefix: str = "") -> dict[str, Any]:
    """The part of a block that the schema has fields for, under today's names."""
    kept: dict[str, Any] = {}
    for key, value in raw.items():
        if _is_comment(key):
            continue
        name = RENAMED.get(prefix + key, prefix + key)
        short = name.removeprefix(prefix)
        _note_place(key, value, name, findings)
        if "." in key:
            findings.add("warning", name, _unknown(prefix, key, value, findings))
        elif name in FIELDS or name in OLD_OFFLOAD:
            value = _honoured_value(name, value, findings)
            if value is not None and short not in kept:
                kept[short] = value
            elif value is not None and kept[short] != value:
                both = f"{shown(kept[short])} and {shown(value)}"
                findings.add("error", name, f"is given twice, under its old and its new name: {both}")
        elif name in HINTS:
            findings.add("hint", name, HINTS[name])
        elif name not in REFUSED and name not in DONE_WITHOUT:
            findings.add("warning", name, _unknown(prefix, key, value, findings))
        elif not _switched_on(value, is_size=name.endswith("_size")):
            findings.add("hint", name, "not supported, and switched off")
        elif name in REFUSED:
            findings.add("error", name, f"is not supported; {REFUSED[name]}")
        else:
            findings.add("notice", name, f"is left out; {DONE_WITHOUT[name]}")
    if prefix == "zero_optimization.":
        _modernise_offload(kept, findings)
    return kept


def _is_comment(key: str) -> bool:
    return key.lower().startswith(("_", "#", "//", "$", "comment")) or key.lower().endswith(("comment", "comments"))


def _note_place(key: str, value: Any, name: str, findings: Findings) -> None:
    findings.lines[name] = key.line if isinstance(key, Key) else None
    if isinstance(key, Key) and key.repeats:
        findings.add("error", name, key.describe_repeats(value))
    inner = block_of(FIELDS[name]) if name in FIELDS else None
    if isinstance(value, Mapping) and not inner:
        for child, item in value.items():
            if not _is_comment(child):
                _note_place(child, item, f"{name}.{child}", findings)


def _honoured_value(name: str, value: Any, findings: Findings) -> Any:
    """None leaves the key at its default."""
    if name == "zero_optimization" and isinstance(value, bool | str) and str(value).lower() in ("true", "false"):
        return {"stage": int(_switched_on(value))}
    if name == "gradient_clipping" and value is None:
        findings.add("error", name, "null is ambiguous; write 0 for no clipping, or leave it out to clip at 1.0")
    if name.endswith(".device") and isinstance(value, str) and value.lower() in ("gpu", "cuda"):
        findings.add("notice", name, f'{shown(value)} is read as "none"')
        return "none"
    if name not in FIELDS or not isinstance(value, Mapping):
        return value
    if block_of(FIELDS[name]):
        return honoured_keys(value, findings, f"{name}.") or None
    return {str(key): item for key, item in value.items() if not _is_comment(key)}


def _modernise_offload(zero: dict[str, Any], findings: Findings) -> None:
    flags = {}
    for name in OLD_OFFLOAD:
        short = name.partition(".")[2]
        value = zero.pop(short, False)
        flags[short] = _switched_on(value)
        if shown(value).strip("'").lower() not in _OFF + _ON:
            findings.add("error", name, f"must be true or false (got {shown(value)})")
    for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
        if flags[old] and isinstance(block := zero.setdefault(new, {}), dict):
            block.setdefault("pin_memory", flags["cpu_offload_use_pin_memory"])
            findings.lines.setdefault(f"zero_optimization.{new}.device", findings.lines[f"zero_optimization.{old}"])
            if str(block.setdefault("device", "cpu")).lower() == "none":
                findings.add("error", f"zero_optimization.{old}", f'is true, but {new}.device is "none"')


def _switched_on(value: Any, *, is_size: bool = False) -> bool:
    if not isinstance(value, Mapping):
        return value != [] and shown(value).strip("'").lower() not in _OFF + (("1", "1.0") if is_size else ())
    for switches in (("enabled",), ("shared_parameters",), (*_SIZES, "tp")):
        if given := [switch for switch in switches if switch in value]:
            return any(_switched_on(value[switch], is_size=switch in _SIZES) for switch in given)
    return any(_switched_on(item) for key, item in value.items() if not _is_comment(key))


def _unknown(prefix: str, key: str, value: Any, findings: Findings) -> str:
    if len(findings) > _MOST_GUESSES:
        return "has no effect"
    if "." in key and prefix + key in FIELDS:
        return "has no effect; write it as one object inside another"
    if guess := _intended(prefix, key):
        return f"has no effect; {_advice(prefix, guess)}"
    inside = value if isinstance(value, Mapping) else ()
    guesses = [guess for child in list(inside)[:10] if child != "enabled" and (guess := _intended("?", child))]
    return f"has no effect; did you mean {' and '.join(guesses)}, outside it?" if guesses else "has no effect"


def _advice(prefix: str, guess: str) -> str:
    block, _, key = guess.rpartition(".")
    if block == prefix.rstrip("."):
        return f"did you mean {key}?"
    return f"did you mean {guess}?" if block else f"did you mean {key}, at the top level?"


def _intended(prefix: str, key: str) -> str | None:
    if key in _OTHER_TOOLS_NAMES:
        return _OTHER_TOOLS_NAMES[key]
    if (prefix, key) == ("activation_checkpointing.", "enabled"):
        return "shardwise.recompute_activations"
    places = _places()
    beside = [short for short, names in places.items() if prefix + short in names]
    short = key if key in places else closest(key, beside) or closest(key, places, 0.85)
    if short is None:
        return None
    near = [name for name in places[short] if name.startswith(prefix)]
    if not near and len(places[short]) > 1:  # such as "enabled" or "type"
        return None
    return min(near or places[short], key=lambda name: name.count("."))


@functools.cache
def _places() -> dict[str, list[str]]:
    """The dotted names under which each key means something."""
    arguments = [f"{block}.params.{name}" for block, kinds in ARGUMENTS.items() for a in kinds.values() for name in a]
    places: dict[str, list[str]] = {}
    for name in dict.fromkeys([*FIELDS, *arguments, *OLD_OFFLOAD, *RENAMED, *HINTS, *DONE_WITHOUT, *REFUSED]):
        places.setdefault(name.rpartition(".")[2], []).append(name)
    return places
