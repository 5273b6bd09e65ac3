"""Trainer, PEFT, TRL and Accelerate under the alias. The checks in on_ranks/ share launches, since imports are slow."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from jobs import EXAMPLES, run_job, try_command
from safetensors.torch import load_file
from tiny_pretrained import save_pretrained
from torch import nn

ON_RANKS = Path(__file__).with_name("on_ranks")


def run_checks(folder, *names):
    """Each rank runs pytest, and the first failure ends the job."""
    options = ["-p", "rank_fixtures", "-p", "no:cacheprovider", "--basetemp=rank${local_rank}", "-xq", "--timeout=120"]
    files = [ON_RANKS / f"{name}_checks.py" for name in names]
    env = {"PYTHONPATH": os.pathsep.join([str(ON_RANKS), os.environ["PYTHONPATH"]])}
    output = run_job(folder, "-m", "pytest", *options, *files, env=env, timeout=580)
    assert len(re.findall(r"\d+ passed", output)) == 2 and not re.search(r"\d+ skipped", output), output


@pytest.mark.timeout(600)
@pytest.mark.parametrize("names", ["trainer", "accelerate adapter trl", "sequence"])
def test_against_one_plain_process(tmp_path, names):
    run_checks(tmp_path, *names.split())


def test_published_configs(tmp_path, shared):
    run_checks(tmp_path, "roberta")


@pytest.mark.parametrize(
    ("example", "flags", "saved"),
    [("hf_trainer.py", ["--bf16"], "model.safetensors"), ("trl_sft.py", [], "adapter_model.safetensors")],
)
def test_the_trainer_examples_learn_a_line(tmp_path, example, flags, saved):
    save_pretrained(tmp_path / "model", "gpt2")
    (tmp_path / "lines.txt").write_text("w1 w2 w3 w4 w5 w6\n" * 32)
    flags = [*flags, "--deepspeed", EXAMPLES / "auto_config.json", "--output_dir", "out", "--learning_rate", 0.03]
    launch = [sys.executable, "-m", "shardwise", "run", "--as-deepspeed", "--num_gpus", 2]  # which adds --local_rank
    status, output = try_command(
        tmp_path, *launch, EXAMPLES / example, "model", "lines.txt", *flags, "--logging_steps", 1
    )
    assert status == 0, output
    losses = list(map(float, re.findall(r"'loss': '?([\d.]+)", output)))
    assert len(losses) == 6 and losses[-1] < losses[0] - 0.1, output
    weights = load_file(tmp_path / "out" / saved).values()
    assert weights and all(tensor.any() and tensor.isfinite().all() for tensor in weights)


def test_accelerate_launch_with_its_yaml_file(tmp_path):
    (tmp_path / "accelerate.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\nnum_processes: 2\nuse_cpu: false\n"
        "deepspeed_config: {zero_stage: 3, gradient_accumulation_steps: 2, gradient_clipping: 0.5}\n"
    )
    launch = [
        sys.executable,
        ON_RANKS.parent / "accelerate_on_loopback.py",
        "launch",
        "--config_file",
        "accelerate.yaml",
    ]
    script = ON_RANKS.parent / "accelerate_script.py"
    status, output = try_command(tmp_path, sys.executable, "-m", "shardwise", "alias", *launch, script)
    assert status == 0 and output.count("all checks passed") == 2, output


def test_the_accelerate_example_learns_the_circle(tmp_path):
    run_job(tmp_path, EXAMPLES / "accelerate_loop.py")
    model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 2))
    model.load_state_dict(load_file(tmp_path / "circle" / "model.safetensors"))
    points = torch.randn(1000, 2, generator=torch.Generator().manual_seed(1))
    assert (model(points).argmax(1) == (points.norm(dim=1) > 1)).float().mean() > 0.95
