"""Read a text file line by line, in whichever encoding it was saved."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from shardwise.errors import ConfigError

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # how surrogateescape keeps a byte that it cannot decode


class Lines:
    """Can be iterated many times. Gives each line's number and its text, without the line ending."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            cause = "it is not a regular file" if path.exists() else "there is no such file"
            raise ConfigError(f"cannot read {path}: {cause}")
        try:
            with path.open("rb") as file:
                start = file.read(4)
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        for signature, kind in _NOT_TEXT.items():
            if start.startswith(signature):
                raise ConfigError(f"{path} is {kind}; save it as CSV, TSV, JSON Lines or text")
        self.encoding: str = json.detect_encoding(start)
        if self.encoding == "utf-8" and self._is_cp1252():
            self.encoding = "cp1252"

    def __iter__(self) -> Iterator[tuple[int, str]]:
        number = 0
        with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            try:
                for number, line in enumerate(file, 1):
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
        with self.path.open(encoding="utf-8", errors="surrogateescape") as file:
            while piece := file.read(1 << 20):
                if not piece.isascii():
                    broken = len(_UNDECODED.findall(piece))
                    undecoded += broken
                    decoded += len(piece) - len(piece.encode("ascii", "ignore")) - broken
        return undecoded > 100 * decoded  # two cp1252 characters can spell a UTF-8 one by chance
