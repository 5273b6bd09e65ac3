"""Split CSV and TSV lines into cells."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shardwise.finetune.data.columns import Columns
from shardwise.finetune.data.lines import Lines

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is part of the text
_LINES_ABOVE_HEADER = 50
_LONGEST_HEADER = 100_000
_LINES_IN_TSV_CELL = 10_000
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]


def find_header(lines: Lines, wanted: Columns, delimiters: str = _DELIMITERS) -> Header:
    """The first line that has the columns, since a title may stand above it. Failing that, the likeliest."""
    headers = []
    for number, line in itertools.islice(lines, _LINES_ABOVE_HEADER):
        for delimiter in delimiters if len(line) <= _LONGEST_HEADER else "":
            names: list[str] = next(_reader([line], delimiter, strict=False), [])
            headers.append(Header(number, delimiter if len(names) > 1 else _NO_DELIMITER, [n.strip() for n in names]))
    fits = [(header, found) for header in headers if (found := wanted.found_in(header.names))]
    # One word may be a title. Two such columns are a header, even if a text further down looks like another.
    sure = (header for header, found in fits if found.label or (found.dialogue and len(found.texts) > 1))
    fitting = (header for header, found in sorted(fits, key=lambda fit: bool(fit[1].dialogue)))
    split = (header for header in headers if sum(map(bool, header.names)) > 1)
    filled = (header for header in headers if any(header.names))
    return next(itertools.chain(sure, fitting, split, filled), Header(1, _NO_DELIMITER, []))


def rows(lines: Lines, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row below the header, with the line that it starts on."""
    below = (line for number, line in lines if number > header.line)
    if header.delimiter == "\t":
        yield from _tsv_rows(below, header)
        return
    reader, number = _reader(below, header.delimiter), header.line + 1
    try:
        for cells in reader:
            yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error:
        raise lines.error(number, 'a quoted cell does not close properly; inside quotes, write " as ""') from None


def _reader(lines: Iterable[str], delimiter: str, *, strict: bool = True) -> "csv.Reader":  # type: ignore[name-defined]
    csv.field_size_limit(2**31 - 1)
    return csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _tsv_rows(lines: Iterator[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Some programs quote TSV cells and others do not, so a quote counts only where it makes a whole cell."""
    ahead: deque[str] = deque()
    number, width = header.line + 1, len(header.names)
    while True:
        ahead.extend(itertools.islice(lines, _LINES_IN_TSV_CELL - len(ahead)))
        if not ahead:
            return
        cells, length = ahead[0].split("\t"), 1
        opens = any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
        if opens and (quoted := _quoted_row(ahead, width)):
            cells, length = quoted
        else:
            cells = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
        yield number, cells
        number += length
        for _ in range(length):
            ahead.popleft()


def _quoted_row(ahead: deque[str], width: int) -> tuple[list[str], int] | None:
    """A row with tabs or line breaks in a cell. Not if its lines are whole rows, between two stray quotes."""
    first_two = itertools.islice((line for line in ahead if line.strip()), 2)
    if all(line.count("\t") == width - 1 for line in first_two):
        return None
    reader = _reader(ahead, "\t")
    try:
        cells = next(reader)
    except csv.Error:
        return None
    return (cells, reader.line_num) if len(cells) == width else None
