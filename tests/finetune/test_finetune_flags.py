"""The flags for the batch, the precision, evaluation, the output and several machines."""

import pytest
import torch
import transformers
from commands import Command, shardwise
from finetuning import SGD, finetune, job_for, load, metrics_in, stage
from matplotlib.image import imread
from ports import reserved_port
from ranks import run_ranks
from safetensors.torch import load_file
from tiny_chat import dialogues, labelled, plain_loss, save_chat_model, save_dialogues

from shardwise.errors import ConfigError
from shardwise.finetune import worker
from shardwise.finetune.job import Lora
from shardwise.finetune.machines import Machines

CHATS, HELD_OUT = dialogues(8, seed=1), dialogues(5, seed=2)
TOTAL, MICRO, ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    save_chat_model(folder / "fp32")
    save_chat_model(folder / "bf16", dtype=torch.bfloat16)
    save_dialogues(folder / "chats.jsonl", CHATS)
    save_dialogues(folder / "held_out.jsonl", HELD_OUT)
    (folder / "texts.txt").write_text("w1 w2\nw3\n")
    return folder


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ({}, {"accumulation": 3}, (48, 8, 3)),
        ({TOTAL: 16, MICRO: 8}, {"accumulation": 4}, (16, 2, 4)),
        ({TOTAL: 16, MICRO: 8, ACCUMULATION: 1}, {"accumulation": 3, "batch_size": 5}, (30, 5, 3)),
        ({TOTAL: 16}, {"batch_size": 2, "machines": Machines(2, 0, "127.0.0.1")}, (16, 2, 2)),
    ],
)
def test_batch_flags_keep_the_configs_total_unless_both_are_given(tmp_path, files, config, flags, expected):
    filled = job_for(tmp_path, files / "fp32", files / "chats.jsonl", config, nproc=2, **flags).config
    assert (filled[TOTAL], filled[MICRO], filled[ACCUMULATION]) == expected


def test_precision_wins_over_the_config_and_the_model(tmp_path, files):
    for precision, expected in {"fp32": (False, False), "fp16": (True, False), "bf16": (False, True)}.items():
        for config in (None, {"fp16": {"enabled": True}}):
            filled = job_for(tmp_path, files / "bf16", files / "chats.jsonl", config, precision=precision).config
            assert (filled["fp16"]["enabled"], filled["bf16"]["enabled"]) == expected


@pytest.mark.parametrize(
    ("data", "flags", "dtype"),
    [
        ("chats.jsonl", {}, torch.bfloat16),
        ("texts.txt", {}, torch.float32),
        ("texts.txt", {"save_dtype": "fp16", "lora": Lora(2, 2), "merge": True}, torch.float16),
    ],
)
def test_the_weights_and_the_config_have_the_saved_dtype(tmp_path, files, data, flags, dtype):
    finetune(tmp_path, files / "bf16", files / data, **flags)
    assert {tensor.dtype for tensor in load_file(tmp_path / "out" / "model.safetensors").values()} == {dtype}
    assert load(tmp_path / "out").dtype == dtype


def test_the_best_model_outlasts_a_stop_and_is_the_one_written(tmp_path, files):
    arguments, out = (tmp_path, files / "fp32", files / "chats.jsonl", stage(3)), tmp_path / "out"
    flags = {"eval_data": files / "held_out.jsonl", "eval_every": 2, "keep_best": True}
    flags |= {"nproc": 2, "epochs": 11, "lr": 0.005}
    finetune(*arguments, signal_at=(8, True), **flags)
    with pytest.raises(ConfigError, match="--keep-best or the held-out data is not"):
        job_for(*arguments, resume=True, **flags | {"eval_data": files / "chats.jsonl"})
    finetune(*arguments, resume=True, **flags)
    metrics, tokenizer = metrics_in(out), transformers.AutoTokenizer.from_pretrained(out)
    losses = {evaluation["step"]: evaluation["loss"] for evaluation in metrics["evaluations"]}
    assert list(losses) == [0, 2, 4, 6, 8, 10, 11] and metrics["best_step"] == min(list(losses)[1:], key=losses.get) < 9
    assert metrics["eval_loss"] == losses[metrics["best_step"]]
    assert plain_loss(load(out), tokenizer, HELD_OUT).item() == pytest.approx(metrics["eval_loss"], abs=1e-5)
    assert metrics["train_tokens"] == 11 * sum(len(labelled(tokenizer, messages)[0]) for messages in CHATS)
    pixels = {tuple(pixel) for pixel in (imread(out / "losses.png") * 255).round().reshape(-1, 4).tolist()}
    assert {(31, 119, 180, 255), (255, 127, 14, 255)} <= pixels


def test_resuming_notices_a_changed_schedule_or_template(tmp_path, files):
    decaying = SGD | {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}}
    arguments, flags = (tmp_path, files / "fp32", files / "chats.jsonl"), {"epochs": 4, "warmup_steps": 2}
    finetune(*arguments, decaying, signal_at=(1, True), **flags)
    assert job_for(*arguments, decaying, resume=True, **flags).resuming
    for config, change, cause in [
        (decaying, {"epochs": 5}, "schedule"),
        (decaying, {"warmup_steps": 3}, "schedule"),
        (SGD, {}, "schedule"),
        (decaying, {"chat_template": "plain"}, "the chat template"),
    ]:
        with pytest.raises(ConfigError, match=f"cannot resume .*{cause}"):
            job_for(*arguments, config, resume=True, **flags | change)


def test_two_machines_replace_a_model_with_one_adapter(tmp_path, files):
    save_chat_model(tmp_path / "out")
    address = f"--master-addr 127.0.0.1 --master-port {reserved_port()}"
    flags = f"--lora --lora-rank 2 --lora-targets q_proj,v_proj --packing --eval-share 0.25 --batch-size 1 {address}"
    flags += " --accumulation 2 --precision bf16 --keep-best --output out --overwrite --nnodes 2 --node-rank"
    command = ["finetune", "--model", files / "fp32", "--data", files / "chats.jsonl", *flags.split()]
    with Command(tmp_path, *command, 0) as first, Command(tmp_path, *command, 1) as second:
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    metrics = metrics_in(tmp_path / "out")
    assert [metrics[key] for key in ("ranks", "steps", "train_examples", "eval_examples")] == [2, 2, 6, 2]
    assert "tokens/s" in first.output and len(load_file(tmp_path / "out" / "adapter_model.safetensors")) == 8
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*metrics["files"], "metrics.json"}


def _refusal(jobs):
    with pytest.raises(ConfigError) as error:
        worker.work(jobs[torch.distributed.get_rank()])
    return str(error.value)


def test_machines_with_different_data_are_stopped(tmp_path, files):
    machines = Machines(2, 0, "127.0.0.1")
    jobs = [
        job_for(tmp_path, files / "fp32", files / name, machines=machines) for name in ("chats.jsonl", "held_out.jsonl")
    ]
    assert all("the machines differ in the training data" in message for message in run_ranks(2, _refusal, jobs))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--merge", "need --lora or --qlora"),
        ("--keep-best", "needs --eval-data or --eval-share"),
        ("--eval-share 5", "between 0 and 1"),
        ("--nnodes 2", "need --master-addr and --node-rank"),
        ("--chat-template plain", "--chat-template is for dialogues"),
        ("--aux-loss-weight 0.1", "with a mixture of experts"),
    ],
)
def test_flags_that_would_have_no_effect_give_one_line(tmp_path, files, flags, cause):
    arguments = ["--model", files / "fp32", "--data", files / "texts.txt", "--output", "out", *flags.split()]
    status, output = shardwise(tmp_path, "finetune", *arguments)
    assert status == 1 and cause in output and len(output.splitlines()) == 1, output
