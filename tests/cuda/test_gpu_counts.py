"""Traffic, launches and streams, as the simulated device counts them."""

import os
from unittest import mock

import pytest
import torch
from gpu_cases import PAGEABLE, PINNED, both, pair
from gpus import IS_SIMULATED, needs_counts, needs_triton, on_gpus
from twin import config_for

from shardwise.offload import cores
from shardwise.optim.kernels import cpu

if IS_SIMULATED:
    import gpu_counting

pytestmark = [pytest.mark.gpu, needs_counts]


def _updates():
    return [gpu_counting.update(depth) for depth in (2, 6)]


@needs_triton
def test_the_update_moves_32_bytes_an_element_in_a_fixed_number_of_launches():
    (((traffic, launches), (_, with_more_tensors)),) = on_gpus(1, _updates, interpret_triton=True)
    assert 32 <= traffic < 32.5 and launches == with_more_tensors


def _streams():
    zeros = [(1, {}), (2, {"offload_optimizer": PINNED}), (3, {}), (3, both(PINNED)), (3, both(PAGEABLE))]
    return [gpu_counting.on_compute_stream(*each) for each in zeros], gpu_counting.layers_that_overlap_publishing()


def test_communication_and_offload_stay_off_the_compute_stream():
    for steps, overlapping in on_gpus(2, _streams):
        assert all(own <= 64 and elsewhere > 30_000 for own, elsewhere in steps)  # the norm and the loss do cross there
        assert overlapping == (3, 4)


def _offloads():
    return [gpu_counting.offload(zero) for zero in (both(PINNED), both(PAGEABLE), {"offload_optimizer": PINNED})]


def test_offload_copies_and_pins_half_precision_only():
    for pinned, pageable, state_only in on_gpus(2, _offloads):
        assert list(pinned.values()) == pytest.approx([3.875, 2, 0, 0, 4], abs=0.01)  # the last layer is gathered once
        assert list(pageable.values())[:4] == pytest.approx([3.875, 2, 0, 0], abs=0.01)
        assert list(state_only.values())[:4] == pytest.approx([0, 2, 2, 0], abs=0.01)


def _threads():
    seen, run = [], cpu._run
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    with (
        mock.patch("psutil.cpu_count", return_value=24),
        mock.patch("os.sched_getaffinity", return_value=set(range(48))),
        mock.patch.object(cpu, "_run", lambda *args: (seen.append(torch.get_num_threads()), run(*args))[1]),
    ):
        cores.own_cores.cache_clear()
        pair(config_for(2, zero={"offload_optimizer": PINNED}))[1].train([0])
    return set(seen), torch.get_num_threads()


def test_the_offloaded_update_has_the_rank_s_share_of_the_cores():
    assert on_gpus(1, _threads) == [({12}, 1)]
