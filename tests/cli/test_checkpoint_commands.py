"""`shardwise export` and `shardwise inspect`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from checkpointed import BF16, assert_same, engine_of, settings, tied, train
from ranks import run_ranks
from safetensors.torch import load_file
from torch import nn
from twin import adamw, config_for, engine_for, seeded

import shardwise
from shardwise.cli import main

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def command(monkeypatch, capsys):
    """Returns what was printed, or the error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shardwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or capsys.readouterr().out

    return run


def _save(root):
    engine = train(engine_of(settings(3, **BF16)), [0])
    engine.save_checkpoint(root / "tied")
    wide = engine_for(nn.Sequential(*(seeded(nn.Linear, 512, 512, seed=n) for n in range(32))), config_for(3), adamw)
    wide.backward(wide(torch.ones(1, 512)).sum())
    wide.step()
    wide.save_checkpoint(root / "wide")
    return {
        "tied": shardwise.full_state_dict(engine.module),
        "wide": shardwise.full_state_dict(wide.module, rank0_only=True),
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    return root, run_ranks(2, _save, root)[0]


def _read_shards(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {name: load_file(folder / name) for name in set(index["weight_map"].values())}
    weights = {key: shards[name][key] for key, name in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in weights.values())
    return weights, [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]


def test_an_export_loads_strictly_into_the_plain_model(saved, command, tmp_path):
    root, expected = saved
    assert "wrote 1 file" in command("export", root / "tied", tmp_path)
    assert_same(load_file(tmp_path / "model.safetensors"), expected["tied"])
    tied().load_state_dict(load_file(tmp_path / "model.safetensors"))
    again = ("export", root / "tied" / "global_step1", tmp_path, "--dtype", "bf16", "--max-shard-size", "0.2KB")
    assert "pass --overwrite" in command(*again)
    command(*again, "--overwrite")
    weights, sizes = _read_shards(tmp_path)
    assert_same(weights, {name: t if name == "shift" else t.bfloat16() for name, t in expected["tied"].items()})
    assert max(sizes) <= 200 and not (tmp_path / "model.safetensors").exists()


def _peak_of_export(folder, out):
    from shardwise.checkpoint.export import export
    from shardwise.checkpoint.finding import open_checkpoint

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    export(open_checkpoint(DATA / "version1"), out / "warm", None, 1000)
    start, seen = resident(), [0]
    sys.setprofile(lambda _f, event, call: event == "c_call" and call.__name__ == "write" and seen.append(resident()))
    export(open_checkpoint(folder), out, None, 4 << 20)
    sys.setprofile(None)
    return max(seen) - start, len(seen)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_export_needs_neither_the_moments_nor_more_memory_than_a_shard(saved, tmp_path):
    root, expected = saved
    folder = shutil.copytree(root / "wide", tmp_path / "wide", ignore=shutil.ignore_patterns("*-training.*"))
    ((growth, samples),) = run_ranks(1, _peak_of_export, folder, tmp_path)
    assert samples > 64 and growth < 4 << 20  # the weights are 32 MiB
    assert_same(_read_shards(tmp_path)[0], expected["wide"])


def test_transformers_reads_an_export(command, tmp_path):
    from transformers import GPT2LMHeadModel

    (expected,) = run_ranks(1, _save_gpt2, tmp_path)
    command("export", tmp_path / "saves", tmp_path / "model", "--max-shard-size", "2KiB")
    model = GPT2LMHeadModel.from_pretrained(tmp_path / "model")
    assert_same(dict(model.state_dict()), expected)
    assert model.lm_head.weight is model.transformer.wte.weight


def _save_gpt2(root):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    model.config.save_pretrained(root / "model")
    engine_for(model, config_for(3)).save_checkpoint(root / "saves")
    return shardwise.full_state_dict(model)


def test_inspect_describes_and_verifies(command, tmp_path):
    folder = shutil.copytree(DATA / "version1", tmp_path / "copy")
    report = command("inspect", folder, "--verify", "--tensors")
    for fact in ("2 rank(s), ZeRO stage 3", "145 trained float32", "head.weight = embed.weight", "AdamW state"):
        assert fact in report
    assert "hidden.weight  [7, 7], float32, trained" in report and "every checksum matches" in report
    assert "DeepSpeed 0.20.3 on 2 rank(s), ZeRO stage 3" in command("inspect", DATA / "deepspeed/stage3", "--verify")
    (file,) = folder.glob("global_step3/*1-weights*")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert "all files are there" in command("inspect", folder)
    for arguments in (("inspect", folder, "--verify"), ("export", folder, tmp_path / "out", "--max-shard-size", "99")):
        assert f"error: {file} is damaged" in command(*arguments)
    assert list((tmp_path / "out").iterdir()) == []


def _save_large_weight(root):
    model = nn.Linear(1, 1)
    model.empty = nn.Parameter(torch.ones(0, 2))
    nn.init.constant_(model.bias, 1e5)
    engine_for(model, config_for(0)).save_checkpoint(root)


def test_export_does_not_turn_weights_into_infinities(command, tmp_path):
    run_ranks(1, _save_large_weight, tmp_path)
    assert "bias has values beyond the range of float16" in command("export", tmp_path, tmp_path, "--dtype", "fp16")
    command("export", tmp_path, tmp_path, "--dtype", "bf16")
    assert load_file(tmp_path / "model.safetensors")["empty"].shape == (0, 2)


def test_our_files_are_ordinary_safetensors():
    tensors = {key: t for path in DATA.glob("version1/global_step3/*0-*") for key, t in load_file(path).items()}
    assert torch.equal(tensors["weights/shift"], tied().shift)


@pytest.mark.parametrize(
    "content", [b"fp16\r\n", b"\xef\xbb\xbffp16", "fp16\r\n".encode("utf-16"), b" fp16/\n\n"], ids=repr
)
def test_latest_may_have_been_edited_by_hand(command, tmp_path, content):
    folder = shutil.copytree(DATA / "version1", tmp_path / "copy")
    (folder / "latest").write_bytes(content)
    assert "frozen.weight, frozen.bias" in command("inspect", folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent", "out"], "absent does not exist"),
        ([DATA, "out"], "has neither a `latest` file"),
        ([DATA / "version1/latest", "out"], "is a file; give the folder"),
        ([DATA / "version1", DATA / "version1/latest"], "is a file, and the export is a folder"),
        ([DATA / "version1", "out", "--tag", "x"], "the tags there are global_step3, fp16"),
        ([DATA / "version1", "out", "--dtype", "int8"], "--dtype must be"),
        *(([DATA / "version1", "out", "--max-shard-size", size], "must be a size") for size in ("1,5GB", "0", "big")),
    ],
)
def test_bad_arguments_are_named(command, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in command("export", *arguments)
    assert list(tmp_path.iterdir()) == []
