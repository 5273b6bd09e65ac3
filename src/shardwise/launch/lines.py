"""Read a file that has one entry on each line."""

from collections.abc import Iterator
from pathlib import Path

from shardwise.errors import ConfigError


def meaningful_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is neither empty nor a comment, after words that say where it is."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it in that encoding") from None
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if line and not line.startswith("#"):
            yield f"{path}, line {number}", line
