"""Checkpoints of offloaded state, and of optimizers that keep each parameter's state whole on one rank."""

import functools
import sys

import pytest
import torch
from checkpointed import BF16, assert_same
from offloading import offloaded, on_disk, resident_offloaded_bytes, rmsprop, wide
from ranks import run_ranks
from twin import Twin, adamw, config_for, engine_for, plain_loss, seeded, train_step

import shardwise
from shardwise.optim.plain import Lamb

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="offload to disk needs Linux")

OPTIMIZERS = (Lamb, torch.optim.Adafactor, rmsprop)


def _one_batch(model, _, batch):
    """Gradients are then the same to the bit on 1 and 2 ranks, as quantised state needs."""
    return plain_loss(model, 0, batch)


def _leg(make_optimizer, root, stage, device, batch):
    """Take one step from where the last leg ended, and compare with one process that never stopped."""
    zero = offloaded(device, root / "offloaded") if device else None
    engine = engine_for(seeded(wide, seed=batch), config_for(stage, zero=zero), make_optimizer)
    engine.load_checkpoint(root / make_optimizer.__name__)
    train_step(engine, _one_batch, batch)
    engine.save_checkpoint(root / make_optimizer.__name__)
    twin = Twin(seeded(wide), make_optimizer)
    for number in range(batch + 1):
        twin.step_on(_one_batch, [(0, number)])
    twin.assert_matches(engine, atol=1e-6)


def _legs(root, *layout):
    for make_optimizer in OPTIMIZERS:
        _leg(make_optimizer, root, *layout)


def test_whole_tensor_state_and_offload_resume_on_any_layout(tmp_path):
    for batch, (count, stage, device) in enumerate([(2, 3, "nvme"), (1, 0, None), (3, 1, "cpu"), (2, 3, "nvme")]):
        run_ranks(count, _legs, tmp_path, stage, device, batch)


def _stays_on_disk(root, background):
    config = config_for(3, 2, offloaded("nvme", root / "offloaded"), shardwise={"background_save": background})
    saver, loader = (engine_for(seeded(wide, seed=seed), config | BF16, adamw, inputs_to_half=[0]) for seed in (0, 1))
    for batch in range(3):
        train_step(saver, plain_loss, batch)
    saver.save_checkpoint(root / "saves")
    saver.wait_for_checkpoint()
    assert resident_offloaded_bytes() == 0
    loader.load_checkpoint(root / "saves")
    assert resident_offloaded_bytes() == 0
    assert on_disk(loader) == on_disk(saver) and min(on_disk(loader)) > 0.8
    for engine in (saver, loader):
        train_step(engine, plain_loss, 3)
    assert_same(shardwise.full_state_dict(loader.module), shardwise.full_state_dict(saver.module))


@pytest.mark.parametrize("background", [False, True])
def test_state_on_disk_is_not_left_in_memory(tmp_path, background):
    run_ranks(2, _stays_on_disk, tmp_path, background)


def _bitsandbytes(root):
    from offline_bitsandbytes import bnb

    optim = bnb.optim

    for batch, (stage, device) in enumerate([(3, "nvme"), (0, None), (1, "cpu")]):
        _leg(optim.AdamW8bit, root, stage, device, batch)
    namesakes = [
        (torch.optim.AdamW, optim.AdamW),
        (functools.partial(optim.Adam, optim_bits=8), optim.Adam),
        (optim.Lion, optim.Adam),
    ]
    for saving, loading in namesakes:
        saver = engine_for(seeded(wide), config_for(1), saving)
        train_step(saver, plain_loss, 0)
        saver.save_checkpoint(root)
        with pytest.raises(shardwise.CheckpointError, match="load_optimizer_states=False"):
            engine_for(seeded(wide), config_for(1), loading).load_checkpoint(root)


def test_quantised_state_resumes_and_is_not_mistaken_for_that_of_a_namesake(tmp_path):
    run_ranks(2, _bitsandbytes, tmp_path)
