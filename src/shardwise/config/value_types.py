"""The kinds of value that keys take, in the spellings that people use."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

_DTYPE_SPELLINGS = {
    **dict.fromkeys(["fp32", "float32", "float"], "float32"),
    **dict.fromkeys(["fp16", "float16", "half"], "float16"),
    **dict.fromkeys(["bf16", "bfp16", "bfloat16"], "bfloat16"),
}
_LARGEST = 2**63


def _dtype_name(value: object) -> object:
    return _DTYPE_SPELLINGS.get(str(value).strip().lower().removeprefix("torch."), value)


def _number(value: Any) -> Any:
    """Reads "5e8" as well as "8". A boolean where a number belongs is a mistake."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    try:
        return value if isinstance(value, int) and abs(value) <= _LARGEST else float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("must be a number") from None


def _rounded(value: Any) -> int:
    if not abs(number := _number(value)) < float("inf"):
        raise ValueError("must be a finite number")
    return min(round(float(number)), _LARGEST)


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _usable_path(value: str) -> str:
    if re.search("[\x00-\x1f\x7f-\x9f]", value):
        raise ValueError("has a control character; write a backslash as \\\\ or /")
    return value


AS_NUMBER = BeforeValidator(_number)
ANY_CASE = BeforeValidator(_word)

Flag = Annotated[bool, ANY_CASE]
Whole = Annotated[int, AS_NUMBER]
Count = Annotated[int, Field(ge=0), AS_NUMBER]
PositiveCount = Annotated[int, Field(gt=0), AS_NUMBER]
Number = Annotated[float, Field(allow_inf_nan=False), AS_NUMBER]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), AS_NUMBER]
PositiveAmount = Annotated[float, Field(gt=0, allow_inf_nan=False), AS_NUMBER]
AmountOrInfinity = Annotated[float, Field(ge=0), AS_NUMBER]
# "auto" formulas give fractions, such as 0.9 x hidden size squared.
ElementCount = Annotated[int, Field(ge=0), BeforeValidator(_rounded), WithJsonSchema({"type": "number", "minimum": 0})]
DtypeName = Annotated[Literal["float32", "float16", "bfloat16"], BeforeValidator(_dtype_name)]
HalfName = Annotated[Literal["float16", "bfloat16"], BeforeValidator(_dtype_name)]
PathName = Annotated[str, BeforeValidator(_path), AfterValidator(_usable_path)]
