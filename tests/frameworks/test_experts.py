"""DeepSpeed's MoE layer beside the real one, and split experts under Trainer."""

from pathlib import Path

import pytest
import torch
from jobs import run_job
from test_hugging_face import run_checks

SCRIPT = Path(__file__).with_name("moe_script.py")


@pytest.mark.timeout(900)  # DeepSpeed compiles an extension on its first run
def test_the_moe_layer_routes_drops_and_trains_as_deepspeeds_does(tmp_path):
    run_job(tmp_path, SCRIPT, "theirs", as_deepspeed=False, env={"DS_ACCELERATOR": "cpu"}, timeout=600)
    run_job(tmp_path, SCRIPT, "ours")
    for rank in range(2):
        ours, theirs = (torch.load(tmp_path / f"{name}{rank}.pt") for name in ("ours", "theirs"))
        assert ours["facts"] == theirs["facts"]
        torch.testing.assert_close(ours["tensors"], theirs["tensors"], rtol=0, atol=1e-5)


@pytest.mark.timeout(600)
def test_trainer_against_one_plain_process(tmp_path):
    run_checks(tmp_path, "expert")
