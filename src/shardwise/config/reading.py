"""Turn a dict, a path or base64 text into a plain dict."""

import base64
import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson

from shardwise.errors import ConfigError

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]


def read_config(source: ConfigSource) -> dict[str, Any]:
    """Return a private copy of the config, not yet validated."""
    if isinstance(source, Mapping):
        return copy.deepcopy(dict(source))
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"config must be a dict or the path of a JSON file, not {type(source).__name__}")
    try:
        return _parse(Path(source).read_bytes(), str(source))
    except OSError as error:
        decoded = _from_base64(str(source))
        if decoded is None:
            raise ConfigError(f"cannot read config {source}: {error.strerror}") from None
    return _parse(decoded, "base64 config")


def _from_base64(text: str) -> bytes | None:
    try:
        decoded = base64.urlsafe_b64decode(text)
    except ValueError:
        return None
    return decoded if decoded.lstrip().startswith(b"{") else None


def _parse(content: bytes, origin: str) -> dict[str, Any]:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        block: dict[str, Any] = {}
        for key, value in pairs:
            if key in block:
                raise ConfigError(f"{origin}: {key!r} is given twice, as {block[key]!r} and as {value!r}")
            block[key] = value
        return block

    try:
        parsed = hjson.loads(content.decode(json.detect_encoding(content)), object_pairs_hook=without_duplicates)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{origin} is not UTF-8 or UTF-16 text (byte {error.start})") from None
    except hjson.HjsonDecodeError as error:
        raise ConfigError(f"{origin}, line {error.lineno}: {error.msg}") from None
    except (IndexError, OverflowError, RecursionError):  # hjson lets these escape for some broken files
        raise ConfigError(f"{origin} is not valid JSON") from None
    if not isinstance(parsed, dict):
        raise ConfigError(f"{origin} must hold a JSON object")
    return parsed
