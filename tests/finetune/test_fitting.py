"""What finetune chooses when it is given no config."""

import json

import pytest
from finetuning import assert_same_weights, finetune, job_for, load, metrics_in
from tiny_chat import dialogues, save_chat_model, save_dialogues

from shardwise.finetune import fitting
from shardwise.finetune.fitting import Room
from shardwise.finetune.job import Lora


@pytest.fixture
def arguments(tmp_path):
    return tmp_path, save_chat_model(tmp_path / "model"), save_dialogues(tmp_path / "chats.jsonl", dialogues(16, 0))


def chosen(config):
    batch = config["train_micro_batch_size_per_gpu"], config["gradient_accumulation_steps"]
    return config["zero_optimization"], batch, config["shardwise"].get("recompute_activations", False)


def test_a_small_machine_gets_another_config_and_the_same_steps(arguments, monkeypatch, capsys):
    folder = arguments[0]
    usual = finetune(*arguments, output="usual", nproc=2)
    assert chosen(metrics_in(folder / "usual")["config"]) == ({"stage": 2}, (8, 1), False)
    assert "planned: stage 2, 1 micro-batch(es) of 8, no recomputation, no offload" in capsys.readouterr().out

    monkeypatch.setattr(fitting, "room_here", lambda _: Room("cpu", 700_000, 0))
    steps = finetune(*arguments, nproc=2)
    written = json.loads((folder / "out" / "planned_config.json").read_text())
    assert written == metrics_in(folder / "out")["config"] and chosen(written)[1][0] < 8
    assert "may not fit" not in capsys.readouterr().out
    assert [sorted(step) for step in steps] == [sorted(step) for step in usual]
    assert_same_weights(load(folder / "out"), load(folder / "usual"))
    assert metrics_in(folder / "out")["train_loss"] == pytest.approx(metrics_in(folder / "usual")["train_loss"])
    assert job_for(*arguments, written, output="again", nproc=2).config == written


def test_flags_hold_and_only_a_gpu_offloads(arguments, monkeypatch, capsys):
    monkeypatch.setattr(fitting, "room_here", lambda _: Room("cpu", 1, 0))
    zero, batch, recomputes = chosen(job_for(*arguments, batch_size=4, lora=Lora(2, 4)).config)
    assert (set(zero), batch, recomputes) == ({"stage"}, (4, 1), True)
    assert "may not fit" in capsys.readouterr().out
    monkeypatch.setattr(fitting, "room_here", lambda _: Room("cuda", 1, 1 << 30))
    assert job_for(*arguments).config["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}
