"""CPU ranks of one host exchange through memory, with the results that messages give."""

import os
import resource
import stat
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from twin import STAGES, Mlp, assert_trains_like_twin, config_for, inputs, seeded

from shardwise.distributed import shared_memory
from shardwise.distributed.groups import ProcessGroups
from shardwise.distributed.streams import finish
from shardwise.errors import RankLostError


def _transport(shares):
    groups = ProcessGroups(range(dist.get_world_size()), torch.device("cpu"))
    groups.shares_memory = shares
    return groups.transport("reduce", [groups.ranks])


def _results(transport):
    results = []
    for dtype, mean_dtype in ((torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.float16, torch.float32)):
        values = torch.randn(transport.size * 70_001, generator=torch.Generator().manual_seed(dist.get_rank()))
        full, mean = values.to(dtype), torch.empty(70_001, dtype=mean_dtype)
        finish(transport.reduce_scatter(full, mean))
        finish(transport.gather(full))
        results += [mean, full]
    return results


def _compare(hosts, room):
    shared_memory._SLOT_BYTES = 1 << 16
    create = shared_memory._create

    def on_own_host(files):
        slots, address = create(files)
        return slots, address + torch.tensor([hosts[dist.get_rank()], 0, 0, 0])

    shared_memory._create = on_own_host
    if room and dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    transport = _transport(True)
    for _ in range(2):
        torch.testing.assert_close(_results(transport), _results(_transport(False)), rtol=0, atol=0)
    return list(transport._slots.of)


@pytest.mark.parametrize(
    ("hosts", "room", "neighbours"),
    [
        ([0, 0], None, [[0, 1]] * 2),
        ([0, 1, 0, 0], None, [[0, 2, 3], [], [0, 2, 3], [0, 2, 3]]),
        ([0, 0, 1, 1, 1], None, [[0, 1]] * 2 + [[2, 3, 4]] * 3),
        ([0, 0, 0], 1 << 16, [[]] * 3),
    ],
    ids=["one host", "a rank alone on its simulated host", "simulated hosts of two sizes", "too little memory"],
)
def test_the_results_are_those_of_messages_to_the_bit(hosts, room, neighbours):
    assert run_ranks(len(hosts), _compare, hosts, room) == neighbours


def _mappings():
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "shardwise" in line and "memfd" in line
    ]


def _train():
    shared_memory._WORTH_SHARING, shared_memory._SLOT_BYTES = 1, 256
    assert_trains_like_twin(seeded(Mlp), config_for(3, shardwise={"shared_memory": False}))
    assert not _mappings()
    for stage, zero in ((0, {}), (2, {}), (3, {}), (3, {"mics_shard_size": 2}), (3, {"zero_hpz_partition_size": 2})):
        assert_trains_like_twin(seeded(Mlp), config_for(stage, zero=zero), steps=5)
    files = [path for path in Path("/proc/self/fd").iterdir() if path.exists() and "memfd:sh" in os.readlink(path)]
    assert _mappings() and all(line.endswith("(deleted)") for line in _mappings())
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}


def test_training_through_memory_that_is_private_and_has_no_name():
    run_ranks(4, _train)


def _differing_routes():
    shared_memory._WORTH_SHARING = 300  # blocks go through memory, and the first and last layers in messages

    def loss_of(model, rank, batch):
        return model(inputs(rank, batch), [[0], [2, 1]][rank]).square().mean()

    for stage in STAGES:
        assert_trains_like_twin(seeded(Mlp), config_for(stage, shardwise={"timeout_seconds": 30}), loss_of)


def test_messages_still_match_after_a_reduction_for_which_only_one_rank_had_gradients():
    run_ranks(2, _differing_routes)


def _lose_a_rank():
    _results(transport := _transport(True))
    if dist.get_rank():
        os._exit(9)
    with pytest.raises(RankLostError, match="rank 1"):
        _results(transport)


def test_a_rank_that_dies_is_noticed():
    run_ranks(2, _lose_a_rank, may_die=[1])
