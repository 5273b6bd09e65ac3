"""Where a model's weights are while it is built, and which they are."""

import pytest
import torch
import torch.distributed as dist
from gpu_cases import PINNED, both, loss_on, small
from gpus import on_gpus
from torch import nn
from twin import Twin, config_for, engine_for, seeded, train_step

import shardwise

pytestmark = pytest.mark.gpu

LAYER_BYTES = 65 * 64 * 4


def _deep():
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(16)))


def _peak_while(action):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kept = action()
    return kept, torch.cuda.max_memory_allocated() - before


def _offloaded_construction(folder):
    disk = {"device": "nvme", "nvme_path": str(folder)}
    for config in (config_for(3, zero=both(PINNED)), config_for(3, zero=both(disk))):
        for context in (shardwise.zero.Init(config=config, remote_device="cpu"), torch.device("meta")):

            def build(config=config, context=context):
                with context:
                    model = _deep()
                return engine_for(model, config)

            engine, peak = _peak_while(lambda build=build: seeded(build))
            assert peak <= 2 * LAYER_BYTES
            torch.testing.assert_close(shardwise.full_state_dict(engine.module), dict(seeded(_deep).state_dict()))

    def shard_meta():
        with torch.device("meta"):
            model = _deep()
        return shardwise.fully_shard(model, offload_policy=shardwise.CPUOffloadPolicy())

    assert _peak_while(shard_meta)[1] <= 4 * LAYER_BYTES


def test_an_offloaded_model_is_never_whole_on_the_device(tmp_path):
    on_gpus(2, _offloaded_construction, tmp_path)


def _with_host_tensors(device):
    with torch.device(device):
        first, second = nn.Linear(4, 4), nn.Linear(4, 4)
        first.weight.data = torch.randn(4, 4)
        second.weight.data.mul_(torch.ones(4, 4).tril())
        nn.init.trunc_normal_(second.bias)
        return nn.Sequential(first, second, nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))


def _seeded_construction():
    for build in (
        lambda: _with_host_tensors("cpu"),
        lambda: _with_host_tensors("cuda"),
        lambda: _with_host_tensors("cpu").cuda(),
    ):
        expected = seeded(build).state_dict()
        with shardwise.zero.Init():
            model = seeded(build)
        engine = engine_for(model, config_for(3))
        torch.testing.assert_close(shardwise.full_state_dict(model), dict(expected), check_device=False)
        engine.backward(engine(torch.ones(4, device="cuda")).sum())
        engine.step()


def test_a_seed_gives_the_weights_of_plain_construction_under_zero_init():
    on_gpus(2, _seeded_construction)


def _all_on_the_first_gpu():
    torch.cuda.set_device(0)
    twin, engine = Twin(seeded(small)), engine_for(seeded(small).cuda(), config_for(2))
    assert engine.device.index == dist.get_rank() % torch.cuda.device_count()
    train_step(engine, loss_on("cuda"), 0)
    twin.step(loss_on("cpu"), [0])
    twin.assert_matches(engine)


def test_a_model_that_is_on_gpu_0_on_every_rank_moves_to_each_rank_s_own():
    on_gpus(2, _all_on_the_first_gpu)


class _Flattening(nn.Linear):
    def forward(self, x):
        with torch.no_grad():  # what cuDNN's flatten_parameters does to a recurrent layer's weights
            self.weight.set_(self.weight.clone())
        return super().forward(x)


def _tiny_updates():
    for stage in (1, 3):
        states = []
        for kind in (nn.Linear, _Flattening):
            model = seeded(lambda kind=kind: nn.Sequential(*(kind(8, 8) for _ in range(3))))
            config = config_for(stage, fp16={"enabled": True, "initial_scale_power": 4})
            engine = engine_for(model, config, lambda parameters: torch.optim.Adam(parameters, lr=1e-5))
            for _ in range(4):
                engine.backward(engine(torch.ones(2, 8, device="cuda").half()).float().sum())
                engine.step()
            states.append(shardwise.full_state_dict(model))
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_flattening_weights_does_not_round_the_masters():
    on_gpus(2, _tiny_updates)


def _saving():
    model = engine_for(seeded(_deep), config_for(3)).module
    state, peak = _peak_while(lambda: {name: value.clone() for name, value in model.state_dict().items()})
    assert peak <= 2 * LAYER_BYTES
    torch.testing.assert_close(state, dict(seeded(_deep).state_dict()))


def test_a_state_dict_at_stage_3_does_not_fill_the_device():
    on_gpus(2, _saving)
