"""The arguments of saving and loading, background saves, and keeping the last few."""

import inspect
import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpointed import BF16, CLIENT_STATE, assert_same, engine_of, everything, settings, tied, train
from ranks import run_ranks
from safetensors.torch import load_file

import shardwise
from shardwise.checkpoint.finding import open_checkpoint


def test_the_signatures_begin_as_deepspeeds_do():
    expected = {
        "save_checkpoint": "save_dir tag client_state save_latest exclude_frozen_parameters",
        "load_checkpoint": "load_dir tag load_module_strict load_optimizer_states load_lr_scheduler_states "
        "load_module_only custom_load_fn allow_pickle",
        "save_16bit_model": "save_dir save_filename exclude_frozen_parameters",
    }
    for method, names in expected.items():
        assert list(inspect.signature(getattr(shardwise.Engine, method)).parameters)[1:] == names.split()


def _partial_loads(root):
    config = settings(3, **BF16)
    saver = train(engine_of(config), range(3))
    assert saver.load_checkpoint(root / "absent") == (None, None)
    saver.save_checkpoint(root, 7, CLIENT_STATE if dist.get_rank() == 0 else None, save_latest=False)
    assert saver.load_checkpoint(root) == (None, None)
    with pytest.raises(shardwise.CheckpointError, match="the tags there are 7"):
        saver.load_checkpoint(root, "8")
    saved, fresh = everything(saver), everything(engine_of(config, seed=1))

    def copy_by_hand(src, dst):
        for name, tensor in dst.state_dict().items():
            tensor.copy_(src[name])

    cases = [
        ({}, []),
        ({"custom_load_fn": copy_by_hand}, []),
        ({"load_optimizer_states": False}, ["state"]),
        ({"load_lr_scheduler_states": False}, ["rates"]),
        ({"load_module_only": True}, ["state", "rates", "counters"]),
    ]
    for options, untouched in cases:
        engine = engine_of(config, seed=1)
        path, client_state = engine.load_checkpoint(root, 7, **options)
        assert os.path.isfile(path)
        assert_same(client_state, CLIENT_STATE)
        assert_same(everything(engine), saved | {key: fresh[key] for key in untouched}, str(options))


def test_each_argument_of_load_leaves_out_what_it_says(tmp_path):
    run_ranks(2, _partial_loads, tmp_path)


def _other_models(root):
    saver = train(engine_of(settings(2, **BF16)), [0])
    with torch.no_grad():
        saver.hidden.bias.fill_(3)
    saver.save_checkpoint(root, exclude_frozen_parameters=True)
    assert "frozen.weight" not in open_checkpoint(root).weights
    grown = tied(seed=1)
    grown.hidden = torch.compile(grown.hidden, backend="eager")
    grown.new = torch.nn.Linear(2, 2)
    engine = engine_of(settings(3, **BF16), grown)
    before = shardwise.full_state_dict(grown)
    with pytest.raises(shardwise.CheckpointError, match=r"it lacks new.weight, new.bias\. To load"):
        engine.load_checkpoint(root)
    engine.load_checkpoint(root, load_module_strict=False)
    after = shardwise.full_state_dict(grown)
    assert after["hidden._orig_mod.bias"].eq(3).all()
    assert all(torch.equal(after[name], before[name]) for name in ("frozen.weight", "new.weight"))
    config = {"train_batch_size": 2, "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    inference = shardwise.initialize(model=tied(), config=config)[0]
    inference.load_checkpoint(root)
    assert_same(inference.module_state_dict()["embed.weight"], after["embed.weight"])


def test_frozen_weights_can_be_left_out_and_new_layers_added(tmp_path):
    run_ranks(2, _other_models, tmp_path)


def _half_weights(root):
    assert not engine_of(settings(3, **BF16)).save_16bit_model(root / "refused") and not (root / "refused").exists()
    for stage in (1, 3):
        engine = train(engine_of(settings(stage, {"stage3_gather_16bit_weights_on_model_save": True}, **BF16)), [0])
        assert engine.save_16bit_model(root / str(stage)) is True
        expected = dict(engine.module_state_dict())
        assert_same(dict(torch.load(root / str(stage) / "pytorch_model.bin")), expected)
        engine.save_16bit_model(root / str(stage), "model.safetensors", exclude_frozen_parameters=True)
        trained = {name: tensor for name, tensor in expected.items() if not name.startswith("frozen")}
        assert_same(load_file(root / str(stage) / "model.safetensors"), trained)
        assert trained["head.weight"].dtype == torch.bfloat16


def test_save_16bit_model(tmp_path):
    run_ranks(2, _half_weights, tmp_path)


def _in_background(root):
    engine = train(engine_of(settings(3, shardwise={"background_save": True, "keep_last_checkpoints": 2})), [0])
    saved, client_state, disk, fsync = everything(engine), {"seen": torch.zeros(2)}, threading.Event(), os.fsync
    with mock.patch("os.fsync", lambda descriptor: (disk.wait(60), fsync(descriptor))):
        engine.save_checkpoint(root / "run", "best1", client_state)
        train(engine, [1, 2])
        client_state["seen"] += 1
        assert not (root / "run" / "best1").exists()
        dist.barrier()
        disk.set()
        assert engine.load_checkpoint(root / "run")[1]["seen"].eq(0).all()
    assert_same(everything(engine), saved)
    for batch in range(4):
        train(engine, [batch]).save_checkpoint(root / "run", save_latest=batch == 0)
    engine.wait_for_checkpoint()
    assert sorted(os.listdir(root / "run")) == ["best1", "global_step2", "global_step4", "global_step5", "latest"]
    engine.save_checkpoint(root / "run" / "latest")
    with pytest.raises(shardwise.CheckpointError, match="was not saved"):
        engine.save_checkpoint(root / "run")
    engine.save_checkpoint(root / "last")
    dist.destroy_process_group()  # as scripts do, with no thought of a save that is still running
    engine.wait_for_checkpoint()
    assert open_checkpoint(root / "last").step == 5


def test_training_goes_on_during_a_background_save_and_old_tags_go(tmp_path):
    run_ranks(2, _in_background, tmp_path)
