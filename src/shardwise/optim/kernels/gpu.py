"""Launches the Triton kernels: one for all the tensors that have the same dtypes. The host never waits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl

from shardwise.offload.pipeline import Operands
from shardwise.optim.algorithms import AdagradScalars, AdamScalars, LionScalars, Scalars, SgdScalars
from shardwise.optim.kernels import gpu_programs as programs

_RULES = {AdamScalars: "Adam", AdagradScalars: "Adagrad", SgdScalars: "SGD", LionScalars: "Lion"}
_FORMATS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.int16, None: None}


def sum_of_squares(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    device, sums = tensors[0].device, []
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        count, aligned, tables = _tables([[tensor] for tensor in tensors if tensor.dtype == dtype], device)
        sums.append(torch.empty(count, dtype=torch.float64, device=device))
        if count:
            with torch.cuda.device(device):
                programs.sum_of_squares[(count,)](*tables, sums[-1], _FORMATS[dtype], aligned)
    return torch.cat(sums).sum()


def update(jobs: Sequence[tuple[Scalars, Operands]], *, adopts_edits: bool) -> None:
    """All jobs are of one algorithm, and on one device."""
    alike: dict[tuple[torch.dtype | None, ...], list[tuple[Scalars, Operands]]] = {}
    for job in jobs:
        alike.setdefault(tuple([None if tensor is None else tensor.dtype for tensor in job[1]]), []).append(job)
    for dtypes, members in alike.items():
        first, rule = members[0][1][0], _RULES[type(members[0][0])]
        assert first is not None
        count, aligned, tables = _tables([operands for _, operands in members], first.device)
        scalars = np.zeros((len(members), programs.SCALARS.value), dtype=np.float32)
        scalars[:, : len(members[0][0])] = [values for values, _ in members]
        formats = [_FORMATS[dtype] for dtype in dtypes]
        with torch.cuda.device(first.device):
            programs.update[(count,)](*tables, _upload(scalars, first.device), rule, *formats, adopts_edits, aligned)


def _tables(rows: Sequence[Operands], device: torch.device) -> tuple[int, bool, list[torch.Tensor]]:
    """The number of programs, whether every address allows wide loads, and the tables that `gpu_programs` explains."""
    addresses = np.array([[0 if tensor is None else tensor.data_ptr() for tensor in row] for row in rows], np.int64)
    sizes = np.array([_size(row) for row in rows], np.int64)
    counts = -(-sizes // programs.SPAN.value)
    table = np.column_stack([sizes, np.cumsum(counts) - counts, addresses])
    owners = np.repeat(np.arange(len(rows), dtype=np.int32), counts)
    aligned = not (addresses[sizes > 0] % 16).any()
    return len(owners), aligned, [_upload(owners, device), _upload(table, device)]


def _size(operands: Operands) -> int:
    # The kernels see only addresses.
    ((size, is_contiguous),) = {(each.numel(), each.is_contiguous()) for each in operands if each is not None}
    assert is_contiguous
    return size


def _upload(array: np.ndarray[Any, Any], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)
