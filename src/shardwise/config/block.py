"""What every JSON object of the schema is made from."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


def key(default: Any, meaning: str) -> Any:
    return Field(default, description=meaning)


class Block(BaseModel):
    """One JSON object of the config. Other keys than its fields are sorted out before it is built."""

    model_config = ConfigDict(extra="forbid", frozen=True)
