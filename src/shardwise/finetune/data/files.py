"""The examples in one file or data set."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError
from shardwise.finetune.data import tables
from shardwise.finetune.data.columns import ANY_FORMAT, Columns, plain_name
from shardwise.finetune.data.dialogues import BadRow, is_learnt, is_missing, read_dialogue
from shardwise.finetune.data.lines import LONGEST_ROW, TOO_LONG, Lines
from shardwise.finetune.data.records import Records, Rows, dataset_records, json_records, parquet_records
from shardwise.finetune.data.sources import NamedDataset

_TABLES = (".csv", ".tsv", ".tab")
_JSON = (".jsonl", ".ndjson", ".json")
_TEXT = (".txt", ".text", ".md", ".rst", "")
# Spreadsheets and pandas write 1 as 1.0 or 1,00. Three zeros could be a thousand.
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,](?:0{1,2}|0{4,})")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE][+-]\d\d?")

Example = tuple[list[str], str | None]
"""Texts and a label. A dialogue's texts are its JSON and the place that it came from."""


class DataFile:
    """Iterate once, for each example, and then ask for the `count` and the `notes`."""

    def __init__(self, source: Path | NamedDataset, wanted: Columns, *, labelled: bool = True) -> None:
        self.name = str(source)
        self.count = 0
        self._wanted = wanted
        self._labelled = labelled
        self._unit = "line"
        self._remarks: list[str] = []
        self._skipped: Counter[str] = Counter()
        self._first_skipped: dict[str, int] = {}
        if isinstance(source, NamedDataset):
            self._rows = self._record_rows(dataset_records(source.name, source.dataset))
        elif (suffix := Path(source.name.lower().removesuffix(".gz")).suffix) == ".parquet":
            self._rows = self._record_rows(parquet_records(source))
        else:
            self._rows = self._line_rows(Lines(source), suffix)

    def __iter__(self) -> Iterator[Example]:
        for number, row in self._rows:
            if not row:
                self._skip(number, "blank")
            elif example := (self._dialogue if self.columns.dialogue else self._texts_and_label)(number, row):
                if sum(map(len, example[0])) > LONGEST_ROW:
                    raise self._error(number, TOO_LONG)
                self.count += 1
                yield example
        if not self.count:
            raise ConfigError("; ".join([f"{self.name} holds no examples", *self.notes()]))

    def notes(self) -> list[str]:
        return self._remarks + [
            f"skipped {count} row(s) {reason} (first: {self._unit} {self._first_skipped[reason]})"
            for reason, count in self._skipped.items()
        ]

    def _line_rows(self, lines: Lines, suffix: str) -> Rows:
        if lines.encoding == "cp1252":
            self._remarks.append("not UTF-8, so read as cp1252")
        if suffix in _JSON:
            return self._record_rows(json_records(lines))
        if suffix in _TABLES or (suffix in _TEXT and _is_table(lines, self._wanted)):
            header = tables.find_header(lines, self._wanted)
            self.columns = self._choose(header.names, header.line)
            return self._table_rows(lines, header)
        if suffix in _TEXT:
            self.columns = Columns(("text",))
            return ((number, {"text": line.rstrip()} if line.strip() else {}) for number, line in lines)
        raise ConfigError(f"{self.name}: cannot tell the format; name it .csv, .tsv, .jsonl, .json, .parquet or .txt")

    def _record_rows(self, records: Records) -> Rows:
        self._unit = records.unit
        self.columns = self._choose(records.names, 1)
        return records.rows

    def _values(self, row: dict[str, Any]) -> dict[str, Any]:
        if all(name in row for name in self.columns.names):
            return {name: row[name] for name in self.columns.names}
        plain = {plain_name(key): value for key, value in row.items()}
        return {name: plain.get(plain_name(name)) for name in self.columns.names}

    def _texts_and_label(self, number: int, row: dict[str, Any]) -> Example | None:
        cells = {name: self._text(number, name, value) for name, value in self._values(row).items()}
        if empty := [name for name, cell in cells.items() if not cell.strip()]:
            self._skip(number, f"with nothing in {empty[0]!r}")
            return None
        label = self.columns.label
        return [cells[name] for name in self.columns.texts], _label(cells[label]) if label else None

    def _dialogue(self, number: int, row: dict[str, Any]) -> Example | None:
        if empty := [name for name, value in self._values(row).items() if is_missing(value)]:
            self._skip(number, f"with nothing in {empty[0]!r}")
            return None
        try:
            dialogue = read_dialogue(row, self.columns)
        except BadRow as error:
            raise self._error(number, str(error)) from None
        if not any(is_learnt(dialogue["messages"], index) for index in range(len(dialogue["messages"]))):
            self._skip(number, "with no answer to learn")
            return None
        text = self._text(number, self.columns.texts[0], json.dumps(dialogue, ensure_ascii=False, default=str))
        return [text, self._place(number).encode(errors="replace").decode()], None

    def _place(self, number: int) -> str:
        return f"{self.name}, {self._unit} {number}"

    def _error(self, number: int, cause: str) -> ConfigError:
        return ConfigError(f"{self._place(number)}: {cause}")

    def _skip(self, line: int, reason: str) -> None:
        self._skipped[reason] += 1
        self._first_skipped.setdefault(reason, line)

    def _choose(self, names: list[str], line: int) -> Columns:
        if not names:
            raise ConfigError(f"{self.name} holds no examples")
        found = self._wanted.found_in(names)
        if found is None:
            raise self._error(line, self._wanted.complaint(names))
        if found.dialogue:
            self._remarks.append(f"read as {found.dialogue}")
        elif not self._wanted.names and (other := Columns(dialogue=ANY_FORMAT).found_in(names)):
            self._remarks.append(f"using {found.texts[0]!r}; to learn only the answers, give --format {other.dialogue}")
        found = found if self._labelled else Columns(found.texts, dialogue=found.dialogue)
        for name in found.names:
            if names.count(name) > 1:
                raise self._error(line, f"two columns are named {name!r}")
            if found.names.count(name) > 1:
                raise ConfigError(f"the column {name!r} is asked for twice")
        return found

    def _table_rows(self, lines: Lines, header: tables.Header) -> Rows:
        places = [header.names.index(name) for name in self.columns.names]
        width = max(place for place, name in enumerate(header.names) if name) + 1
        cut_by_line_break = {place + 1 for place in places[: len(self.columns.texts)] if place + 1 < width}
        # Empty cells at a row's end may be padding, or what a delimiter in the text pushed there. Padding is even.
        may_hide_a_shift = max(places) < width - 1
        first_line_of: dict[int, int] = {}

        def misshapen(line: int, count: int) -> ConfigError:
            cause = f"{count} cell(s), where the header has {width}"
            return self._error(line, f"{cause}; a text with {header.delimiter!r} or a line break needs quotes")

        for line in range(1, header.line):
            self._skip(line, "above the header")
        for line, cells in tables.rows(lines, header):
            cells = [cell.strip() for cell in cells]
            if not any(cells):
                yield line, {}
            elif cells == header.names:
                self._skip(line, "repeating the header")
            elif len(cells) <= max(places) or any(cells[width:]) or len(cells) in cut_by_line_break:
                raise misshapen(line, len(cells))
            else:
                first_line_of.setdefault(len(cells), line)
                if may_hide_a_shift and len(first_line_of) > 1 and (most := max(first_line_of)) > len(header.names):
                    raise misshapen(first_line_of[most], most)
                yield line, dict(zip(header.names, cells, strict=False))

    def _text(self, line: int, column: str, value: Any) -> str:
        if isinstance(value, list | dict | bytes):
            raise self._error(line, f"{column!r} must be text or a number, not a {type(value).__name__}")
        text = "" if value is None or value != value else str(value)  # pandas writes a missing value as NaN
        try:
            text.encode()
        except UnicodeError:
            raise self._error(line, f"{column!r} holds half of a \\u surrogate pair") from None
        return text


def _is_table(lines: Lines, wanted: Columns) -> bool:
    """Excel names its tab-separated files .txt."""
    if wanted.label or wanted.dialogue or len(wanted.texts) > 1:
        return True
    for header in (tables.find_header(lines, wanted, "\t"), tables.find_header(lines, wanted)):
        found = wanted.found_in(header.names)
        if found and (found.label or header.delimiter == "\t"):  # prose can have "text" between two commas
            return True
    return False


def _label(cell: str) -> str:
    label = " ".join(unicodedata.normalize("NFKC", cell).split())
    if whole := _WHOLE_NUMBER.fullmatch(label):
        return whole[1]
    if _SCIENTIFIC.fullmatch(label) and float(label).is_integer():
        return str(int(float(label)))
    return label.lower() if label.lower() in ("true", "false") else label
