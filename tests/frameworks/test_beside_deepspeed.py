"""One Trainer script on the real DeepSpeed and on Shardwise, and its checkpoints on another number of ranks."""

import json
from pathlib import Path

import pytest
from jobs import run_job
from long_sequences import decoder
from safetensors.torch import load_file
from tiny_pretrained import save_pretrained

SCRIPT = Path(__file__).with_name("trainer_script.py")
RUNS = [(stage, optimizer) for stage in (1, 2, 3) for optimizer in ("sgd", "adamw")]

pytestmark = pytest.mark.timeout(900)  # DeepSpeed compiles an extension on its first run


def settings(name, stage, optimizer, **more):
    config = dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"],
        "auto",
    )
    config["zero_optimization"] = {
        "stage": stage,
        "reduce_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    # SGD without clipping shows the scale of the gradients, which Adam and clipping would both hide.
    options = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0}
    if optimizer == "adamw":
        adam = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
        schedule = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
        config["optimizer"] = {"type": "AdamW", "params": {**adam, "torch_adam": True}}
        config["scheduler"] = {"type": "WarmupDecayLR", "params": schedule}
        options = {"learning_rate": 0.01, "adam_epsilon": 1e-5, "weight_decay": 0.1, "max_grad_norm": 0.5}
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    common = {"output_dir": f"{name}-{stage}-{optimizer}", "deepspeed": config, "warmup_steps": 2, "save_steps": 4}
    return common | batches | options | more


def train(folder, runs, **job):
    (folder / "runs.json").write_text(json.dumps(runs))
    run_job(folder, SCRIPT, "model", "runs.json", timeout=600, **job)


def distance(one, other):
    """Over the names in `one`. At stages 1 and 2, Accelerate saves a tied weight under both of its names."""
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (one, other))
    return max(float((tensor - theirs[name]).abs().max()) for name, tensor in ours.items())


def facts(folder):
    return json.loads((folder / "facts.json").read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    save_pretrained(folder / "model", "gpt2")
    # DeepSpeed needs `use_cpu` to see that there are two ranks.
    theirs = [settings("theirs", *run, use_cpu=True) for run in RUNS]
    train(folder, theirs, as_deepspeed=False, env={"DS_ACCELERATOR": "cpu"})
    train(folder, [settings("ours", *run, use_cpu=True) for run in RUNS])
    return folder


@pytest.mark.parametrize(("stage", "optimizer"), RUNS)
def test_the_weights_are_deepspeed_s(trained, stage, optimizer):
    ours, theirs = (trained / f"{name}-{stage}-{optimizer}" for name in ("ours", "theirs"))
    assert facts(ours) == {"engine": "shardwise.engine.engine", "updates": 6}
    assert facts(theirs) == {"engine": "deepspeed.runtime.engine", "updates": 6}
    apart, moved = distance(theirs, ours), distance(trained / "model", ours)
    print(f"apart by {apart:.1e} after moving by {moved:.1e}")
    assert apart < 1e-4 and moved > 1e-2


def test_one_rank_resumes_what_two_saved_with_either_library(trained):
    sources = ["ours-3-adamw", "ours-2-sgd", "theirs-3-adamw", "theirs-1-adamw"]
    runs = []
    for source in sources:
        _, stage, optimizer = source.split("-")
        start = {"resume_from_checkpoint": f"{source}/checkpoint-4", "gradient_accumulation_steps": 4}
        runs.append(settings(f"after-{source}", int(stage), optimizer, **start))
    train(trained, runs, nproc=1)
    for source, run in zip(sources, runs, strict=True):
        assert facts(trained / run["output_dir"])["updates"] == 6
        assert distance(trained / run["output_dir"], trained / source) < 1e-5
        assert distance(trained / run["output_dir"], trained / source / "checkpoint-4") > 1e-3


def test_sequence_parallelism_gives_deepspeed_s_weights(tmp_path):
    decoder("Llama").save_pretrained(tmp_path / "model")
    for name, job in (("theirs", {"as_deepspeed": False, "env": {"DS_ACCELERATOR": "cpu"}}), ("ours", {})):
        run = settings(name, 3, "sgd", use_cpu=True, learning_rate=0.1, num_train_epochs=1, save_strategy="no")
        run_job(tmp_path, SCRIPT.with_name("sequence_trainer_script.py"), "model", json.dumps(run), timeout=600, **job)
    ours, theirs = tmp_path / "ours-3-sgd", tmp_path / "theirs-3-sgd"
    assert facts(ours) == {"engine": "shardwise.engine.engine", "updates": 3}
    assert facts(theirs) == {"engine": "deepspeed.runtime.engine", "updates": 3}
    apart, moved = distance(theirs, ours), distance(tmp_path / "model", ours)
    print(f"apart by {apart:.1e} after moving by {moved:.1e}")
    assert apart < 1e-5 and moved > 1e-2
