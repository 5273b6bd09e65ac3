"""Call the optional libraries, so that their absence and their failures read as the user's errors."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from shardwise.errors import ConfigError, ShardwiseError


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f'{purpose} needs {error.name}: pip install "shardwise[hf]"') from None


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except ShardwiseError:
        raise
    except Exception as error:  # transformers, tokenizers, Arrow and the hub client share no base class
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ConfigError(f"{what}: {cause}") from None
