"""`shardwise check`, and the pages that are made from the schema."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import typer
from typer.testing import CliRunner

from shardwise.cli import check as check_module
from shardwise.config import reference
from shardwise.config.reading import read_config
from shardwise.config.validation import review_config

DOCS = Path(__file__).parents[2] / "docs"
STALE = "run: python -m shardwise.config.reference docs ../shared/configs"


@pytest.fixture
def check(tmp_path):
    app = typer.Typer()
    app.command()(check_module.command)

    def run(config, *options):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config, indent=1))
        result = CliRunner().invoke(app, [str(tmp_path / "config.json"), *options], catch_exceptions=False)
        return result.exit_code, json.loads(result.output) if "--json" in options else result.output

    return run


def test_it_shows_settings_auto_hints_and_warnings(check):
    config = {
        "gradient_cliping": 3,
        "zero_optimization": {"stage": "2", "overlap_comm": True, "zero_quantized_weights": True},
        "optimizer": {"type": "adamw", "params": {"lr": "auto"}},
    }
    status, output = check(config)
    assert status == 0
    for text in (
        "gradient_clipping = 1.0",
        "zero_optimization.stage = 2",
        'optimizer.params.lr: auto={"lr": ...}',
        "zero_optimization.overlap_comm (line 5): gathers and reductions start as early as they can",
        "communication is exact",
        "gradient_cliping (line 2): has no effect; did you mean gradient_clipping?",
    ):
        assert text in output
    status, report = check(config, "--strict", "--json")
    assert (status, report["ok"], report["warnings"]) == (1, False, [])
    assert [(error["key"], error["line"]) for error in report["errors"]] == [("gradient_cliping", 2)]


@pytest.mark.parametrize(
    ("total", "micro", "accumulation", "zero", "fitting", "unfitting"),
    [
        (24, 2, 3, {}, 4, 2),
        (24, 2, None, {}, 3, 5),
        (None, None, None, {"stage": 3, "mics_shard_size": 4}, 8, 6),
        (16, 2, None, {"stage": 3, "zero_hpz_partition_size": 4}, 4, 2),
        (25, 2, 3, {}, None, 4),
        (25, 2, None, {}, None, 5),
        (12, 2, None, {"stage": 1, "mics_shard_size": 4}, None, 4),
    ],
)
def test_it_passes_if_some_rank_count_fits(check, total, micro, accumulation, zero, fitting, unfitting):
    config = {"train_batch_size": total, "train_micro_batch_size_per_gpu": micro, "zero_optimization": zero}
    config["gradient_accumulation_steps"] = accumulation
    assert check(config)[0] == (fitting is None)
    assert check(config, "--world-size", str(unfitting))[0] == 1
    if fitting:
        status, report = check(config, "--world-size", str(fitting), "--json")
        expected = total and total // micro // fitting
        assert (status, report["settings"]["gradient_accumulation_steps"]) == (0, expected)


def test_it_agrees_with_initialize_on_real_configs(check, shared):
    for path in (shared / "configs").glob("*.json"):
        assert check(path.read_text())[0] == bool(review_config(read_config(path)).errors), path.name


def test_a_broken_file_still_gives_json(check):
    status, report = check('{"a": ]', "--json")
    assert status == 1 and "line 1" in report["errors"][0]["message"]


def test_users_text_stays_text(check):
    output = check({"[/red][bold]x": 1, "\x1b[2J\n\ud800": 1, "wandb": {"enabled": True, "project": "\x9b2J"}})[1]
    assert "[/red][bold]x" in output and r"\x1b[2J\n\ud800" in output and r"\x9b2J" in output
    assert output.replace("\n", "").isprintable()


def test_neither_check_nor_help_imports_torch(tmp_path):
    (tmp_path / "config.json").write_text('{"optimizer": {"type": "SGD"}, "scheduler": {"type": "LinearLR"}}')
    for arguments in (["check", "config.json"], ["--help"]):
        command = [sys.executable, "-X", "importtime", "-m", "shardwise", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "typer" in imported and not imported & {"torch", "numpy", "transformers"}


def test_the_generated_pages_are_current():
    assert (DOCS / "config-reference.md").read_text() == reference.reference_page(), STALE
    assert (DOCS / "config.schema.json").read_text() == reference.json_schema(), STALE


def test_the_count_of_real_configs_is_current(shared):
    assert reference.count_sentence(shared / "configs") in (DOCS / "config.md").read_text(), STALE


def test_the_json_schema_tells_good_from_bad():
    schema = json.loads(reference.json_schema())
    jsonschema.Draft202012Validator.check_schema(schema)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid({"$schema": "x", "train_batch_size": "auto", "zero_optimization": {"reduce_bucket_size": 1.5}})
    for bad in ({"gradient_cliping": 1}, {"zero_optimization": {"stage": 4}}, {"fp16": {"enabled": "perhaps"}}):
        assert not is_valid(bad)


def test_the_json_schema_accepts_the_real_configs_that_check_does(shared):
    validator = jsonschema.Draft202012Validator(json.loads(reference.json_schema()))
    for path in (shared / "configs").glob("*.json"):
        raw = read_config(path)
        if not review_config(raw, strict=True).errors and '"gpu"' not in json.dumps(raw):
            validator.validate(raw)


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        ({"optimizer": {"type": "SGD"}}, 0),
        ({"optimizer": {"type": "Lamb"}}, 1),
        ({"shardwise": {"fused_step": False}}, 1),
    ],
)
def test_half_masters_without_the_fused_step_cannot_train(check, rest, status):
    assert check({"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}, **rest})[0] == status


def test_a_sequence_group_counts_once_in_the_batch(check):
    config = {"train_batch_size": 12, "gradient_accumulation_steps": 2, "sequence_parallel_size": 4}
    status, report = check(config, "--world-size", "8", "--json")
    assert (status, report["settings"]["train_micro_batch_size_per_gpu"], report["notices"]) == (0, 3, [])
    assert "on 4 rank(s)" in check(config)[1]
    status, output = check({"sequence_parallel_size": 4}, "--world-size", "6")
    assert status == 1 and "4 does not divide the 6 rank(s)" in output
    status, output = check({**config, "data_parallel_size": 3})
    assert status == 0 and "on 12 rank(s)" in output and "the script cuts the sequences" in output
    assert "has no effect without shardwise.tiled_loss" in check({"shardwise": {"tile_size": 8}})[1]
