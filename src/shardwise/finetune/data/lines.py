"""Read a text file line by line, gzipped or not, in whichever encoding it was saved."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError

LONGEST_ROW = 16_000_000
"""In characters. The tokenizer takes the whole of a text, however little of it is kept."""
TOO_LONG = f"over {LONGEST_ROW:,} characters, which is the limit for one line or example; split it"

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file, but is not named .parquet",
    b"\x1f\x8b": "compressed twice",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # how surrogateescape keeps a byte that it cannot decode


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Unpacks a gzipped file as it is read."""
    if not path.is_file():
        cause = "it is not a regular file" if path.exists() else "there is no such file"
        raise ConfigError(f"cannot read {path}: {cause}")
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ConfigError(f"cannot read {path}: it is damaged or cut short ({error})") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror or error}") from None


class Lines:
    """Can be iterated many times. Gives each line's number and its text, without the line ending."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_bytes(path) as file:
            start = file.read(4)
        for signature, kind in _NOT_TEXT.items():
            if start.startswith(signature):
                raise ConfigError(f"{path} is {kind}; save it as CSV, TSV, JSON Lines or text")
        self.encoding: str = json.detect_encoding(start)
        if self.encoding == "utf-8" and self._is_cp1252():
            self.encoding = "cp1252"

    def __iter__(self) -> Iterator[tuple[int, str]]:
        return self._read(LONGEST_ROW)

    def of_any_length(self) -> Iterator[tuple[int, str]]:
        return self._read(None)

    def first_character(self) -> str:
        """That is not white space."""
        with self._open(self.encoding, "replace") as file:
            return file.read(4096).lstrip()[:1]

    @contextlib.contextmanager
    def _open(self, encoding: str, errors: str = "surrogateescape") -> Iterator[io.TextIOWrapper]:
        with open_bytes(self.path) as file, io.TextIOWrapper(file, encoding, errors) as text:
            yield text

    def _read(self, limit: int | None) -> Iterator[tuple[int, str]]:
        number = 0
        with self._open(self.encoding) as file:
            try:
                for number, line in enumerate(iter(lambda: file.readline(limit + 1 if limit else -1), ""), 1):
                    if limit and len(line) > limit and not line.endswith("\n"):
                        raise self.error(number, TOO_LONG)
                    if "\0" in line:
                        raise self.error(number, "a NUL character; the file is damaged, or is not text")
                    if not line.isascii() and _UNDECODED.search(line):
                        raise self.error(number, f"this is not {self.encoding} text; save the file as UTF-8")
                    # Files joined end to end have a BOM in the middle, and DOS tools end one with Ctrl-Z.
                    yield number, line.removeprefix("\ufeff").rstrip("\n\x1a")
            except UnicodeError:
                raise self.error(number + 1, f"from here on the {self.encoding} text is damaged") from None

    def error(self, line: int, cause: str) -> ConfigError:
        return ConfigError(f"{self.path}, line {line}: {cause}")

    def _is_cp1252(self) -> bool:
        """Not if most of it is UTF-8: that is a damaged file, and all its accents would be garbled."""
        undecoded = decoded = 0
        with self._open("utf-8") as file:
            while piece := file.read(1 << 20):
                if not piece.isascii():
                    broken = len(_UNDECODED.findall(piece))
                    undecoded += broken
                    decoded += len(piece) - len(piece.encode("ascii", "ignore")) - broken
        return undecoded > 100 * decoded  # two cp1252 characters can spell a UTF-8 one by chance
