"""One pipeline script, on the real DeepSpeed and on Shardwise."""

from pathlib import Path

import pytest
import torch
from jobs import run_job

SCRIPT = Path(__file__).with_name("pipeline_script.py")


@pytest.mark.timeout(900)  # DeepSpeed compiles an extension on its first run
def test_two_stages_by_two_data_ranks_train_the_same_weights_under_the_same_names(tmp_path):
    run_job(tmp_path, SCRIPT, "theirs", nproc=4, as_deepspeed=False, env={"DS_ACCELERATOR": "cpu"}, timeout=600)
    run_job(tmp_path, SCRIPT, "ours", nproc=4)
    for rank in range(4):
        ours, theirs = (torch.load(tmp_path / f"{name}{rank}.pt") for name in ("ours", "theirs"))
        assert min(ours["norms"]) > 0.5
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
