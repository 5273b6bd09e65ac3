"""Pipelines on GPUs."""

import pytest
from gpus import on_gpus
from pipelines import Job

pytestmark = pytest.mark.gpu

HOST = {"device": "cpu", "pin_memory": True}


def _pipelines():
    for stages, zero, settings in (
        (2, 1, {}),
        (2, 3, {"shardwise": {"recompute_activations": True}}),
        (2, 2, {"zero_options": {"offload_optimizer": HOST}, "module": {"v_shape": True}, "count": 4}),
        (2, 3, {"zero_options": {"offload_optimizer": HOST, "offload_param": HOST}, "count": 2}),
        (4, 0, {"count": 5}),
    ):
        job = Job(stages, zero, **settings)
        assert job.engine.device.type == "cuda"
        job.assert_trains_alike()
        job.assert_evaluates_alike()
    job = Job(2, 2, fp16={"enabled": True, "initial_scale_power": 8, "hysteresis": 1})
    job.assert_skips_an_overflow(rank=1)
    job.assert_trains_alike(tolerance=2e-3)


def test_pipelines_on_four_gpus_match_one_cpu_process():
    on_gpus(4, _pipelines)
