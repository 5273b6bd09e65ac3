"""`shardwise plan` and `check` with tensor, expert and pipeline parallelism."""

import json

import pytest
import torch
import torch.distributed as dist
import typer
from long_sequences import batch_of, decoder, loss_on
from mixtures import mixture
from ranks import run_ranks

import shardwise
from shardwise.cli import check, plan
from shardwise.config.batch import solve_batch_sizes
from shardwise.config.validation import validate_config
from shardwise.planning.choices import starting_config
from shardwise.planning.estimate import Job, estimate_for
from shardwise.planning.models import outline_of_model, outline_of_size
from shardwise.planning.search import search
from shardwise.planning.timing import Speeds

ALL = ("tensor", "expert", "pipeline")


def _config(stage=0, tensor=1, expert=1, pipeline=1, **settings):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        "tensor_parallel": {"autotp_size": tensor},
        "expert_parallel": {"autoep_size": expert},
        "pipeline": {"stages": pipeline},
        **settings,
    }


def _state_of_real_runs():
    for config in (_config(0, tensor=2), _config(1, expert=4), _config(2, 2, 2), _config(3, 2, 2)):
        planned = estimate_for(Job(outline_of_model("tiny", mixture()), 4, 4, 6, "cpu"), validate_config(config))
        engine = shardwise.initialize(model=mixture(), config=config)[0]
        engine.backward(loss_on(engine, batch_of("plain", 6, 0)))
        held = [(b.weights.shard, b.weights.master, b.gradients.reduced) for b in engine._sharded.buffers]
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for each in held for t in each}
        moments = 2 * sum(master.nbytes for _, master, _ in held)
        engine.step()
        if dist.get_rank() == 0:
            assert planned.device_state == pytest.approx(sum(storages.values()) + moments, rel=0.01), config


def test_state_bytes_match_real_runs():
    run_ranks(4, _state_of_real_runs)


def test_each_axis_divides_the_state_and_costs_traffic():
    job = Job(outline_of_size(10**9), 8, 4, 1024)
    sizes = ({}, {"tensor": 4}, {"tensor": 8}, {"pipeline": 4})
    whole, in_node, across, piped = (estimate_for(job, validate_config(_config(**each))) for each in sizes)
    assert in_node.device_state == pytest.approx(whole.device_state / 4, rel=0.01)
    assert whole.activations / 4 < in_node.activations < whole.activations
    assert across.traffic_between_nodes == pytest.approx(across.traffic * 4 / 7, rel=0.01)
    assert whole.device_state / 4 < piped.device_state < whole.device_state / 3
    filled = estimate_for(job, validate_config(_config(pipeline=4, gradient_accumulation_steps=8)))
    assert filled.activations > 2 * piped.activations  # the first stage has four micro-batches under way


def test_the_search_tries_the_meshes_that_the_model_and_the_ranks_allow():
    with torch.device("meta"):
        models = {"dense": decoder("Llama"), "mixture": mixture()}
    meshes = {}
    for name, model in models.items():
        job = Job(outline_of_model(name, model), 8, 2, 64)
        base, _ = starting_config({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1}, job)
        choices = [choice for choice in search(job, base, None, Speeds(), ALL) if choice.axes]
        meshes[name] = {tuple(choice.axes.get(axis, 1) for axis in ALL) for choice in choices}
        for choice in choices[::37]:
            assert estimate_for(job, validate_config(choice.config)) == choice.estimate
            assert solve_batch_sizes(validate_config(choice.config), 8).total == 8
    assert meshes["dense"] == {(2, 1, 1), (1, 1, 2), (2, 1, 2)}
    with_experts = {(1, 2, 1), (1, 4, 1), (2, 2, 1), (2, 4, 1), (1, 2, 2), (1, 4, 2), (2, 2, 2)}
    assert meshes["mixture"] == meshes["dense"] | with_experts


def _output(capsys, command, **flags):
    with pytest.raises(typer.Exit):
        command(**flags, as_json=True)
    return json.loads(capsys.readouterr().out)


def test_a_pipeline_is_recommended_only_to_a_script_that_has_one(capsys):
    flags = {"params": "1B", "ranks": 4, "ranks_per_node": 1, "memory": "80GB", "network_bandwidth": 0.1}
    assert "pipeline" not in _output(capsys, plan.command, **flags)["recommended"]
    assert _output(capsys, plan.command, **flags, pipeline=True)["recommended"]["pipeline"] == {"stages": 4}


def test_check_counts_the_ranks_of_every_axis(capsys, tmp_path):
    def report(config, **flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return _output(capsys, check.command, file=str(tmp_path / "config.json"), **flags)

    found = report(_config(3, 2, 2, 2), strict=True)
    assert found["ok"] and found["world_size"] == 8
    assert "autoep_size 2 does not divide" in report(_config(3, 2, 2, 2), world_size=4)["errors"][0]["message"]
    as_in_deepspeed = _config(tensor=2, train_batch_size=4, gradient_accumulation_steps=1)
    assert report(as_in_deepspeed, world_size=4)["settings"]["train_batch_size"] == 2
    in_groups = _config(pipeline=2, zero_optimization={"stage": 3, "mics_shard_size": 4})
    assert "mics_shard_size 4 does not divide the 2" in report(in_groups, world_size=4)["errors"][0]["message"]
