"""Containers whose rows name their own columns: JSON, Parquet and the data sets of `datasets`."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError
from shardwise.finetune.data.lines import Lines, open_bytes
from shardwise.finetune.libraries import failing_as, require

_RECORDS_SEARCHED_FOR_KEYS = 100
_ROWS_IN_MEMORY = 256

Rows = Iterator[tuple[int, dict[str, Any]]]
"""Each row's number, from 1, and its values. A blank row has none."""


@dataclass(frozen=True)
class Records:
    unit: str
    """What the numbers count."""
    names: list[str]
    rows: Rows


def json_records(lines: Lines) -> Records:
    unit, rows = ("item", _array_items(lines)) if lines.first_character() == "[" else ("line", _json_lines(lines))
    first = list(itertools.islice(rows, _RECORDS_SEARCHED_FOR_KEYS))
    return Records(unit, list({key: None for _, record in first for key in record}), itertools.chain(first, rows))


def parquet_records(path: Path) -> Records:
    parquet = require("pyarrow.parquet", "Parquet")

    def rows() -> Iterator[dict[str, Any]]:
        with open_bytes(path) as file:
            for batch in parquet.ParquetFile(file).iter_batches(_ROWS_IN_MEMORY):
                yield from batch.to_pylist()

    with failing_as(f"cannot read {path}"), open_bytes(path) as file:
        return Records("row", parquet.read_schema(file).names, _arrow_rows(str(path), rows()))


def dataset_records(name: str, dataset: Any) -> Records:
    """Classes are given by name, as the data set stores only their numbers."""
    classes = {
        column: dict(enumerate(kind.names)) for column, kind in dataset.features.items() if hasattr(kind, "names")
    }
    rows = (row | {column: names.get(row[column]) for column, names in classes.items()} for row in dataset)
    return Records("row", dataset.column_names, _arrow_rows(name, rows))


def _arrow_rows(name: str, rows: Iterator[dict[str, Any]]) -> Rows:
    with failing_as(f"cannot read {name}"):
        for number, row in enumerate(rows, 1):
            yield number, {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others in its column, which a template would write out."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _json_lines(lines: Lines) -> Rows:
    for number, line in lines:
        record = _parse(line, lines, number, "each line must be one whole object") if line.strip() else {}
        if not isinstance(record, dict):
            raise lines.error(number, 'each line must be one object, such as {"text": "..."}')
        yield number, record


def _array_items(lines: Lines) -> Rows:
    text = "\n".join(line for _, line in lines.of_any_length())
    for number, record in enumerate(_parse(text, lines, 1, "the file must be one array, or one object a line"), 1):
        if not isinstance(record, dict):
            raise ConfigError(f'{lines.path}, item {number}: each item must be one object, such as {{"text": "..."}}')
        yield number, record


def _parse(text: str, lines: Lines, first_line: int, advice: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"not JSON ({error.msg}, at column {error.colno}); {advice}"
        raise lines.error(first_line + error.lineno - 1, cause) from None
    except (ValueError, RecursionError):
        raise lines.error(first_line, f"not JSON (too deep or too long); {advice}") from None
