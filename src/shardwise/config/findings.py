"""What there is to say about a config's keys."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["error", "warning", "notice", "hint"]
"""A warning is a likely mistake, a notice a difference from DeepSpeed, and a hint a key with no effect here."""


@dataclass(frozen=True)
class Finding:
    level: Level
    key: str
    line: int | None
    message: str

    def __str__(self) -> str:
        place = f"{self.key} (line {self.line})" if self.line else self.key
        return printable(f"{place}: {self.message}" if place else self.message)


class Findings(list[Finding]):
    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int | None] = {}
        """Of every key seen, by dotted name. A dict has none."""

    def add(self, level: Level, key: str, message: str) -> None:
        self.append(Finding(level, key, self.lines.get(key), message))

    def at(self, *levels: Level) -> list[Finding]:
        return sorted((finding for finding in self if finding.level in levels), key=lambda found: found.line or 0)

    def fault_in(self, *keys: str) -> bool:
        """Whether an error concerns one of these keys, or a block around it."""
        return any(f"{key}.".startswith(f"{error.key}.") for error in self if error.level == "error" for key in keys)


def printable(text: str) -> str:
    """Users' text must not steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shown(value: object, width: int = 60) -> str:
    try:
        text = repr(value)
    except (ValueError, RecursionError):
        return "a value too large to show"
    return text if len(text) <= width else f"{text[: width - 4]}...{text[-1]}"
