"""What DeepSpeed's `ds_to_universal.py --inject_missing_state` made of two checkpoints in tests/data/deepspeed."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpointed import DEEPSPEED_RUNS, assert_same, engine_of, everything, settings, train
from ranks import run_ranks

from shardwise import CheckpointError
from shardwise.checkpoint.finding import open_checkpoint

DATA = Path(__file__).parents[1] / "data"
RUNS = ("stage2-fp16", "stage3")


def _continue_both_forms():
    for number, run in enumerate(RUNS):
        config = {**DEEPSPEED_RUNS[run], "zero_optimization": settings(3 - number)["zero_optimization"]}
        config["checkpoint"] = {"load_universal": True}
        outcomes = []
        for form in ("deepspeed", "deepspeed-universal"):
            engine = engine_of(config, seed=1)
            path, client_state = engine.load_checkpoint(DATA / form / run)
            assert ("universal" in path) == ("universal" in form)
            loaded = everything(engine)
            outcomes.append([client_state, loaded, everything(train(engine, range(3, 6)))])
        assert_same(*outcomes)
        assert loaded["counters"]["global_steps"] == 3 and loaded["state"]["gain"][0] == 3
    return dist.get_world_size()


def test_it_goes_on_exactly_as_the_checkpoint_that_it_was_made_from():
    assert run_ranks(3, _continue_both_forms) == [3] * 3


@pytest.mark.parametrize("run", RUNS)
def test_missing_and_misshapen_files_are_named(run, tmp_path):
    folder = shutil.copytree(DATA / "deepspeed-universal" / run, tmp_path / run) / "global_step3_universal"
    torch.save(torch.zeros(3), folder / "zero/hidden.weight/exp_avg.pt")
    with pytest.raises(CheckpointError, match=r"exp_avg.pt has 3 elements, for the shape \[7, 7\]"):
        open_checkpoint(folder)
    (folder / "zero/hidden.weight/fp32.pt").unlink()
    with pytest.raises(CheckpointError, match=r"hidden.weight/fp32.pt is missing"):
        open_checkpoint(folder)
