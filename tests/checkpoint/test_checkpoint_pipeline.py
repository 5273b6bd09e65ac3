"""Checkpoints of pipelines, whose ranks hold different layers."""

import os

import pytest
import torch
import torch.distributed as dist
from checkpointed import assert_same
from pipelines import WIDTH, WORDS, Block, Job, Plain, layers, loss_fn, micro_batch
from ranks import run_ranks
from safetensors.torch import load_file
from torch import nn
from twin import adamw, config_for, engine_for

import shardwise
from shardwise import CheckpointError, LayerSpec, PipelineModule
from shardwise.checkpoint.export import export
from shardwise.checkpoint.finding import open_checkpoint


class Shifted(Block):
    """With a buffer and extra state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.randn(WIDTH))
        self.gain = torch.rand(())

    def forward(self, x):
        return super().forward(x + self.shift) * (1 + self.gain)

    def get_extra_state(self):
        return self.gain

    def set_extra_state(self, state):
        self.gain = state


def _shifted():
    torch.manual_seed(0)  # so that a stage's ranks have the same extra state
    return layers(block=Shifted)


def _ready_made():
    """Tied by sharing a parameter, so that it has another name on each stage."""
    words, head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
    head.weight = words.weight
    return [words, Block(), Block(), head]


def _by_size(parameters):
    tensors = list(parameters)
    groups = [[p for p in tensors if p.dim() == 2], [p for p in tensors if p.dim() < 2]]
    return adamw([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0, "lr": 0.03}])


def _without_empty_groups(parameters):
    return adamw([group for group in _by_size(parameters).param_groups if group["params"]])


def _resumed(saved, folder, *arguments, **options):
    job = Job(*arguments, count=4 * arguments[0] // saved.module.num_stages, **options)
    for buffer in job.module.buffers():
        buffer.zero_()
    for module in (module for module in job.module.modules() if isinstance(module, Shifted)):
        module.gain = torch.zeros(())
    job.engine.load_checkpoint(folder)
    job.twin, job.seen = saved.twin, saved.seen
    return job


def _other_stage_counts(root):
    for specs in (_shifted, _ready_made):
        job = Job(2, 3, specs, count=4, optimizer=_by_size)
        for number, (stages, zero) in enumerate([(4, 0), (1, 2), (2, 1)]):
            job.assert_trains_alike(1)
            job.engine.save_checkpoint(folder := root / f"{specs.__name__}{number}")
            job = _resumed(job, folder, stages, zero, specs=specs, optimizer=_by_size)
        job.assert_trains_alike(1)
        job.assert_ties_are_equal()

    job.engine.save_checkpoint(root / "last")
    assert job.engine.save_16bit_model(root, "whole.safetensors")
    expected = dict(job.twin.model.state_dict())
    torch.testing.assert_close(load_file(root / "whole.safetensors"), expected, rtol=0, atol=1e-5)
    plain = engine_for(Plain(_ready_made()), config_for(3), _by_size)
    plain.load_checkpoint(root / "last")
    job.twin.assert_matches(plain)
    plain.set_train_batch_size(2 * plain.train_batch_size())
    plain.backward(loss_fn(plain(micro_batch(0, 0)[0]), micro_batch(0, 0)[1]))
    plain.step()
    plain.save_checkpoint(root / "inside a window")
    _resumed(job, root / "inside a window", 2, 2, specs=_ready_made, optimizer=_by_size).assert_trains_alike(1)
    with pytest.raises(CheckpointError, match=r"the model lacks 4\."):
        Job(2, 1, lambda: layers(3, Shifted), optimizer=_by_size).engine.load_checkpoint(root / "_shifted0")

    # Only the last stage has vectors, so the stages' groups differ.
    def uneven():
        return [LayerSpec(nn.Embedding, WORDS, WIDTH), LayerSpec(nn.Linear, WIDTH, WORDS)]

    job = Job(2, 1, uneven, count=4, optimizer=_without_empty_groups)
    job.engine.train_batch(job.next_batches()[0])
    for group in job.engine.optimizer.param_groups:
        group["lr"] /= 2
    job.engine.lr_scheduler = torch.optim.lr_scheduler.StepLR(job.engine.basic_optimizer, 5)
    job.engine.save_checkpoint(root / "uneven")
    whole = Job(1, 1, uneven, optimizer=_without_empty_groups).engine
    whole.lr_scheduler = torch.optim.lr_scheduler.StepLR(whole.basic_optimizer, 5)
    with pytest.raises(CheckpointError, match="stages had different parameter groups"):
        whole.load_checkpoint(root / "uneven")
    for stages in (1, 2):
        resumed = _resumed(job, root / "uneven", stages, 2, specs=uneven, optimizer=_without_empty_groups)
        assert resumed.engine.get_lr() == [0.005, 0.015][: 2 if resumed.engine.is_last_stage() else 1]


def _with_dropout(seed, **settings):
    torch.manual_seed(seed)
    specs = layers(2)
    specs.insert(2, LayerSpec(nn.Dropout, 0.3))
    options = {"partition_method": "uniform", "loss_fn": loss_fn, "seed_layers": True}
    module, config = PipelineModule(specs, 2, **options), config_for(2, 2, **settings)
    data = [tuple(each[0] for each in micro_batch(0, 6 * number)) for number in range(40)]
    return shardwise.initialize(model=module, optimizer=adamw, config=config, training_data=data)[0]


def _to_the_bit(root):
    os.environ["LOCAL_RANK"] = str(dist.get_rank() % 2)
    saving = {"auto_save": {"path": str(root / f"disk{dist.get_rank() // 2}"), "every_steps": 2, "on_signals": False}}
    common = {"checkpoint": {"use_node_local_storage": True}, "scheduler": {"type": "WarmupLR"}}
    first = _with_dropout(0, shardwise={**saving, "background_save": True}, **common)
    losses = [first.train_batch() for _ in range(3)]
    first.wait_for_checkpoint()
    resumed = _with_dropout(1, **common)
    resumed.load_checkpoint(saving["auto_save"]["path"])
    assert_same(resumed.train_batch(), losses[2])
    assert_same(*(shardwise.full_state_dict(engine.module) for engine in (first, resumed)))
    with pytest.raises(shardwise.RankMismatchError, match="save_checkpoint"):
        first.save_checkpoint(root) if first.is_first_stage() else first.train_batch()


def _both(root):
    _other_stage_counts(root)
    _to_the_bit(root)


def test_a_pipeline_resumes_with_any_number_of_stages_and_exports_whole(tmp_path):
    run_ranks(4, _both, tmp_path, timeout=240)
    [path] = export(open_checkpoint(tmp_path / "_shifted1"), tmp_path / "out", None, 1 << 30)
    assert load_file(path).keys() == Plain(layers(block=Shifted)).state_dict().keys()
