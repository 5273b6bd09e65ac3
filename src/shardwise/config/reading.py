"""Turn a dict, a path or base64 text into a dict."""

import base64
import bisect
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hjson import decoder

from shardwise.config.findings import shown
from shardwise.errors import ConfigError

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 10_000
MAX_UNQUOTED = 1024

# Python's words, as `print` and `json.dump` write them. To hjson, `False,` is a piece of text.
_PYTHON_WORDS = {"True": True, "False": False, "None": None, "Infinity": math.inf, "NaN": math.nan}
_PYTHON_WORD = re.compile(rf"({'|'.join(_PYTHON_WORDS)})(?=[ \t]*([,}}\]#\n]|//|/\*|$))")


class Key(str):
    """A key that remembers where it stood in its file, however the dict is copied or filled."""

    line: int
    repeats: tuple[tuple[int, Any], ...] = ()
    """The line and value of each later use in the same object."""

    def describe_repeats(self, value: Any) -> str:
        uses = ((self.line, value), *self.repeats)
        count = "twice" if len(uses) == 2 else f"{len(uses)} times"
        return f"is given {count}: " + " and ".join(f"{shown(item)} on line {line}" for line, item in uses[:3])


def read_config(source: ConfigSource, *, allow_repeats: bool = False) -> dict[str, Any]:
    """Return a private copy of the config, not yet validated. `allow_repeats` leaves those for validation to report."""
    if isinstance(source, Mapping):
        return _copy(source, "the config", allow_repeats)
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"config must be a dict or the path of a JSON file, not {type(source).__name__}")
    origin = shown(str(source), 300)
    try:
        with open(source, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        decoded = _from_base64(str(source))
        if decoded is None:
            raise ConfigError(f"cannot read config {origin}: {getattr(error, 'strerror', error)}") from None
        content, origin = decoded, "the base64 config"
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{origin} is over {MAX_BYTES // 1024} KiB, the limit for a config")
    return _copy(_parse(_decode(content, origin), origin), origin, allow_repeats)


def _from_base64(text: str) -> bytes | None:
    try:
        decoded = base64.urlsafe_b64decode(text + "==")
    except ValueError:
        return None
    return decoded if decoded.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"{", b"//", b"/*", b"#")) else None


def _decode(content: bytes, origin: str) -> str:
    encoding = json.detect_encoding(content)
    for attempt in (encoding, "cp1252") if encoding == "utf-8" else (encoding,):
        try:
            text = re.sub("\r\n?", "\n", content.decode(attempt)).lstrip("\ufeff").rstrip("\x1a\0")
            return re.sub(r"(?m)^```\w*$", "", text)  # pasted from a page
        except UnicodeDecodeError as error:
            position = error.start
    raise ConfigError(f"{origin} is not text in UTF-8, UTF-16 or Windows-1252 (byte {position})")


def _parse(text: str, origin: str) -> dict[str, Any]:
    try:
        parsed = _decoder(text).decode(text)
        is_blank = decoder.getNext(text, 0)[0] == ""
    except decoder.HjsonDecodeError as error:
        if error.pos >= len(text.rstrip()) and text.lstrip().startswith("{"):
            raise ConfigError(f"{origin} ends before its brackets are closed") from None
        curly = "; it has typographic quotes" if re.search("[\u201c\u201d]", text) else ""
        raise ConfigError(f"{origin}, line {error.lineno}: {shown(error.msg, 200)[1:-1]}{curly}") from None
    except RecursionError:
        raise ConfigError(f"{origin} is nested over {MAX_DEPTH} deep, the limit for a config") from None
    except IndexError:
        raise ConfigError(f"{origin} ends in the middle of a value or a comment") from None
    if is_blank or not isinstance(parsed, dict):
        raise ConfigError(f"{origin} is empty" if is_blank else f"{origin} must hold a JSON object")
    return parsed


def _decoder(text: str) -> Any:
    """hjson's decoder, which makes `Key`s and reads Python's words."""
    newlines = [match.start() for match in re.finditer("\n", text)]

    def parse_object(state: tuple[str, int], encoding: str, strict: bool, scan: Callable[..., Any], *rest: Any) -> Any:
        keys_end = [state[1]]

        def scan_value(_: str, start: int) -> Any:
            value, end = scan(text, start)
            keys_end.append(end)
            return value, end

        pairs, end = decoder.JSONObject(state, encoding, strict, scan_value, *rest)
        block: dict[Key, Any] = {}
        keys: dict[str, Key] = {}
        for (name, value), after in zip(pairs, keys_end, strict=False):
            character, start = decoder.getNext(text, after)
            start = decoder.getNext(text, start + 1)[1] if character == "," else start
            line = bisect.bisect_left(newlines, start) + 1
            if name not in keys:
                keys[name] = Key(name)
                keys[name].line, block[keys[name]] = line, value
            elif len(keys[name].repeats) < 100:
                keys[name].repeats += ((line, value),)
        return block, end

    def parse_unquoted(context: Any, _: str, start: int) -> tuple[Any, int]:
        window = text[start : start + MAX_UNQUOTED]  # hjson takes quadratic time on a long one
        if word := _PYTHON_WORD.match(window):
            return _PYTHON_WORDS[word[1]], start + word.end()
        try:
            value, length = decoder.scantfnns(context, window, 0)
        except decoder.HjsonDecodeError:
            raise decoder.HjsonDecodeError("a value is missing", text, start) from None
        except OverflowError:
            raise decoder.HjsonDecodeError("this number is too large", text, start) from None
        if length == MAX_UNQUOTED:
            raise decoder.HjsonDecodeError(f"a value without quotes is over {MAX_UNQUOTED} characters", text, start)
        return value, start + length

    reader = decoder.HjsonDecoder(object_pairs_hook=list)
    reader.parse_object, reader.parse_tfnns = parse_object, parse_unquoted
    reader.scan_once, reader.scan_object_once = decoder.make_scanner(reader)
    return reader


def _copy(config: Mapping[str, Any], origin: str, allow_repeats: bool) -> dict[str, Any]:
    count = itertools.count(1)

    def copy(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ConfigError(f"{origin} is nested over {MAX_DEPTH} deep, the limit for a config")
        if next(count) > MAX_VALUES:
            raise ConfigError(f"{origin} holds over {MAX_VALUES:,} values, the limit for a config")
        if isinstance(value, Mapping):
            for key, item in value.items():
                if not isinstance(key, str):
                    raise ConfigError(f"{origin} has the key {shown(key)}, which is not text")
                if isinstance(key, Key) and key.repeats and not allow_repeats:
                    raise ConfigError(f"{origin}: {shown(key)} {key.describe_repeats(item)}")
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            items = [copy(item, depth + 1) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        return value

    copied: dict[str, Any] = copy(config, 0)
    return copied


def without_lines(value: Any) -> Any:
    """With ordinary strings for keys, for a config that users will see or save."""
    if isinstance(value, Mapping):
        return {str(key): without_lines(item) for key, item in value.items()}
    return [without_lines(item) for item in value] if isinstance(value, list) else value
