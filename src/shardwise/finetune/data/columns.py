"""Which columns hold the text and the label, or the dialogue."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

_USUAL_TEXT = ("text", "sentence")
_USUAL_LABEL = ("label", "labels")
_LONGEST_NAME = 200

ANY_FORMAT = "any"
DIALOGUE_FORMATS: dict[str, list[tuple[str, ...]]] = {
    "messages": [("messages",)],
    "sharegpt": [("conversations", "conversation")],
    "alpaca": [("instruction",), ("output", "response")],
    "prompt-completion": [("prompt",), ("completion", "response")],
}
"""The columns that each format needs, by the names that each goes under."""


def plain_name(name: str) -> str:
    if len(name) > _LONGEST_NAME:  # prose, which was tried as a header
        return name
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(frozen=True)
class Columns:
    """What is left out is looked for under its usual names."""

    texts: tuple[str, ...] = ()
    label: str | None = None
    dialogue: str | None = None
    """One of `DIALOGUE_FORMATS`, whose columns `texts` then are, or `ANY_FORMAT`."""

    @property
    def names(self) -> list[str]:
        return [*self.texts, self.label] if self.label else list(self.texts)

    def found_in(self, header: Sequence[str]) -> "Columns | None":
        """The same columns, as this header spells them."""
        if self.dialogue:
            return self._dialogue_in(header)
        label = _find([self.label] if self.label else _USUAL_LABEL, header)
        texts = [_find([name], header) for name in self.texts] or [_find(_USUAL_TEXT, header)]
        if None in texts and not self.names and not label:  # a label may mark the answers that are not to be learnt
            return self._dialogue_in(header)
        if None in texts or (self.label and not label):
            return None
        return Columns(tuple(filter(None, texts)), None if label in texts and not self.label else label)

    def complaint(self, header: Sequence[str]) -> str:
        listing = f"the columns are {', '.join(repr(name[:40]) for name in header[:20]) or 'none'}"
        needs = ", or ".join(" and ".join(repr(names[0]) for names in needed) for needed in self._formats().values())
        if self.dialogue:
            return f"dialogues need {needs}; {listing}"
        if missing := [repr(name) for name in self.names if not _find([name], header)]:
            return f"there is no column {' or '.join(missing)}; {listing}"
        cause = f"there is no column 'text', so give --text-column; {listing}"
        if found := self._dialogue_in(header):
            return f"{cause}. To learn every row as a dialogue, whatever its label, give --format {found.dialogue}"
        return f"{cause}. Dialogues need {needs}"

    def _formats(self) -> dict[str, list[tuple[str, ...]]]:
        return {name: needed for name, needed in DIALOGUE_FORMATS.items() if self.dialogue in (name, ANY_FORMAT, None)}

    def _dialogue_in(self, header: Sequence[str]) -> "Columns | None":
        for name, needed in self._formats().items():
            if all(found := [_find(names, header) for names in needed]):
                return Columns(tuple(filter(None, found)), dialogue=name)
        return None


def _find(names: Sequence[str], header: Sequence[str]) -> str | None:
    for name in names:
        if name in header:
            return name
        plain = plain_name(name)
        for candidate in header:
            if plain_name(candidate) == plain:
                return candidate
    return None
