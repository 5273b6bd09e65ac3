"""One script of DeepSpeed's lesser names, on the real DeepSpeed and on Shardwise."""

from pathlib import Path

import pytest
import torch
from jobs import run_job

SCRIPT = Path(__file__).with_name("names_script.py")


@pytest.mark.timeout(900)  # DeepSpeed compiles an extension on its first run
def test_they_take_the_same_arguments_and_give_the_same_values(tmp_path):
    run_job(tmp_path, SCRIPT, "theirs", as_deepspeed=False, env={"DS_ACCELERATOR": "cpu"}, timeout=600)
    run_job(tmp_path, SCRIPT, "ours")
    for rank in range(2):
        ours, theirs = (torch.load(tmp_path / f"{name}{rank}.pt") for name in ("ours", "theirs"))
        assert ours["facts"].pop("arguments") == theirs["facts"].pop("arguments")
        assert ours["facts"] == theirs["facts"]
        torch.testing.assert_close(ours["tensors"], theirs["tensors"], rtol=0, atol=1e-5)
