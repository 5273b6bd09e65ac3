"""Resident memory, as the system counts it."""

import ctypes
import re
from pathlib import Path

import mindspore as ms
import torch.distributed as dist
from ranks import run_ranks

from cells.plain import Transformer, engine_for, seeded, token_loss


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def _count_live_blocks_only():
    """The holes in glibc's heap differ from run to run by more than the differences that are tested here."""
    mmap_threshold = -3
    assert ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 16)


def _peaks(stage, width, depth, marks):
    """The size of the weights, and the peak of each stretch of steps."""
    _count_live_blocks_only()
    engine = engine_for(seeded(Transformer, width, depth), stage, "AdamW")
    peaks = []
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    for step in range(max(marks)):
        engine.forward_backward(token_loss, engine, dist.get_rank(), step)
        engine.step()
        if step + 1 in marks:
            peaks.append(_megabytes("VmHWM"))
    return sum(weight.size for weight in engine.get_parameters()) * 4 / 2**20, peaks


def test_stage_3_peaks_below_stage_0():
    # Many blocks, so that the few that stage 3 holds whole are a small part of the model.
    (weights, [whole]), (_, [sharded]) = (run_ranks(2, _peaks, stage, 256, 48, [3])[0] for stage in (0, 3))
    print(f"weights {weights:.0f} MB; peak {whole:.0f} MB at stage 0 and {sharded:.0f} MB at stage 3")
    # Weights, gradients and two moments are halved. Were any of the four left whole, this would fail.
    assert whole - sharded > 1.5 * weights


def _plain_peaks(width, depth, marks):
    _count_live_blocks_only()
    ms.runtime.launch_blocking()
    cell, peaks = seeded(Transformer, width, depth), []
    weights = cell.trainable_params()
    Path("/proc/self/clear_refs").write_text("5")
    for step in range(max(marks)):
        ms.value_and_grad(lambda step=step: token_loss(cell, 0, step), None, weights)()
        if step + 1 in marks:
            peaks.append(_megabytes("VmHWM"))
    return peaks


def test_stage_3_stays_flat_over_200_steps():
    # MindSpore 2.10 itself leaks a little at each step, so what counts is growth beyond that of one plain process.
    [(plain_early, plain_late)] = run_ranks(1, _plain_peaks, 192, 2, [20, 200])
    print(f"plain MindSpore: peak {plain_early:.1f} MB after 20 steps and {plain_late:.1f} MB after 200")
    for weights, (early, late) in run_ranks(2, _peaks, 3, 192, 2, [20, 200]):
        print(f"weights {weights:.1f} MB; peak {early:.1f} MB after 20 steps and {late:.1f} MB after 200")
        # A leak of one part in 180 of the weights at each step would fail.
        assert (late - early) - (plain_late - plain_early) < weights
