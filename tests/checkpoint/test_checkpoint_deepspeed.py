"""Checkpoints that real DeepSpeed wrote on 2 ranks. scripts/deepspeed_checkpoints.py makes them."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpointed import DEEPSPEED_RUNS, assert_same, engine_of, everything, settings, tied, train
from pickles import Marker
from ranks import run_ranks
from safetensors import safe_open
from safetensors.torch import load_file

import shardwise
from shardwise import CheckpointError
from shardwise.checkpoint.export import export
from shardwise.checkpoint.finding import open_checkpoint

DATA = Path(__file__).parents[1] / "data" / "deepspeed"


def _expected(run, moment):
    weights = load_file(DATA / run / "expected.safetensors")
    return {key.split("/")[1]: value for key, value in weights.items() if key.startswith(moment)}


def _distance(weights, expected):
    return max(float((weights[name].to(value.dtype) - value).abs().max()) for name, value in expected.items())


def _continue_each():
    distances = {}
    for number, (run, config) in enumerate(DEEPSPEED_RUNS.items()):
        stage = (number + dist.get_world_size()) % 4
        engine = engine_of({**config, "zero_optimization": settings(stage)["zero_optimization"]}, seed=1)
        assert engine.load_checkpoint(DATA / run)[1] == {"epoch": 1, "seen": [0, 1, 2]}
        assert _distance(shardwise.full_state_dict(engine.module), _expected(run, "saved")) == 0, run
        train(engine, range(3, 6))
        with safe_open(DATA / run / "expected.safetensors", "pt") as file:
            facts = {key: float(value) for key, value in file.metadata().items()}
        assert (engine.get_lr()[0], engine.optimizer.cur_scale) == pytest.approx((facts["lr"], facts["loss_scale"]))
        assert (engine.global_steps, engine.global_samples) == (6, 36)
        distances[run] = _distance(shardwise.full_state_dict(engine.module), _expected(run, "continued"))
    assert "deepspeed" not in sys.modules
    return distances


@pytest.mark.parametrize("count", [1, 3])
def test_training_goes_on_as_it_did_on_deepspeed(count):
    distances = run_ranks(count, _continue_each)[0]
    for run, distance in distances.items():
        # Stage 0 shows its bf16 weights only, of which one near 2 is a step of 2**-6 from the next.
        half = 2**-6 if run.startswith("stage0") else 1e-3
        assert distance <= (half if "16" in run else 1e-6), run


def _moments(runs):
    states = {}
    for run in runs:
        engine = engine_of(settings(0), seed=1)
        engine.load_checkpoint(DATA / run)
        states[run] = everything(engine)["state"]
    return states


def test_every_layout_yields_the_same_moments():
    (states,) = run_ranks(1, _moments, list(DEEPSPEED_RUNS))
    for run, state in states.items():
        for name, (step, *moments) in state.items():
            assert step == (4 if run.startswith("stage0-bf16") else 3), (
                run
            )  # there, DeepSpeed takes a dummy step at start-up
            for moment, exact in zip(moments, states["stage0"][name][1:], strict=True):
                assert (moment - exact).norm() < 0.1 * exact.norm(), (run, name)


@pytest.mark.parametrize("run", DEEPSPEED_RUNS)
def test_export_gives_the_masters(run, tmp_path):
    (path,) = export(open_checkpoint(DATA / run), tmp_path, None, 10**9)
    model, weights = tied(seed=1), load_file(path)
    model.load_state_dict(weights)
    assert _distance(weights, _expected(run, "saved")) == 0
    assert weights["hidden.weight"].dtype == torch.float32 and torch.equal(
        weights["head.weight"], weights["embed.weight"]
    )
    assert torch.equal(model.shift, tied().shift)
    assert torch.equal(weights["frozen.weight"], tied().frozen.weight.to(weights["frozen.weight"].dtype))


def _refused(root):
    engine = engine_of(settings(1), seed=1)
    before = everything(engine)

    def copy(run, name):
        return shutil.copytree(DATA / run, root / name) / "global_step3"

    file = copy("stage2", "flipped") / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    with zipfile.ZipFile(file) as archive:
        values = archive.read(max((m for m in archive.infolist() if "/data/" in m.filename), key=lambda m: m.file_size))
    file.write_bytes(file.read_bytes().replace(values, bytes([values[0] ^ 1]) + values[1:]))
    (copy("stage3", "missing") / file.name).unlink()
    os.truncate(copy("stage1", "cut") / file.name, 1000)
    (copy("stage1", "parallel") / "mp_rank_01_model_states.pt").touch()
    model_file = copy("stage0", "code") / "mp_rank_00_model_states.pt"
    torch.save({**torch.load(model_file), "marker": Marker(str(root / "ran"))}, model_file)
    mixed = copy("stage2", "mixed") / model_file.name
    content = torch.load(mixed)
    content["module"].update(_expected("stage2", "continued"))
    torch.save(content, mixed)
    for path in copy("stage2", "bare").glob("*optim_states.pt"):
        path.unlink()
    for name, message in {
        "mixed": "the files are of different saves",
        "bare": "optim_states.pt is missing.*load_module_only=True",
        "flipped": f"{file.name} is damaged",
        "missing": f"{file.name} is missing",
        "cut": f"{file.name} is damaged",
        "parallel": "tensor, pipeline or expert parallelism",
        "code": "client_state holds a pickled posix.mkdir.*allow_pickle=True",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            engine.load_checkpoint(root / name)
    with pytest.raises(CheckpointError, match=f"{file.name} is damaged"):
        export(open_checkpoint(root / "flipped"), root / "exported", None, 10**9)
    export(open_checkpoint(root / "code"), root / "exported", None, 10**9)
    assert not (root / "ran").exists()
    assert_same(everything(engine), before)
    engine.load_checkpoint(root / "code", allow_pickle=True)
    assert (root / "ran").exists()
    bare = engine_of(settings(3), seed=1)
    bare.load_checkpoint(root / "bare", load_module_only=True)
    assert _distance(shardwise.full_state_dict(bare.module), _expected("stage2", "saved")) == 0
    regrouped = shardwise.initialize(model=tied(seed=1), config=settings(1))[0]
    with pytest.raises(CheckpointError, match="stage 0 does not name its optimizer state"):
        regrouped.load_checkpoint(DATA / "stage0")
    regrouped.load_checkpoint(DATA / "stage0", load_optimizer_states=False)
    assert _distance(shardwise.full_state_dict(regrouped.module), _expected("stage0", "saved")) == 0


def test_damage_and_code_in_the_files_are_refused(tmp_path):
    run_ranks(1, _refused, tmp_path)
