"""The classes that a model is trained to tell apart."""

import logging
import re
from collections import Counter
from collections.abc import Iterable

from shardwise.errors import ConfigError
from shardwise.finetune.data.store import Store

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "#value!", "#ref!", "#name?", "#div/0!")


def class_names(train: Store, evaluation: Store | None) -> list[str]:
    names = sorted(train.labels)
    if len(names) < 2:
        raise ConfigError(f"every training example has the label {names[0]!r}, and classifying needs two or more")
    if all(_NUMBER.fullmatch(name) for name in names):
        names.sort(key=float)
        if any("." in name for name in names):
            logger.warning("labels such as %s are taken as classes; there is no regression", _some(names))
    if len(names) > max(20, train.count // 2):
        logger.warning("%d labels for %d examples: is this the right label column?", len(names), train.count)
    if missing := [name for name in names if name.lower() in _MISSING]:
        logger.warning("these look like missing values, but are taken as classes: %s", _some(missing))
    spellings = Counter(map(_loosely, names))
    if alike := [name for name in names if spellings[_loosely(name)] > 1]:
        logger.warning("these are separate classes, though spelt much alike: %s", _some(sorted(alike, key=str.lower)))
    if evaluation and (unseen := {name: n for name, n in evaluation.labels.items() if name not in train.labels}):
        if len(unseen) == len(evaluation.labels):
            raise ConfigError(f"the evaluation labels ({_some(unseen)}) are none of those in training ({_some(names)})")
        logger.warning(
            "%d label(s) occur only in evaluation, and their %d example(s) count as wrong: %s",
            len(unseen),
            sum(unseen.values()),
            _some(unseen),
        )
    return names


def _loosely(name: str) -> str:
    return name.casefold().rstrip(".")


def _some(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:8]) + (f" and {len(shown) - 8} more" if len(shown) > 8 else "")
