"""A resumed run goes on as the uninterrupted one does, whatever the layouts."""

import itertools
import logging
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from checkpointed import (
    BF16,
    CLIENT_STATE,
    FP16,
    assert_same,
    engine_of,
    everything,
    loss_on,
    settings,
    tied,
    train,
    two_groups,
)
from loops import Loop
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from twin import STAGES, Mlp, adamw, config_for, engine_for, plain_loss, seeded, train_step

import shardwise

RANK_COUNTS = (1, 2, 3)


def _layouts():
    layouts = {f"stage{stage}": settings(stage) for stage in STAGES}
    if dist.get_world_size() == 2:
        layouts["replicas"] = settings(3, {"mics_shard_size": 1})
    return layouts


def _plain_run(batches, unfreeze_at=None, freeze_at=None):
    """The oracle, with the rates that WarmupDecayLR is documented to give."""
    model = tied()
    groups = two_groups(model)
    groups[0]["params"].append(model.frozen.weight)
    groups[1]["params"].append(model.frozen.bias)
    optimizer = torch.optim.AdamW(groups, eps=1e-4)
    for batch, height in zip(range(batches), [0, 0, 1, 1, 0.9, 0.8], strict=False):
        model.frozen.requires_grad_(unfreeze_at is not None and batch >= unfreeze_at)
        model.hidden.requires_grad_(freeze_at is None or batch < freeze_at)
        for group in optimizer.param_groups:
            group["lr"] = 0.005 + 0.015 * height
        loss_on(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict())


def _save_each_layout(root):
    for name, config in _layouts().items():
        engine = train(engine_of(config), range(3))
        assert engine.save_checkpoint(root / f"{dist.get_world_size()}-{name}") is True
        expected = everything(train(engine, range(3, 6)))
        resumed = engine_of(config, seed=1)
        resumed.load_checkpoint(root / f"{dist.get_world_size()}-{name}")
        assert_same(everything(train(resumed, range(3, 6))), expected)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("saves")
    for count in RANK_COUNTS:
        run_ranks(count, _save_each_layout, root)
    return root


def test_the_same_layout_resumes_to_the_bit(saves):
    assert len(list(saves.glob("*/global_step3/manifest.json"))) == 13
    assert (saves / "2-stage3" / "latest").read_text() == "global_step3"


def _load_each(root):
    expected = _plain_run(6)
    for config in _layouts().values():
        engine = engine_of(config, seed=1)
        for folder in sorted(root.iterdir()):  # one engine, so each load also has to undo the training before it
            engine.load_checkpoint(folder)
            train(engine, range(3, 6))
            assert (engine.global_steps, engine.global_samples) == (6, 36)
            torch.testing.assert_close(shardwise.full_state_dict(engine.module), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("count", RANK_COUNTS)
def test_every_layout_loads_every_other(saves, count):
    run_ranks(count, _load_each, saves)


def _hybrid(source, target):
    for zero in ({"mics_shard_size": 2}, {"zero_hpz_partition_size": 2}):
        engine = engine_of(settings(3, zero, train_batch_size=4, **BF16), seed=1)
        engine.load_checkpoint(source)
        engine.save_checkpoint(target / next(iter(zero)))
        plain = engine_of(settings(3, train_batch_size=4, **BF16), seed=2)
        plain.load_checkpoint(target / next(iter(zero)))
        assert_same(everything(engine), everything(plain))
        assert loss_on(engine, 9) == loss_on(plain, 9)


def test_two_by_two_meshes_write_each_element_once(saves, tmp_path):
    from shardwise.checkpoint.finding import open_checkpoint

    run_ranks(4, _hybrid, saves / "3-stage1", tmp_path)
    for path in [*tmp_path.glob("*/*/manifest.json"), saves / "3-stage0/global_step3/manifest.json"]:
        checkpoint = open_checkpoint(path.parent)
        for tensor in map(checkpoint.tensor, checkpoint.manifest.tensors):
            assert sum(piece.stop - piece.start for piece in tensor.boxes[None]) == np.prod(tensor.shape)
        writers = {piece.file for tensor in checkpoint.weights.values() for piece in tensor.boxes[None]}
        assert len(writers) == checkpoint.ranks


def _refrozen(folder):
    for stage in (1, 3):
        model = tied(seed=1)
        model.frozen.requires_grad_(True)
        model.hidden.requires_grad_(False)
        engine = engine_of(settings(stage), model)
        engine.load_checkpoint(folder)
        assert shardwise.safe_get_full_optimizer_state(model.frozen.weight, "exp_avg") is None
        train(engine, range(3, 6))
        expected = _plain_run(6, unfreeze_at=3, freeze_at=3)
        torch.testing.assert_close(shardwise.full_state_dict(model), expected, rtol=0, atol=1e-5)


def test_layers_can_be_frozen_and_unfrozen(saves):
    run_ranks(1, _refrozen, saves / "2-stage3")


def _error_beside_movement(model):
    """The distance from the plain run after 6 batches, as a share of how far that run moved in its last 2."""
    state, end, start = shardwise.full_state_dict(model), _plain_run(6), _plain_run(4)
    error, movement = (torch.cat([(one[name] - end[name]).flatten() for name in end]).norm() for one in (state, start))
    return float(error / movement)


def _precisions(source, root):
    pure = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}}
    exact = engine_of(settings(1), seed=1)
    exact.load_checkpoint(source)
    for number, (stage, precision) in enumerate([(0, BF16), (2, FP16), (3, BF16), (2, pure)]):
        engine = engine_of(settings(stage, **precision), seed=1)
        engine.load_checkpoint(source)
        kept = torch.bfloat16 if precision is pure else torch.float32
        for get in (
            shardwise.safe_get_full_fp32_param,
            lambda p: shardwise.safe_get_full_optimizer_state(p, "exp_avg"),
        ):
            assert torch.equal(get(engine.hidden.weight), get(exact.hidden.weight).to(kept).float())
        half = engine.module_state_dict()["hidden.weight"]
        assert torch.equal(half, exact.module_state_dict()["hidden.weight"].to(half.dtype))
        train(engine, [3]).save_checkpoint(root / str(number))
        resumed = engine_of(settings(stage, **precision), seed=2)
        resumed.load_checkpoint(root / str(number))
        assert_same(everything(train(resumed, [4, 5])), everything(train(engine, [4, 5])))
        widened = engine_of(settings(3), seed=2)
        widened.load_checkpoint(root / str(number))
        train(widened, [4, 5])
        assert _error_beside_movement(widened.module) < 0.1, precision
        without_moments = engine_of(settings(3), seed=2)
        without_moments.load_checkpoint(root / str(number), load_optimizer_states=False)
        assert _error_beside_movement(train(without_moments, [4, 5]).module) > 0.3


def test_precision_can_change(saves, tmp_path):
    run_ranks(2, _precisions, saves / "3-stage2", tmp_path)


class Noisy(Mlp):
    """All that differs by rank: statistics, dropout, and state of the model's own."""

    def __init__(self):
        super().__init__(depth=1)
        self.norm = nn.BatchNorm1d(5)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        noise = random.random() + np.random.rand() + self.calls % 3
        return super().forward(nn.functional.dropout(self.norm(x), 0.3)) * self.scale + noise

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def _noisy_run(stage, folder, resume):
    """Ten steps over three epochs with one overflow, and a save in the middle of an epoch and of a window."""
    model, rank = seeded(Noisy, seed=resume), dist.get_rank()
    optimizer = adamw(model.parameters())
    fp16 = {"enabled": True, "auto_cast": True, "initial_scale_power": 5, "loss_scale_window": 3}
    engine, _, loader, scheduler = shardwise.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10),
        training_data=torch.randn(56, 5, generator=torch.Generator().manual_seed(0)),
        config=config_for(stage, 2, fp16=fp16),
    )
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(10 * resume + rank)
    first_epoch = engine.load_checkpoint(folder)[1]["epoch"] if resume else 0
    trace = {}
    for epoch in range(first_epoch, 3):
        for batch in loader:
            loss = engine(batch).float().square().mean()
            engine.backward(loss * (1e9 if engine.micro_steps == 6 and rank else 1), weight=3 + rank + epoch)
            engine.step()
            trace[engine.micro_steps] = (loss.item(), scheduler.get_last_lr(), engine.optimizer.cur_scale)
            if engine.micro_steps == 11:
                engine.save_checkpoint(folder, client_state={"epoch": epoch})
    return {step: seen for step, seen in trace.items() if step > 11}, everything(engine)


def _noisy_runs(root, resume):
    return [_noisy_run(stage, root / str(stage), resume) for stage in STAGES]


def test_schedule_scale_data_and_randomness_resume_in_new_processes(tmp_path):
    whole, resumed = (run_ranks(2, _noisy_runs, tmp_path, resume) for resume in (0, 1))
    assert_same(resumed, whole)
    (trace, first), (_, second) = whole[0][0], whole[1][0]
    assert list(trace) == list(range(12, 22)) and first["counters"]["skipped_steps"] == 1
    assert len({scale for *_, scale in trace.values()}) > 1
    assert not torch.equal(first["weights"]["norm.running_mean"], second["weights"]["norm.running_mean"])


def _window(folder, stage, accumulation, weighted, first, stop):
    """A window is 24 samples, which `first` and `stop` count."""
    ranks = dist.get_world_size()
    micro = 24 // (accumulation * ranks)
    config = config_for(stage, accumulation, train_micro_batch_size_per_gpu=micro)
    engine = engine_for(seeded(Mlp, seed=first), config)
    engine.load_checkpoint(folder)
    for start in range(first + dist.get_rank() * micro, stop, micro * ranks):
        loss = (engine(_SAMPLES[start : start + micro]) - 1).square().mean()
        engine.backward(loss, weight=micro if weighted else None)
        engine.step()
    if not first:
        engine.save_checkpoint(folder)
    return shardwise.full_state_dict(engine.module), engine.global_samples


_SAMPLES = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))


def _windows(root, *arguments):
    return [_window(root / str(weighted), *arguments[:2], weighted, *arguments[2:]) for weighted in (False, True)]


def test_half_a_window_is_finished_on_another_layout(tmp_path):
    model = seeded(Mlp)
    (model(_SAMPLES) - 1).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.01).step()
    run_ranks(2, _windows, tmp_path, 1, 2, 0, 12)
    for count, stage, accumulation in ((1, 0, 4), (3, 3, 2)):
        for weights, samples in run_ranks(count, _windows, tmp_path, stage, accumulation, 12, 24)[0]:
            torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=1e-6)
            assert samples == 24
    assert "gradients are dropped" in run_ranks(1, _logged, _window, tmp_path / "False", 0, 3, False, 12, 12)[0]


def _logged(function, *arguments):
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("shardwise").addHandler(handler)
    function(*arguments)
    return "\n".join(messages)


def _batches(folder, count, drop_last=False):
    config = settings(0, dataloader_drop_last=drop_last)
    engine, _, loader, _ = shardwise.initialize(model=tied(), training_data=torch.arange(23), config=config)
    engine.load_checkpoint(folder)
    stream = itertools.chain.from_iterable(itertools.repeat(loader))
    seen = [batch.tolist() for batch in itertools.islice(stream, count)]
    engine.save_checkpoint(folder)
    return seen


def test_the_data_goes_on_at_another_rank_count(tmp_path):
    def union(ranks):
        return [sorted(itertools.chain(*batch)) for batch in zip(*ranks, strict=True)]

    expected = union(run_ranks(2, _batches, tmp_path / "whole", 11))
    legs = [union(run_ranks(count, _batches, tmp_path / "legs", steps)) for count, steps in ((1, 2), (3, 2), (2, 7))]
    assert list(itertools.chain(*legs)) == expected
    assert set(itertools.chain(*expected[:4])) == set(range(23)) and expected[:4] != expected[4:8]


def _counted_passes(folder, drop_last):
    def build():
        config = settings(0, dataloader_drop_last=drop_last)
        engine, _, loader, _ = shardwise.initialize(model=tied(), training_data=torch.arange(23), config=config)
        return engine, lambda: [batch.tolist() for batch in itertools.islice(loader, len(loader))]

    engine, one_pass = build()
    first = one_pass()
    engine.save_checkpoint(folder)
    second = one_pass()
    engine, one_pass = build()
    engine.load_checkpoint(folder)
    assert one_pass() == second != first and len(second) == 4 - drop_last


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_pass_that_stops_at_its_last_batch_ends_the_epoch(tmp_path, drop_last):
    run_ranks(1, _counted_passes, tmp_path, drop_last)


def _draws(folder, seeds, save):
    engine, draws = engine_of(settings(0)), []
    for seed in seeds:
        torch.manual_seed(seed * (1 + dist.get_rank()))
        engine.save_checkpoint(folder) if save else engine.load_checkpoint(folder)
        draws.append(torch.rand(1).item())
    return draws


def test_new_ranks_share_a_random_stream_only_if_the_script_makes_them(tmp_path):
    ((saved,),) = run_ranks(1, _draws, tmp_path, [7], True)
    first, second = run_ranks(2, _draws, tmp_path, [0, 1], False)
    assert first == [saved, saved] and second[0] == saved != second[1]


class Counting(torch.optim.SGD):
    """Counts its steps in both of the places outside a parameter's state that optimizers use."""

    steps = 0

    def step(self):
        self.steps += 1
        self.state["k"] = self.state.get("k", 0) + 1
        for group in self.param_groups:
            group["lr"] = 0.1 / (self.steps + self.state["k"])
        super().step()

    def state_dict(self):
        return {**super().state_dict(), "steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        super().load_state_dict(state)


def _optimizers(root):
    makers = [
        lambda ps: torch.optim.SGD(ps, lr=0.1, momentum=0.9),
        lambda ps: torch.optim.Adagrad(ps, lr=0.1, eps=1e-4),
        lambda ps: torch.optim.NAdam(ps, eps=1e-4),
        lambda ps: torch.optim.ASGD(ps),
        lambda ps: Counting(ps, momentum=0.9),
        lambda ps: torch.optim.Adafactor(ps),
    ]
    for number, make in enumerate(makers):
        stages = (0, 0) if make is makers[-1] else (3, 0) if number % 2 else (0, 2)
        models = [seeded(Mlp, 1, seed=seed) for seed in (0, 1)]
        for model in models:
            model.unused = nn.Parameter(torch.ones(3))
            model.empty = nn.Parameter(torch.ones(0, 2))
        saver, loader = (engine_for(m, config_for(stage), make) for m, stage in zip(models, stages, strict=True))
        for batch in range(4):
            if batch == 2:
                saver.save_checkpoint(root / str(number))
                loader.load_checkpoint(root / str(number))
            for engine in (saver, loader):
                train_step(engine, plain_loss, batch)
        torch.testing.assert_close(*(shardwise.full_state_dict(model) for model in models), rtol=0, atol=1e-6)


def test_other_optimizers_resume_whatever_the_shape_of_their_state(tmp_path):
    run_ranks(2, _optimizers, tmp_path)


def _by_hand(mesh_shape, ignore_gain=False):
    model = tied(seed=1)
    mesh = init_device_mesh("cpu", mesh_shape)
    shardwise.fully_shard(model.hidden, mesh=mesh)
    shardwise.fully_shard(model, mesh=mesh, ignored_params=[model.gain] if ignore_gain else None)
    groups = [
        {"params": [model.embed.weight, model.hidden.weight]},
        {"params": [model.gain, model.hidden.bias, model.head.bias]},
    ]
    return model, torch.optim.AdamW(groups, lr=1.0)


def _steps_by_hand(model, optimizer, batches):
    for batch in batches:
        for group in optimizer.param_groups:
            group["lr"] = {3: 0.02, 4: 0.0185, 5: 0.017}[batch]
        loss_on(model, batch, dist.get_rank(), dist.get_world_size()).backward()
        if not hasattr(model.gain, "_shardwise"):
            dist.all_reduce(model.gain.grad.div_(dist.get_world_size()))
        shardwise.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return shardwise.full_state_dict(model)


def _fully_shard(source, root):
    for number, layout in enumerate([((2,), False), ((2, 1), False), ((2,), True)]):
        folder = root / str(number)
        model, optimizer = _by_hand(*layout)
        shardwise.load_checkpoint(source, model, optimizer)
        _steps_by_hand(model, optimizer, [3])
        shardwise.save_checkpoint(folder, model, optimizer, tag=4, client_state={"step": 4}, background=number == 1)
        expected = _steps_by_hand(model, optimizer, [4, 5])
        shardwise.wait_for_checkpoint(model)
        torch.testing.assert_close(expected, _plain_run(6), rtol=0, atol=1e-5)
        again = _by_hand(*layout)
        path, client_state = shardwise.load_checkpoint(folder, *again)
        assert (Path(path).parent, client_state) == (folder / "4", {"step": 4})
        assert_same(_steps_by_hand(*again, [4, 5]), expected)
        engine = engine_of(settings(1), seed=2)
        engine.load_checkpoint(folder)
        engine.lr_scheduler.step(3)
        torch.testing.assert_close(shardwise.full_state_dict(train(engine, [4, 5]).module), expected, rtol=0, atol=1e-5)
    optimizer.inner = torch.optim.SGD(model.parameters())
    with pytest.raises(shardwise.CheckpointError, match="holds another optimizer"):
        shardwise.save_checkpoint(root, model, optimizer, tag=1)
    blocks_only = tied()
    for block in (blocks_only.frozen, blocks_only.hidden):
        shardwise.fully_shard(block)
    with pytest.raises(shardwise.CheckpointError, match="shard the whole model"):
        shardwise.save_checkpoint(root, blocks_only, tag=1)


def test_fully_shard_and_the_engine_read_each_other(saves, tmp_path):
    run_ranks(2, _fully_shard, saves / "3-stage2", tmp_path)


def _version_1():
    """Two ranks saved it at stage 3, in the middle of the fourth window, having taken one batch from the loader."""
    folder = Path(__file__).parents[1] / "data" / "version1"
    model, config = tied(seed=1), settings(0, gradient_accumulation_steps=2)
    engine, _, loader, _ = shardwise.initialize(
        model=model, model_parameters=two_groups(model), training_data=torch.arange(23), config=config
    )
    order = list(loader)
    assert_same(engine.load_checkpoint(folder)[1], CLIENT_STATE)
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(5))
    assert_same(list(loader), order[1:])
    train(engine, [3, 4, 4, 5, 5])
    torch.testing.assert_close(shardwise.full_state_dict(model), _plain_run(6), rtol=0, atol=1e-5)
    assert (engine.global_steps, engine.global_samples, engine.micro_steps) == (6, 72, 12)
    half = engine_of(settings(3, **FP16))
    half.load_checkpoint(folder, "fp16")
    assert (half.optimizer.cur_scale, half.optimizer.scaler.clean_steps) == (32, 4)


def test_the_first_format_still_loads():
    """tests/data/version1 is never written again."""
    run_ranks(1, _version_1)


class Growing(Mlp):
    """A complex weight, and a quantiser whose buffers take their size from the first batch."""

    def __init__(self):
        super().__init__()
        self.mixer = nn.Parameter(torch.randn(5, 5, dtype=torch.cfloat))
        self.observer = torch.ao.quantization.MovingAveragePerChannelMinMaxObserver(0.1, ch_axis=1)

    def forward(self, x):
        x = self.observer((x.cfloat() @ self.mixer).abs())
        return super().forward(x / self.observer.max_val)


def _growing(folder):
    first, resumed = Loop(2, Growing, adamw), Loop(3, Growing, adamw)
    first.train([0, 1])
    first.engine.save_checkpoint(folder)
    resumed.engine.load_checkpoint(folder)
    for loop in (first, resumed):
        loop.train([2])
    torch.testing.assert_close(*(shardwise.full_state_dict(loop.model) for loop in (first, resumed)))


def test_complex_parameters_and_buffers_that_change_size_resume(tmp_path):
    run_ranks(2, _growing, tmp_path)
