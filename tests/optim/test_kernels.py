"""The fused kernels on CPUs."""

import logging
import math
import os
import subprocess
import sys

import pytest
import torch
from kernel_contract import DTYPES, REFERENCES, hold_to_the_contract
from offline_bitsandbytes import bnb
from torch import nn, optim

from shardwise.offload.pipeline import OffloadPipeline
from shardwise.offload.stores import Store
from shardwise.optim import CPUAdagrad, CPUAdam, CPULion, map_optimizer, rules
from shardwise.optim.kernels import cpu, foreach
from shardwise.optim.mapping import algorithm_of
from shardwise.optim.plain import Lion


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reference", REFERENCES)
def test_cpu_kernels(reference, dtype):
    hold_to_the_contract(reference, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reference", ["adam", "adam-l2", "adamw"])
def test_the_multi_tensor_kernels_that_gpus_use_without_triton(reference, dtype, monkeypatch):
    monkeypatch.setattr(rules, "kernels_for", lambda *_: foreach)
    monkeypatch.setattr(foreach, "_BATCH", 50)
    hold_to_the_contract(reference, dtype)


@pytest.mark.parametrize("kernels", [cpu, foreach])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_sum_of_squares_is_also_the_overflow_check(kernels, dtype):
    values = (torch.randn(1003, generator=torch.Generator().manual_seed(0)) * 1e4).to(dtype)
    assert kernels.sum_of_squares([values, values[:0], values[:5]]).item() == pytest.approx(
        values.double().square().sum().item() + values[:5].double().square().sum().item(), rel=1e-6
    )
    for place in (0, 500, 1002):
        for bad in (math.nan, math.inf, -math.inf):
            assert not kernels.sum_of_squares([values.index_fill(0, torch.tensor(place), bad)]).isfinite()


def test_long_tensors_neither_drift_nor_depend_on_the_thread_count():
    results, before = [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        weight = nn.Parameter(torch.ones(3 * 2**20 + 5))
        weight.grad = torch.full_like(weight, 0.1)
        CPUAdam([weight], lr=0.5).step()
        results.append((cpu.sum_of_squares([weight.grad]).item(), weight.unique().tolist()))
    torch.set_num_threads(before)
    assert results[0] == results[1]
    assert results[0] == (pytest.approx(weight.numel() * weight.grad[0].item() ** 2, rel=1e-10), [pytest.approx(0.5)])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_half_value_and_every_tie_rounds_as_in_torch(dtype):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    master = nn.Parameter(torch.zeros(2 * halves.numel() - 1))
    low_precision, targets = master.detach().to(dtype), torch.cat([halves, halves[1:] / 2 + halves[:-1] / 2])
    optimizer = optim.SGD([master], lr=1)
    row = rules.Row(master, 0, low_precision, Store(master.device))
    rules.Fused(optimizer, algorithm_of(optimizer), torch.float32, OffloadPipeline()).apply([(row, -targets)], 1.0)
    torch.testing.assert_close(low_precision, targets.to(dtype), rtol=0, atol=0, equal_nan=True)


def _run(optimizer, steps, start=0):
    for step in range(start, start + steps):
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step)).to(weight.dtype)
        optimizer.step()
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _groups(dtype=torch.float32):
    weights = [nn.Parameter(torch.linspace(-1, 1, 35).view(5, 7).to(dtype)) for _ in range(2)]
    return [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.003, "weight_decay": 0.3}]


@pytest.mark.parametrize(("ours", "theirs"), [(CPUAdam, optim.Adam), (CPUAdagrad, optim.Adagrad), (CPULion, Lion)])
def test_standalone_state_dicts_pass_to_and_from_torch(ours, theirs):
    expected = _run(theirs(_groups()), 6)
    groups = _groups()
    first = ours(groups)
    _run(first, 2)
    second = theirs(groups)
    second.load_state_dict(first.state_dict())
    _run(second, 2, start=2)
    third = ours(groups)
    third.load_state_dict(second.state_dict())
    torch.testing.assert_close(_run(third, 2, start=4), expected)

    half = ours(_groups(torch.float16))
    _run(half, 1)
    half.load_state_dict(half.state_dict())
    assert {value.dtype for state in half.state.values() for value in state.values()} == {torch.float32}


def test_a_standalone_optimizer_falls_back_where_the_kernel_cannot_serve():
    calls = []
    fallback = CPUAdam(_groups(), amsgrad=True)
    fallback.register_step_post_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(_run(fallback, 3), _run(optim.Adam(_groups(), amsgrad=True), 3))
    assert len(calls) == 3
    torch.testing.assert_close(_run(CPUAdam(_groups(torch.float64)), 3), _run(optim.Adam(_groups(torch.float64)), 3))


def test_a_standalone_optimizer_leaves_unscaling_and_skipping_to_grad_scaler():
    weight = nn.Parameter(torch.ones(3))
    optimizer, scaler = CPUAdam([weight], lr=0.1, eps=1, fused=True), torch.amp.GradScaler("cpu")
    for loudness in (math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * loudness).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == pytest.approx([0.95] * 3)


def test_paged_state_is_left_where_it_is():
    optimizer = bnb.optim.PagedAdamW32bit(_groups())
    weight = optimizer.param_groups[0]["params"][0]
    state = optimizer.state[weight] = {"paged": torch.ones(3), "plain": torch.ones(3)}
    state["paged"].is_paged = True  # bitsandbytes' mark on managed memory, which only CUDA has
    rules.keep_state_in_store(optimizer, rules.Row(weight, 0, None, Store(torch.device("meta"))))
    assert [value.device.type for value in state.values()] == ["cpu", "meta"]


class Renamed(optim.AdamW):
    pass


class OwnStep(optim.SGD):
    def step(self):
        super().step()


@pytest.mark.parametrize(
    ("build", "name"),
    [
        *((build, algorithm_of(build(_groups())).name) for build in REFERENCES.values()),
        (Renamed, "Adam"),
        (bnb.optim.Adam, "Adam"),
        (bnb.optim.AdamW32bit, "Adam"),
        (bnb.optim.Adagrad, "Adagrad"),
        (bnb.optim.Lion, "Lion"),
    ],
)
def test_a_mapped_optimizer_goes_on_where_the_original_stopped(build, name, caplog):
    def halving(optimizer):
        return optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    plain, original = build(_groups()), build(_groups())
    schedulers = [halving(plain), halving(original)]
    _run(plain, 2), _run(original, 2)
    with caplog.at_level(logging.INFO, "shardwise"):
        mapped = map_optimizer(original)
    assert mapped is not original
    assert [f"runs as the fused {name}" in line for line in caplog.messages] == [True]
    calls = []
    original.register_step_post_hook(lambda *_: calls.append(1))
    mapped.load_state_dict(mapped.state_dict())
    for scheduler in schedulers:
        scheduler.step()
    torch.testing.assert_close(_run(mapped, 3, start=2), _run(plain, 3, start=2))
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (bnb.optim.Lion8bit, "8 bits"),
        (lambda p: bnb.optim.AdamW(p, optim_bits=8), "8 bits"),
        (bnb.optim.LAMB, "max_unorm"),
        (bnb.optim.PagedAdamW32bit, "paged"),
        (OwnStep, "its own step"),
        (lambda p: optim.Adam(p, amsgrad=True), "lacks amsgrad"),
        (optim.RMSprop, "no kernel"),
    ],
)
def test_what_no_kernel_reproduces_runs_as_itself(build, reason, caplog):
    optimizer = build(_groups())
    with caplog.at_level(logging.INFO, "shardwise"):
        assert map_optimizer(optimizer) is optimizer
    (line,) = caplog.messages
    assert "runs as itself" in line
    assert reason in line


def test_a_plain_script_is_one_rank_and_offloads_with_no_compiler(tmp_path):
    """With an empty kernel cache."""
    script = """
import sys, torch, shardwise
zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
config = {"train_batch_size": 1, "optimizer": {"type": "AdamW", "params": {"lr": 0.1}}, "zero_optimization": zero}
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
engine = shardwise.initialize(model=model, config=config)[0]
for _ in range(3):
    engine.backward(engine(torch.ones(1)))
    engine.step()
print(engine.world_size, round(model.weight.item(), 5), "bitsandbytes" in sys.modules)
"""
    environment = {**os.environ, "PATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=200, env=environment
    )
    assert (result.stdout, result.stderr) == ("1 -0.3 False\n", "")
    assert any(tmp_path.rglob("*adam*.nbc"))
