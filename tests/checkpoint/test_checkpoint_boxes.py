"""Parameters that are cut into boxes, and the format that describes them."""

import itertools
import math
import random
import runpy
from pathlib import Path
from unittest import mock

import checkpointed
import torch
import torch.distributed as dist
from boxed import CUTS, boxes_of, dividing, plain_run, separable_engine, train
from checkpointed import CLIENT_STATE, assert_same
from ranks import run_ranks
from safetensors.torch import load_file

import shardwise
from shardwise.checkpoint.deepspeed_layouts import joined
from shardwise.checkpoint.export import export
from shardwise.checkpoint.finding import open_checkpoint
from shardwise.checkpoint.regions import Box, Region
from shardwise.checkpoint.stored import StoredTensor
from shardwise.sharding.boxes import Division

DATA = Path(__file__).parents[1] / "data"


def _random_boxes(rng, shape):
    if rng.random() < 0.2:
        return [None]
    dim = rng.randrange(len(shape))
    edges = sorted({0, shape[dim], *(rng.randrange(shape[dim]) for _ in range(4))})
    parts = list(itertools.starmap(range, itertools.pairwise(edges)))
    rng.shuffle(parts)
    count = rng.randint(1, len(parts))
    return [Box(dim, tuple(parts[number::count])) for number in range(count)]


def _flat(whole, box):
    indices = box and torch.tensor([index for part in box.ranges for index in part])
    return (whole.index_select(box.dim, indices) if box else whole).flatten()


def test_any_run_of_any_box_is_read_from_any_other_boxes():
    rng = random.Random(0)
    for _ in range(400):
        shape = tuple(rng.randint(1, 6) for _ in range(rng.randint(1, 4)))
        whole, boxes = torch.arange(float(math.prod(shape))).view(shape), {}
        for box in _random_boxes(rng, shape):
            flat = _flat(whole, box)
            boxes[box] = joined("w", flat.shape, flat.split(rng.randint(1, len(flat)))).boxes[None]
        box = rng.choice(_random_boxes(rng, shape))
        start, stop = sorted(rng.randint(0, len(_flat(whole, box))) for _ in range(2))
        room = torch.full((stop - start + 2,), -1, dtype=rng.choice([torch.float32, torch.float64]))
        with mock.patch("shardwise.checkpoint.stored._CONVERTED_AT_ONCE", rng.choice([1, 7, 1000])):
            StoredTensor("w", shape, whole.dtype, boxes).read_into(room[1:-1], Region(shape, start, stop, box))
        assert room.tolist() == [-1, *_flat(whole, box)[start:stop].tolist(), -1]


def _assert_trained(engine, batches, **options):
    torch.testing.assert_close(shardwise.full_state_dict(engine.module), plain_run(batches, **options))


def _adafactor(parameters):
    return torch.optim.Adafactor(parameters, lr=0.05)


def _between_cuts(root):
    for number, (first, second) in enumerate(itertools.product(CUTS, CUTS)):
        zero = {"mics_shard_size": 2} if number % 3 == 0 else {}
        saver = train(separable_engine(first, number % 4, zero=zero), range(3))
        saver.save_checkpoint(root / str(number))
        reader = separable_engine(second, (number + number // 4) % 4, seed=1)
        reader.load_checkpoint(root / str(number))
        _assert_trained(train(reader, range(3, 6)), 6)
    # All of its state for a parameter lies on one rank.
    train(separable_engine("columns", 3, make_optimizer=_adafactor), range(2)).save_checkpoint(root / "whole")
    reader = separable_engine("rows", 1, seed=1, make_optimizer=_adafactor)
    reader.load_checkpoint(root / "whole")
    _assert_trained(train(reader, range(2, 4)), 4, make_optimizer=_adafactor)


def test_weights_state_and_unapplied_gradients_pass_between_any_cuts(tmp_path):
    run_ranks(4, _between_cuts, tmp_path)
    for number in range(0, len(CUTS) ** 2, len(CUTS)):
        [path] = export(open_checkpoint(tmp_path / str(number)), tmp_path / f"out{number}", None, 1 << 30)
        torch.testing.assert_close(load_file(path), plain_run(2))


def _into_boxes():
    sources = [(DATA / "version1", 2), (DATA / "deepspeed" / "stage2", 1), (DATA / "deepspeed" / "stage3", 1)]
    for (folder, accumulation), stage in itertools.product(sources, (1, 3)):
        config = checkpointed.settings(stage, gradient_accumulation_steps=accumulation)
        plain, model = checkpointed.engine_of(config, seed=1), checkpointed.tied(seed=2)
        halves = ((range(2), range(4, 7)), (range(2, 4),))
        with dividing({p: Division(boxes_of(p.shape, 1, halves)) for p in model.parameters() if p.dim() == 2}):
            boxed = checkpointed.engine_of(config, model)
        for engine in (plain, boxed):
            engine.load_checkpoint(folder)
        assert_same(checkpointed.everything(boxed), checkpointed.everything(plain))


def test_version_1_and_deepspeed_load_into_boxes():
    run_ranks(2, _into_boxes)


def test_layouts_do_not_grow_with_the_ranks_and_a_rank_finds_only_its_own_files(tmp_path):
    simulated = runpy.run_path(str(DATA.parents[1] / "benchmarks" / "large_checkpoint.py"))
    for ranks, tensor in itertools.product((64, 512), (1, 4)):
        simulated["write_manifest"](tmp_path, list(simulated["reports_of"](ranks, tensor, 2)))
        for rank in (0, 37, ranks - 1):
            regions = simulated["regions_of"](rank, ranks, tensor, 2)
            checkpoint, pieces = simulated["open_and_locate"](tmp_path, regions)
            assert [(p.start, p.stop) for p in pieces[::3]] == [(each.start, each.stop) for each in regions.values()]
            assert all(f"-rank{rank:05}-" in piece.file for piece in pieces)
        assert max(len(box.runs) for layout in checkpoint.manifest.layouts for box in layout.boxes) <= 3


def _version_2():
    """Four ranks saved it at stage 3, cut as "columns", after three micro-batches."""
    engine = separable_engine("rows", 2, seed=1)
    assert_same(engine.load_checkpoint(DATA / "version2")[1], CLIENT_STATE)
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(5 + dist.get_rank()))
    _assert_trained(train(engine, range(3, 6)), 6)
    assert engine.global_steps == 3


def test_the_second_format_still_loads():
    """tests/data/version2 is never written again."""
    run_ranks(2, _version_2)
    weights = load_file(min(DATA.glob("version2/*/*weights.safetensors")))  # they are ordinary safetensors files
    assert weights["weights/vector"].dim() == 1
