"""Which columns hold the text and the label."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

_USUAL_TEXT = ("text", "sentence")
_USUAL_LABEL = ("label", "labels")


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(frozen=True)
class Columns:
    """What is left out is looked for under its usual names."""

    texts: tuple[str, ...] = ()
    label: str | None = None

    @property
    def names(self) -> list[str]:
        return [*self.texts, self.label] if self.label else list(self.texts)

    def found_in(self, header: Sequence[str]) -> "Columns | None":
        """The same columns, as this header spells them."""
        label = _find([self.label] if self.label else _USUAL_LABEL, header)
        texts = [_find([name], header) for name in self.texts] or [_find(_USUAL_TEXT, header)]
        if None in texts or (self.label and not label):
            return None
        return Columns(tuple(filter(None, texts)), None if label in texts and not self.label else label)

    def complaint(self, header: Sequence[str]) -> str:
        missing = [repr(name) for name in self.names if not _find([name], header)]
        cause = f"no column {' or '.join(missing)}" if missing else "no column 'text', so give --text-column"
        return f"there is {cause}; the columns are {', '.join(repr(name[:40]) for name in header[:20]) or 'none'}"


def _find(names: Sequence[str], header: Sequence[str]) -> str | None:
    for name in names:
        if name in header:
            return name
        for candidate in header:
            if plain_name(candidate) == plain_name(name):
                return candidate
    return None
