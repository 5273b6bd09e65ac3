"""The texts and label of each row of a CSV, TSV, JSON Lines or text file."""

import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError
from shardwise.finetune.data import tables
from shardwise.finetune.data.columns import Columns, plain_name
from shardwise.finetune.data.lines import Lines

_TABLES = (".csv", ".tsv", ".tab")
_JSON = (".jsonl", ".ndjson", ".json")
_TEXT = (".txt", ".text", ".md", ".rst", "")
_RECORDS_SEARCHED_FOR_KEYS = 100
# Spreadsheets and pandas write 1 as 1.0 or 1,00. Three zeros could be a thousand.
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,](?:0{1,2}|0{4,})")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE][+-]\d\d?")

Rows = Iterator[tuple[int, Sequence[Any]]]
"""Each row's line and its values in the wanted columns. A blank row has none."""


class DataFile:
    """Iterate once, for each example's texts and label, and then ask for the `notes`."""

    def __init__(self, path: Path, wanted: Columns, *, labelled: bool = True) -> None:
        self.path = path
        self._lines = Lines(path)
        self._labelled = labelled
        self._skipped: Counter[str] = Counter()
        self._first_skipped: dict[str, int] = {}
        suffix = path.suffix.lower()
        if suffix in _JSON:
            records = itertools.islice(self._records(), _RECORDS_SEARCHED_FOR_KEYS)
            self.columns = self._choose(wanted, list({key: None for _, record in records for key in record}), 1)
            self._rows = self._json_rows()
        elif suffix in _TABLES or (suffix in _TEXT and self._is_table(wanted)):
            header = tables.find_header(self._lines, wanted)
            self.columns = self._choose(wanted, header.names, header.line)
            self._rows = self._table_rows(header)
        elif suffix in _TEXT:
            self.columns = Columns(("text",))
            self._rows = ((number, [line.rstrip()] if line.strip() else []) for number, line in self._lines)
        else:
            raise ConfigError(f"{path}: cannot tell the format; name the file .csv, .tsv, .jsonl or .txt")

    def __iter__(self) -> Iterator[tuple[list[str], str | None]]:
        count = 0
        for line, values in self._rows:
            if not values:
                self._skip(line, "blank")
                continue
            cells = {name: self._text(line, name, v) for name, v in zip(self.columns.names, values, strict=True)}
            if empty := [name for name, cell in cells.items() if not cell.strip()]:
                self._skip(line, f"with nothing in {empty[0]!r}")
                continue
            count += 1
            label = self.columns.label
            yield [cells[name] for name in self.columns.texts], _label(cells[label]) if label else None
        if not count:
            raise ConfigError("; ".join([f"{self.path} holds no examples", *self.notes()]))

    def notes(self) -> list[str]:
        notes = [
            f"skipped {count} row(s) {reason} (first: line {self._first_skipped[reason]})"
            for reason, count in self._skipped.items()
        ]
        return ["not UTF-8, so read as cp1252", *notes] if self._lines.encoding == "cp1252" else notes

    def _skip(self, line: int, reason: str) -> None:
        self._skipped[reason] += 1
        self._first_skipped.setdefault(reason, line)

    def _is_table(self, wanted: Columns) -> bool:
        """Excel names its tab-separated files .txt."""
        if wanted.label or len(wanted.texts) > 1:
            return True
        for header in (tables.find_header(self._lines, wanted, "\t"), tables.find_header(self._lines, wanted)):
            found = wanted.found_in(header.names)
            if found and (found.label or header.delimiter == "\t"):  # prose can have "text" between two commas
                return True
        return False

    def _choose(self, wanted: Columns, names: list[str], line: int) -> Columns:
        if not names:
            raise ConfigError(f"{self.path} holds no examples")
        found = wanted.found_in(names)
        if found is None:
            raise self._lines.error(line, wanted.complaint(names))
        found = found if self._labelled else Columns(found.texts)
        for name in found.names:
            if names.count(name) > 1:
                raise self._lines.error(line, f"two columns are named {name!r}")
            if found.names.count(name) > 1:
                raise ConfigError(f"the column {name!r} is asked for twice")
        return found

    def _table_rows(self, header: tables.Header) -> Rows:
        places = [header.names.index(name) for name in self.columns.names]
        width = max(place for place, name in enumerate(header.names) if name) + 1
        cut_by_line_break = {place + 1 for place in places[: len(self.columns.texts)] if place + 1 < width}
        # Empty cells at a row's end may be padding, or what a delimiter in the text pushed there. Padding is even.
        may_hide_a_shift = max(places) < width - 1
        first_line_of: dict[int, int] = {}

        def misshapen(line: int, count: int) -> ConfigError:
            cause = f"{count} cell(s), where the header has {width}"
            return self._lines.error(line, f"{cause}; a text with {header.delimiter!r} or a line break needs quotes")

        for line in range(1, header.line):
            self._skip(line, "above the header")
        for line, cells in tables.rows(self._lines, header):
            cells = [cell.strip() for cell in cells]
            if not any(cells):
                yield line, []
            elif cells == header.names:
                self._skip(line, "repeating the header")
            elif len(cells) <= max(places) or any(cells[width:]) or len(cells) in cut_by_line_break:
                raise misshapen(line, len(cells))
            else:
                first_line_of.setdefault(len(cells), line)
                if may_hide_a_shift and len(first_line_of) > 1 and (most := max(first_line_of)) > len(header.names):
                    raise misshapen(first_line_of[most], most)
                yield line, [cells[place] for place in places]

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in self._lines:
            try:
                record = json.loads(line) if line.strip() else {}
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too deep or too long")
                raise self._lines.error(number, f"not JSON ({cause}); each line must be one whole object") from None
            if not isinstance(record, dict):
                raise self._lines.error(number, 'each line must be one object, such as {"text": "..."}')
            yield number, record

    def _json_rows(self) -> Rows:
        for line, record in self._records():
            if all(name in record for name in self.columns.names):
                yield line, [record[name] for name in self.columns.names]
            else:
                plain = {plain_name(key): value for key, value in record.items()}
                yield line, [plain.get(plain_name(name)) for name in self.columns.names] if record else []

    def _text(self, line: int, column: str, value: Any) -> str:
        if isinstance(value, list | dict):
            raise self._lines.error(line, f"{column!r} must be text or a number, not a {type(value).__name__}")
        text = "" if value is None or value != value else str(value)  # pandas writes a missing value as NaN
        try:
            text.encode()
        except UnicodeError:
            raise self._lines.error(line, f"{column!r} holds half of a \\u surrogate pair") from None
        return text


def _label(cell: str) -> str:
    label = " ".join(unicodedata.normalize("NFKC", cell).split())
    if whole := _WHOLE_NUMBER.fullmatch(label):
        return whole[1]
    if _SCIENTIFIC.fullmatch(label) and float(label).is_integer():
        return str(int(float(label)))
    return label.lower() if label.lower() in ("true", "false") else label
