"""Python values as JSON, with their tensors kept aside. Only what has no other form is pickled."""

import argparse
import collections
import hashlib
import math
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardwise.checkpoint.tensor_files import dense_on_cpu, memory_of
from shardwise.errors import CheckpointError

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": collections.OrderedDict, "counter": collections.Counter}
_TEXTS: dict[str, Any] = {"path": type(Path()), "device": torch.device}
_SPARSE = {torch.sparse_coo: "coo", torch.sparse_csr: "csr", torch.sparse_csc: "csc"}
_TAGS = {kind: tag for table in (_COLLECTIONS, _MAPPINGS, _TEXTS) for tag, kind in table.items()}
_EXACT_AS_A_NUMBER = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"the checkpoint uses the dtype {name!r}, which torch {torch.__version__} lacks")
    return dtype


def bytes_as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def tensor_as_bytes(tensor: torch.Tensor) -> bytes:
    dense = dense_on_cpu(tensor)
    return memory_of(dense).tobytes()


def needs_opt_in(what: str, kind: str) -> CheckpointError:
    return CheckpointError(
        f"{what} holds a pickled {kind}, and unpickling can run any code; "
        "if you trust the checkpoint, pass allow_pickle=True to load_checkpoint"
    )


class Encoder:
    """In the result, a tensor is its place in `tensors`."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.pickled: list[str] = []

    def encode(self, value: Any) -> Any:
        kind = type(value)  # never isinstance: a subclass must come back as itself
        tag = _TAGS.get(kind)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return [self.encode(item) for item in value]
        if tag in _COLLECTIONS:
            return {tag: self.encode(list(value))}
        if tag in _MAPPINGS:
            return {tag: [self.encode(list(pair)) for pair in value.items()]}
        if tag in _TEXTS:
            return {tag: str(value)}
        if kind is argparse.Namespace:
            return {"namespace": self.encode(vars(value))}
        if kind is torch.dtype:
            return {"dtype": dtype_name(value)}
        if kind is bytes:
            return {"bytes": self._set_aside(bytes_as_tensor(value))}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
            shape = list(value.shape) if kind is np.ndarray else None
            return {"numpy": [value.dtype.str, shape, self._set_aside(bytes_as_tensor(value.tobytes()))]}
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
            if value.dim() == 0 and value.dtype in _EXACT_AS_A_NUMBER:
                return {"scalar": [dtype_name(value.dtype), self.encode(value.item())]}
            return {"tensor": self._set_aside(value.detach())}
        if isinstance(value, torch.Tensor) and value.layout in _SPARSE:
            entries = value.detach().to_sparse_coo().coalesce()
            places = [self._set_aside(part) for part in (entries.indices(), entries.values())]
            return {"sparse": [_SPARSE[value.layout], list(value.shape), *places]}
        self.pickled.append(f"{kind.__module__}.{kind.__qualname__}")
        try:
            return {"pickle": [self.pickled[-1], self._set_aside(bytes_as_tensor(pickle.dumps(value)))]}
        except Exception as error:
            raise CheckpointError(f"a {self.pickled[-1]} cannot be saved: {error}") from None

    def digest(self, text: bytes) -> str:
        """Of the value that was encoded as this text. Equal values give the same."""
        digest = hashlib.sha256(text)
        for tensor in map(dense_on_cpu, self.tensors):
            digest.update(f"{tensor.dtype}{tensor.shape}".encode())
            digest.update(memory_of(tensor))
        return digest.hexdigest()[:32]

    def _set_aside(self, tensor: torch.Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def decode(encoded: Any, tensor_at: Callable[[int], torch.Tensor], *, what: str, allow_pickle: bool) -> Any:
    def value_of(item: Any) -> Any:
        if isinstance(item, list):
            return [value_of(inner) for inner in item]
        if not isinstance(item, dict):
            return item
        ((tag, content),) = item.items()
        if tag in _COLLECTIONS or tag in _MAPPINGS:
            return (_COLLECTIONS.get(tag) or _fill(_MAPPINGS[tag]))(value_of(content))
        match tag, content:
            case (("path" | "device"), text):
                return _TEXTS[tag](text)
            case "float", text:
                return float(text)
            case "namespace", fields:
                return argparse.Namespace(**value_of(fields))
            case "dtype", name:
                return dtype_named(name)
            case "bytes", place:
                return tensor_as_bytes(tensor_at(place))
            case "numpy", [dtype, shape, place]:
                array = np.frombuffer(tensor_as_bytes(tensor_at(place)), dtype).copy()
                return array[0] if shape is None else array.reshape(shape)
            case "scalar", [dtype, number]:
                return torch.tensor(value_of(number), dtype=dtype_named(dtype), device="cpu")
            case "tensor", place:
                return tensor_at(place)
            case "sparse", [layout, shape, indices, values] if layout in _SPARSE.values():
                with torch.sparse.check_sparse_tensor_invariants():
                    entries = torch.sparse_coo_tensor(tensor_at(indices), tensor_at(values), shape)
                return entries.coalesce().to_sparse(layout=getattr(torch, f"sparse_{layout}"))
            case "pickle", [kind, place]:
                if not allow_pickle:
                    raise needs_opt_in(what, kind)
                return pickle.loads(tensor_as_bytes(tensor_at(place)))
        raise CheckpointError(f"{what} holds a value of the unknown kind {tag!r}")

    return value_of(encoded)


def _fill(mapping: Any) -> Callable[[Any], Any]:
    return lambda pairs: mapping(dict(pairs))
