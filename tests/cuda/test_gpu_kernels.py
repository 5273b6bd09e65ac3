"""The fused step's kernels for GPUs. On simulated ones, Triton's run in its interpreter."""

import math
import os
import subprocess
import sys

import pytest
import torch
from gpu_cases import like_twin, train
from gpus import needs_triton, on_gpus
from kernel_contract import DTYPES, REFERENCES, hold_to_the_contract
from torch import nn
from twin import config_for

from shardwise.offload.pipeline import OffloadPipeline
from shardwise.offload.stores import Store
from shardwise.optim import rules
from shardwise.optim.kernels.choice import kernels_for
from shardwise.optim.mapping import algorithm_of

pytestmark = pytest.mark.gpu


def _kernels():
    return kernels_for(torch.device("cuda", 0), frozenset(DTYPES))


def _contract(name, references):
    assert _kernels().__name__.endswith(name)
    for number, reference in enumerate(references):
        for dtype in DTYPES if reference == "adamw" else [DTYPES[number % 3]]:
            hold_to_the_contract(reference, dtype, "cuda", lengths=(0, 1, 7, 1100))


@needs_triton
def test_triton_s_kernels_hold_to_the_contract():
    on_gpus(1, _contract, "gpu", list(REFERENCES), interpret_triton=True)


def _without_triton():
    sys.modules["shardwise.optim.kernels.gpu"] = None
    _contract("foreach", ["adam", "adam-l2", "adamw"])


def test_without_triton_adam_runs_on_multi_tensor_operations():
    on_gpus(1, _without_triton)


def _sums():
    for dtype in DTYPES:
        values = (torch.randn(34_000, generator=torch.Generator().manual_seed(0)) * 1e4).to("cuda", dtype)
        parts = [values, values[:0], values[3:8]]
        expected = sum(part.double().square().sum().item() for part in parts)
        assert _kernels().sum_of_squares(parts).item() == pytest.approx(expected, rel=1e-12)
        for place, bad in ((0, math.nan), (1024, math.inf), (1099, -math.inf)):
            broken = values[:1100].index_fill(0, torch.tensor(place, device="cuda"), bad)
            assert not _kernels().sum_of_squares([broken]).isfinite()


@needs_triton
def test_the_sum_of_squares_spans_programs_and_is_the_overflow_check():
    on_gpus(1, _sums, interpret_triton=True)


def _rounding_and_edits():
    for dtype in DTYPES[1:]:
        halves = torch.arange(-(2**15), 2**15, 3, dtype=torch.int16).view(dtype).float()
        targets = torch.cat([halves, halves * (1 + torch.finfo(dtype).eps / 2)]).cuda()
        master = nn.Parameter(torch.zeros_like(targets))
        row = rules.Row(master, 0, master.detach().to(dtype), Store(master.device))
        row.low_precision[5], expected = 2.0, targets.clone()
        expected[5] += 2
        optimizer = torch.optim.SGD([master], lr=1.0)
        rules.Fused(optimizer, algorithm_of(optimizer), torch.float32, OffloadPipeline()).apply([(row, -targets)], 1.0)
        torch.testing.assert_close(row.low_precision, expected.to(dtype), rtol=0, atol=0, equal_nan=True)


@needs_triton
def test_weights_are_rounded_as_torch_rounds_and_edits_are_kept():
    on_gpus(1, _rounding_and_edits, interpret_triton=True)


def _training():
    like_twin(train, config_for(3))


@needs_triton
def test_an_engine_trains_on_them():
    on_gpus(2, _training, interpret_triton=True)


COMPILE = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
import importlib.util, sys
spec = importlib.util.spec_from_file_location("programs", sys.argv[1])
spec.loader.exec_module(programs := importlib.util.module_from_spec(spec))

def check(kernel, pointers, constants, architecture):
    names = kernel.arg_names
    signature = dict(zip(names, [*pointers, *["constexpr"] * len(constants)], strict=True))
    source = triton.compiler.ASTSource(kernel, signature, dict(zip(names[len(pointers):], constants)))
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
    assert compiled.asm["cubin"] and "ld.global.v4" in compiled.asm["ptx"], (kernel, constants)
    print("compiled", architecture)

f32, f16, bf16 = tl.float32, tl.float16, tl.int16
for architecture in (80, 90):
    for kind in (f32, f16, bf16):
        check(programs.sum_of_squares, ["*i32", "*i64", "*fp64"], [kind, True], architecture)
    for constants in (
        ["Adam", f32, bf16, bf16, f32, f32, True],
        ["Adam", bf16, None, bf16, bf16, bf16, False],
        ["Adagrad", f32, f16, f16, f32, None, True],
        ["SGD", f32, None, f32, None, None, False],
        ["Lion", f32, bf16, f32, f32, None, True],
    ):
        check(programs.update, ["*i32", "*i64", "*fp32"], [*constants, True], architecture)
"""


@needs_triton
def test_they_compile_for_sm_80_and_sm_90_with_wide_loads(tmp_path):
    source = os.path.join(os.path.dirname(rules.__file__), "kernels", "gpu_programs.py")
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE, source], env=env, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and done.stdout.count("compiled") == 16, done.stderr
