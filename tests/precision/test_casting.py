"""Input casting."""

import collections
import dataclasses
import types

import pytest
import torch
import transformers
from ranks import run_ranks
from torch import nn
from twin import config_for

import shardwise
from shardwise.precision.casting import cast_floating

Pair = collections.namedtuple("Pair", "features ids")


@dataclasses.dataclass(frozen=True)
class Record:
    features: torch.Tensor
    ids: torch.Tensor


class Blunt:
    """Casts all that it holds, in place."""

    def __init__(self, features, ids):
        self.items = {"features": features, "ids": ids}

    def to(self, *args):
        for key, value in self.items.items():
            self.items[key] = value.to(*args)
        return self


def _as_mapping(kind):
    return lambda features, ids: kind({"features": features, "ids": ids}), lambda value: value.values()


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda *pair: list(pair), tuple),
        (lambda *pair: pair, tuple),
        (Pair, tuple),
        (Record, lambda value: (value.features, value.ids)),
        (Blunt, lambda value: value.items.values()),
        *map(_as_mapping, [dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType]),
        _as_mapping(lambda items: collections.defaultdict(list, items)),
        _as_mapping(transformers.BatchEncoding),
        _as_mapping(transformers.BatchFeature),
    ],
)
def test_only_floating_tensors_change_and_the_original_does_not(wrap, unwrap):
    features, ids = torch.ones(2), torch.tensor([4097])
    original = wrap(features, ids)
    (cast,) = cast_floating({"nested": [original]}, torch.bfloat16)["nested"]
    assert type(cast) is type(original)
    new_features, new_ids = unwrap(cast)
    assert new_features.dtype == torch.bfloat16
    assert new_ids is ids
    assert [id(tensor) for tensor in unwrap(original)] == [id(features), id(ids)]


def test_what_holds_nothing_to_cast_is_passed_as_it_is():
    for value in ([], {"ids": torch.ones(1).bool()}, "text", None, nn.Linear(1, 1), Record, torch.Size([2])):
        assert cast_floating(value, torch.float16) is value


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(5000, 2), nn.Linear(2, 2)

    def forward(self, batch, pixel_values=None, targets=None):
        self.linear(self.embedding(batch["ids"]) + batch["more"]["features"])
        return batch, pixel_values, targets


def _through_the_engine():
    batch = {"ids": torch.tensor([4097]), "more": {"mask": torch.tensor([True]), "features": torch.ones(2), "id": "a"}}
    for block, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
        config = config_for(0, **{"fp16": {"auto_cast": True}, block: {"enabled": True, "auto_cast": block == "fp16"}})
        seen, _, targets = shardwise.initialize(model=Echo(), config=config)[0](batch=batch, targets=torch.ones(1))
        assert seen["ids"].tolist() == [4097]
        assert (seen["more"]["mask"].dtype, seen["more"]["id"]) == (torch.bool, "a")
        assert seen["more"]["features"].dtype == targets.dtype == dtype
        assert batch["more"]["features"].dtype == torch.float32

        config = config_for(0, **{block: {"enabled": True}})
        engine = shardwise.initialize(model=Echo(), config=config, inputs_to_half=[0, "pixel_values"])[0]
        one = torch.ones(1)
        for _, pixels, targets in (engine(batch, one, one), engine(batch=batch, pixel_values=one, targets=one)):
            assert (pixels.dtype, targets.dtype) == (dtype, torch.float32)
    for wrong in ("pixels", 3):
        with pytest.raises(shardwise.ConfigError, match=r"forward takes \(batch, pixel_values, targets\)"):
            shardwise.initialize(model=Echo(), config=config, inputs_to_half=[wrong])


def test_auto_cast_and_inputs_to_half():
    run_ranks(1, _through_the_engine)
