"""Call the optional libraries, so that their absence and their failures read as the user's errors."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any

from shardwise.errors import ConfigError, ShardwiseError


def check_installed(package: str, purpose: str, extra: str = "hf") -> None:
    if importlib.util.find_spec(package) is None:
        raise ConfigError(f'{purpose} needs {package}: pip install "shardwise[{extra}]"')


def require(module: str, purpose: str) -> Any:
    check_installed(module.partition(".")[0], purpose)
    return importlib.import_module(module)


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except ShardwiseError:
        raise
    except Exception as error:  # transformers, tokenizers, Arrow and the hub client share no base class
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ConfigError(f"{what}: {cause}") from None
