"""Models that no rank holds whole: zero.Init, the meta device, and safetensors read into shards."""

import copy
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import run_ranks
from safetensors.torch import save_file
from torch import nn
from twin import Mlp, Twin, config_for, engine_for, plain_loss, seeded, sgd, train_step

import shardwise
from shardwise.sharding.cut import Cut
from shardwise.sharding.parameter import sharded_parameter


class Reinitialised(Mlp):
    """Initialises its children again, in the ways that real models do."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(3))
        self.first.weight.data.normal_(0, 0.3)
        nn.init.orthogonal_(self.blocks[0][0].weight)
        self.blocks[1][0].weight = self.blocks[2][0].weight
        with torch.no_grad():
            self.blocks[0][0].bias.data.copy_(self.first.bias.data)
            self.last.weight[0, :4] = 0.5
        self.last.bias.data = torch.ones(1)


def _built_in_init(stage):
    twin = Twin(seeded(Reinitialised))
    with shardwise.zero.Init():
        model = seeded(Reinitialised)
    assert sum(p.numel() for p in model.parameters()) == sum(p.numel() for p in twin.model.parameters())
    with shardwise.zero.GatheredParameters(model.scale, modifier_rank=1):
        if dist.get_rank() == 1:
            model.scale.data.fill_(7)
    twin.model.scale.data.fill_(7)
    engine = engine_for(model, config_for(stage))
    twin.assert_matches(engine, atol=0)
    train_step(engine, plain_loss, 0)
    twin.step(plain_loss, [0])
    twin.assert_matches(engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_init_gives_the_weights_of_plain_construction(stage):
    run_ranks(3, _built_in_init, stage)


def _changed_before_initialize():
    def build():
        model = seeded(Mlp)
        model.blocks[0][0] = nn.utils.parametrizations.weight_norm(model.blocks[0][0])
        model.first.double()
        return model

    def change(model):
        model.first.bfloat16().float()
        model.blocks[1][0] = nn.utils.parametrizations.weight_norm(model.blocks[1][0])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nn.utils.weight_norm(model.blocks[2][0])
        model.last.weight.data = torch.cat([model.last.weight.data, model.last.weight.data / 2])
        model.last.bias.data = model.last.bias.data.repeat(2)
        return model

    twin = Twin(Mlp())
    twin.model = change(build())
    twin.optimizer = sgd(twin.model.parameters())
    with shardwise.zero.Init():
        model = build()
    assert all("sharded" in repr(tensor) for tensor in model.parameters())
    engine = engine_for(change(model), config_for(3))
    twin.assert_matches(engine, atol=0)
    train_step(engine, plain_loss, 0)
    twin.step(plain_loss, [0])
    twin.assert_matches(engine)


def test_casting_resizing_and_weight_norm_work_inside_and_after_init():
    run_ranks(2, _changed_before_initialize)


def _init_switched_off():
    for options in ({"enabled": False}, {"config_dict_or_path": config_for(2)}):
        with shardwise.zero.Init(**options):
            assert type(nn.Linear(3, 3).weight) is nn.Parameter
    with shardwise.zero.Init(config_dict_or_path=config_for(3), remote_device="cpu"):
        assert "sharded" in repr(nn.Linear(3, 3).weight)
    assert type(nn.Linear(3, 3).weight) is nn.Parameter


def test_init_applies_only_inside_and_only_at_stage_3():
    run_ranks(1, _init_switched_off)


def _from_meta():
    def build():
        return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 1))

    with torch.device("meta"):
        model = build()
    torch.manual_seed(3)
    engine = engine_for(model, config_for(3))
    Twin(seeded(build, seed=3)).assert_matches(engine, atol=0)

    with torch.device("meta"):
        model = build()
    model[1] = nn.BatchNorm1d(7)
    model[1].weight.data.fill_(4)
    assert shardwise.full_state_dict(engine_for(model, config_for(3)).module)["1.weight"].tolist() == [4] * 7

    with torch.device("meta"):
        model = build()
        model.gain = nn.Parameter(torch.ones(3))
    with pytest.raises(shardwise.ConfigError, match="get no value, such as gain"):
        engine_for(model, config_for(3))


def test_meta_tensors_get_their_modules_initial_values():
    run_ranks(2, _from_meta)


def _from_files(folder, stage):
    twin = Twin(seeded(Mlp, seed=5))
    with torch.device("meta"):
        model = Mlp()
    twin.assert_matches(engine_for(model, config_for(stage, bf16={"enabled": True}), weights=folder), atol=0)
    for model, message in (
        (Mlp(depth=4), r"lacks 4 of .* blocks\.3"),
        (nn.ModuleDict({"last": nn.Linear(2, 2)}), "shape"),
    ):
        with pytest.raises(shardwise.ConfigError, match=message):
            engine_for(model, config_for(stage), weights=folder)
    with pytest.raises(shardwise.ConfigError, match="cannot read weights"):
        engine_for(Mlp(), config_for(stage), weights=folder / "absent")


@pytest.mark.parametrize("stage", [1, 3])
def test_safetensors_are_read_into_shards(tmp_path, stage):
    items = list(seeded(Mlp, seed=5).state_dict().items())
    save_file(dict(items[:5]), tmp_path / "one.safetensors")
    save_file(dict(items[5:]), tmp_path / "two.safetensors")
    run_ranks(2, _from_files, tmp_path, stage)


def _transformers_model_with_new_head(folder):
    settings = transformers.AutoConfig.from_pretrained(folder, num_labels=3)
    with torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(settings)
    engine = engine_for(model, config_for(3), weights=folder).eval()
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder, config=settings)
    ids = torch.arange(12).view(2, 6) + 3
    torch.testing.assert_close(engine.module.model(ids)[0], plain.model(ids)[0])
    assert 0 < float(shardwise.safe_get_full_fp32_param(model.score.weight).std()) < 0.1
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings)
    with pytest.raises(shardwise.ConfigError, match=r"lacks 1 .* lm_head\.weight"):
        engine_for(model, config_for(3), weights=folder)


def test_a_transformers_model_gets_its_head_and_rotary_table_initialised(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaModel(transformers.LlamaConfig(vocab_size=31, **sizes)).save_pretrained(tmp_path)
    run_ranks(2, _transformers_model_with_new_head, tmp_path)


def _most_parameters_whole_at_once():
    alive, counts, gather = weakref.WeakSet(), [], Cut.gather_box

    def counting(self, local):
        alive.add((box := gather(self, local)).untyped_storage())
        counts.append(len(alive))
        return box

    Cut.gather_box = counting
    with shardwise.zero.Init():
        layers = [nn.Linear(8, 8) for _ in range(10)]
    assert all(sharded_parameter(layer.weight).buffer.weights.shard.numel() == 32 for layer in layers)
    return max(counts)


def test_init_holds_one_parameter_whole_at_a_time():
    assert run_ranks(2, _most_parameters_whole_at_once) == [1, 1]


def _cloned_layers():
    with shardwise.zero.Init():
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3)
    assert all("sharded" in repr(tensor) for tensor in model.parameters())
    assert not any("sharded" in repr(tensor) for tensor in copy.deepcopy(model).parameters())


def test_init_shards_layers_that_are_made_by_copying():
    run_ranks(2, _cloned_layers)
