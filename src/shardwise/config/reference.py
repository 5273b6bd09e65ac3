"""Writes the reference page and the JSON Schema: `python -m shardwise.config.reference DOCS [REAL_CONFIGS]`."""

import json
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from shardwise.config.auto import SOURCES
from shardwise.config.block import Block
from shardwise.config.foreign import DONE_WITHOUT, HINTS, OLD_OFFLOAD, REFUSED, RENAMED
from shardwise.config.named import ARGUMENTS, REFUSED_OPTIMIZERS
from shardwise.config.reading import read_config
from shardwise.config.schema import FIELDS, Config, block_of
from shardwise.config.validation import review_config

_TYPE_WORDS = {"boolean": "flag", "integer": "whole number", "string": "text", "array": "list"}
# A word in a value's schema, and the text that may stand for such a value.
_TEXT_FORMS = {
    '"boolean"': "^(true|false|True|False)$",
    '"integer"': "^-?[0-9.e+]+$",
    '"number"': "^[0-9.e+-]+$",
    '"float16"': r"^(torch\.)?(b?f(p|loat)?(16|32)?|half)$",
    '"o1"': "^O[0-3]$",
}
_REFUSED_TYPES = {f"optimizer.type: {kind}": advice for kind, advice in REFUSED_OPTIMIZERS.items()}


def reference_page() -> str:
    parts = [
        "# Config reference",
        "Every key that Shardwise knows. [config.md](config.md) explains how a config is read. "
        "`python -m shardwise.config.reference docs` writes this page from the schema.",
        "## Honoured keys",
        _block_table(Config),
    ]
    for name, field in FIELDS.items():
        if block := block_of(field):
            parts += [f"### `{name}`", str(field.description), _block_table(block)]
        if name in ARGUMENTS:
            rows = [
                (kind, ", ".join(f"`{key}`{' (required)' * required}" for key, required in arguments.items()))
                for kind, arguments in ARGUMENTS[name].items()
            ]
            parts.append(_table(("Type", "Arguments"), rows))
    parts += [
        '## "auto"',
        "A value in `initialize(auto=...)` comes first. Any key that is not listed needs one.",
        _grouped("Otherwise from", SOURCES),
        "## Old spellings",
        _grouped("Read as", {old: f"`{new}`" for old, new in (RENAMED | OLD_OFFLOAD).items()}),
        "## Hints with no effect",
        _grouped("Why", HINTS),
        "## Unsupported, with a notice",
        "Training is right without these.",
        _grouped("Instead", DONE_WITHOUT),
        "## Unsupported, and refused",
        "Switched off, they are accepted.",
        _grouped("Instead", REFUSED | _REFUSED_TYPES),
    ]
    return "\n\n".join(parts) + "\n"


def json_schema() -> str:
    """For editors, which should point out what `check` warns of. It knows the usual spellings of values only."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Shardwise config"}
    return json.dumps(schema | _block_schema(""), indent=1) + "\n"


def count_sentence(folder: Path) -> str:
    verdicts = [not review_config(read_config(path)).errors for path in folder.glob("*.json")]
    train, refused = verdicts.count(True), verdicts.count(False)
    return f"Of {len(verdicts)} configs from public repositories, {train} train and {refused} are refused"


def _block_table(block: type[Block]) -> str:
    rows = []
    for key, field in block.model_fields.items():
        if not block_of(field):
            default = "required" if field.is_required() else f"`{json.dumps(_default(field))}`"
            rows.append((f"`{key}`", _in_words(_value_schema(field)), default, str(field.description)))
    return _table(("Key", "Value", "Default", "Meaning"), rows)


def _grouped(heading: str, texts: Mapping[str, str]) -> str:
    keys: dict[str, list[str]] = {}
    for key, text in texts.items():
        keys.setdefault(text, []).append(f"`{key}`")
    return _table(("Key", heading), [(", ".join(names), text) for text, names in keys.items()])


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))


def _default(field: FieldInfo) -> Any:
    return field.get_default(call_default_factory=True)


def _value_schema(field: FieldInfo) -> dict[str, Any]:
    return TypeAdapter(field.rebuild_annotation()).json_schema()


def _in_words(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_in_words(part) for part in schema["anyOf"] if part.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{value}`" for value in schema.get("enum", [schema.get("const")]))
    return str(_TYPE_WORDS.get(schema["type"], schema["type"]))


def _block_schema(prefix: str) -> dict[str, Any]:
    def here(names: Iterable[str]) -> list[str]:
        return [name for name in names if name.rpartition(".")[0] == prefix.rstrip(".")]

    properties: dict[str, Any] = {}
    for name in here(FIELDS):
        field = FIELDS[name]
        if block_of(field):
            choices = [_block_schema(f"{name}."), {"type": "boolean" if name == "zero_optimization" else "null"}]
            properties[name] = {"description": field.description, "anyOf": choices}
            continue
        choices = [_value_schema(field), {"const": "auto"}]
        for spelling, written in _TEXT_FORMS.items():
            choices += [{"type": "string", "pattern": written}] if spelling in json.dumps(choices[0]) else []
        properties[name] = {"description": field.description, "anyOf": choices}
        if name.endswith(".type"):
            properties[name]["examples"] = list(ARGUMENTS[prefix.rstrip(".")])
        elif not field.is_required():
            properties[name]["default"] = _default(field)
    for title, texts in (("No effect", HINTS), ("Left out", DONE_WITHOUT), ("Refused if on", REFUSED)):
        properties |= {name: {"description": f"{title}: {texts[name]}."} for name in here(texts)}
    for name in here(old := RENAMED | OLD_OFFLOAD):
        properties[name] = {"description": f"Read as {old[name]}.", "deprecated": True}
    return {
        "type": "object",
        "properties": {name.removeprefix(prefix): schema for name, schema in properties.items()},
        "patternProperties": {r"^(_|#|//|\$|[Cc]omment)|[Cc]omments?$": {}},
        "additionalProperties": False,
    }


def main(docs: str, real_configs: str | None = None) -> None:
    Path(docs, "config-reference.md").write_text(reference_page())
    Path(docs, "config.schema.json").write_text(json_schema())
    if real_configs:
        page = Path(docs, "config.md")
        page.write_text(re.sub(r"Of \d+ configs .*? are refused", count_sentence(Path(real_configs)), page.read_text()))


if __name__ == "__main__":
    main(*sys.argv[1:])
