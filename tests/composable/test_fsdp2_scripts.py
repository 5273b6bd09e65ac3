"""What scripts for FSDP2 do, with only the import changed."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from loops import Loop, assert_like_twin, plain, shard_blocks
from ranks import run_ranks
from torch import nn, optim
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from twin import Mlp, Twin, adamw, inputs, plain_loss, profiled_ranges, seeded, sgd

import shardwise

FULL = helpers.StateDictOptions(full_state_dict=True)


def _loop_of(library, seed):
    loop = Loop(None, make_optimizer=adamw)
    loop.model, loop.is_twin, mesh = seeded(Mlp, seed=seed), False, init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*loop.model.blocks, loop.model):
        {"ours": shardwise, "torch": fsdp}[library].fully_shard(module, mesh=mesh)
    loop.optimizer = adamw(loop.model.parameters())
    return loop


def _train(loop, batches):
    """On the same data whatever the number of ranks."""
    for batch in batches:
        plain_loss(loop.model, 0, batch).backward()
        loop.step()


def _state(loop):
    return dict(zip(("model", "optimizer"), helpers.get_state_dict(loop.model, loop.optimizer), strict=True))


def _save(folder):
    for library in ("ours", "torch"):
        loop = _loop_of(library, 0)
        _train(loop, range(2))
        state = _state(loop)
        assert all(isinstance(value, DTensor) for value in state["model"].values())  # no rank holds the whole model
        dcp.save(state, checkpoint_id=folder / library)


def _resume(folder):
    twin = Loop(None, make_optimizer=adamw)
    _train(twin, range(4))
    for writer, reader in (("ours", "ours"), ("torch", "ours"), ("ours", "torch")):
        loop = _loop_of(reader, 1)
        dcp.load(state := _state(loop), checkpoint_id=folder / writer)
        helpers.set_state_dict(
            loop.model, loop.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        _train(loop, [2, 3])
        torch.testing.assert_close(
            helpers.get_model_state_dict(loop.model, options=FULL), dict(twin.model.state_dict())
        )
    loop = _loop_of("ours", 1)
    dcp.load({"model": loop.model.state_dict()}, checkpoint_id=folder / "torch")  # in place, with no load_state_dict
    _train(twin := Loop(None, make_optimizer=adamw), range(2))
    Twin(twin.model).assert_matches(loop.model)


def test_distributed_checkpoints_pass_to_and_from_fsdp2_on_another_rank_count(tmp_path):
    run_ranks(2, _save, tmp_path)
    run_ranks(3, _resume, tmp_path)


def _full_state_from_rank_0():
    twin, loop = Loop(None, make_optimizer=adamw), _loop_of("ours", 1)
    _train(twin, range(2))
    whole = _state(twin) if dist.get_rank() == 0 else {"model": {}, "optimizer": {}}
    options = helpers.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    helpers.set_model_state_dict(loop.model, whole["model"], options=options)
    helpers.set_optimizer_state_dict(loop.model, loop.optimizer, copy.deepcopy(whole["optimizer"]), options=options)
    for each in (twin, loop):
        _train(each, [2])
    Twin(twin.model).assert_matches(loop.model)
    moments = helpers.get_optimizer_state_dict(loop.model, loop.optimizer, options=FULL)["state"]
    torch.testing.assert_close(moments, _state(twin)["optimizer"]["state"])


def test_full_state_is_broadcast_from_rank_0_and_gathered():
    run_ranks(2, _full_state_from_rank_0)


def _optimizers():
    def muon(parameters):
        return optim.Muon([tensor for tensor in parameters if tensor.dim() == 2], 0.02)

    def script(loop):
        loop.train()
        return [loop.model.first.weight.norm(), loop.optimizer.state[loop.model.first.weight]]

    same_batch = {"loss_of": lambda model, _, batch: plain_loss(model, 0, batch)}  # Muon rounds to bf16
    assert_like_twin(script, ["fully_shard"], make_optimizer=muon, **same_batch)
    for make_optimizer in (
        optim.Adafactor,
        lambda p: optim.Adafactor(p, foreach=True),
        lambda p: optim.AdamW(p, 0.01, eps=1e-4, fused=True),
        lambda p: optim.AdamW(p, 0.01, eps=1e-4, foreach=True, amsgrad=True),
        lambda p: shardwise.optim.CPUAdam(p, 0.01, eps=1e-4),
    ):
        assert_like_twin(script, ["fully_shard"], make_optimizer=make_optimizer)
    loop = Loop("fully_shard", make_optimizer=adamw)
    loop.train([0])
    loop.backward()
    assert type(nn.utils.clip_grad_norm_(loop.model.parameters(), 1).full_tensor()) is torch.Tensor
    return sum(state["exp_avg"].shard.local.numel() for state in loop.optimizer.state.values())


def test_any_optimizer_runs_as_itself_and_its_moments_are_sharded():
    assert sum(run_ranks(2, _optimizers)) == sum(p.numel() for p in Mlp().parameters())


def _mixed_precision_and_scaling():
    states = []
    for options in ({}, {"foreach": True}, {"fused": True}):
        model = shard_blocks(seeded(Mlp), mp_policy=shardwise.MixedPrecisionPolicy(torch.bfloat16))
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, **options)
        for batch in range(2):
            (plain_loss(model, dist.get_rank(), batch) + model.last.weight.norm()).backward(
                inputs=list(model.parameters())
            )
            assert (
                {p.dtype for p in model.parameters()} == {p.grad.dtype for p in model.parameters()} == {torch.float32}
            )
            optimizer.step()
            optimizer.zero_grad()
        states.append(shardwise.full_state_dict(model))
        torch.testing.assert_close(states[-1], states[0])
        torch.testing.assert_close(plain(model.state_dict()), states[-1], rtol=0, atol=0)

    def script(loop):
        scaler = torch.amp.GradScaler("cpu")
        for batch in range(3):
            scaler.scale(loop.loss(batch)).backward()
            if batch == 1:
                loop.model.last.bias.grad.fill_(float("inf"))  # on one rank's shard only
            scaler.step(loop.optimizer)
            scaler.update()
            loop.optimizer.zero_grad()
        return scaler.get_scale()

    assert_like_twin(script, ["fully_shard"])


def test_multi_tensor_steps_under_mixed_precision_and_grad_scaler():
    run_ranks(2, _mixed_precision_and_scaling)


class Gained(Mlp):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(3))

    def initialise(self):
        for tensor in self.parameters():
            nn.init.trunc_normal_(tensor, std=0.3)


def _from_meta():
    def build(shard):
        with torch.device("meta"):
            model = seeded(Gained)
        shard(model).to_empty(device="cpu").initialise()
        return model

    Twin(build(lambda model: model)).assert_matches(build(shard_blocks), atol=0)
    with torch.device("meta"):
        model = Gained()
    with pytest.raises(shardwise.ConfigError, match="get no value, such as gain"):
        shard_blocks(model)(inputs(0, 0))
    model.load_state_dict(seeded(build, lambda model: model).state_dict(), assign=True)
    assert "sharded" in repr(model.gain)
    plain_loss(model, 0, 0).backward()


def test_to_empty_and_a_scripts_own_initialisation_give_the_plain_weights():
    run_ranks(2, _from_meta)


def _settings():
    def count(loop, prefix):
        return sum(name.startswith(prefix) for name in profiled_ranges(loop.backward))

    loop, twin = Loop("fully_shard"), Loop(None)
    assert isinstance(loop.model, fsdp.FSDPModule)
    inherited = [
        name for name in vars(fsdp.FSDPModule) if getattr(type(loop.model), name) is getattr(fsdp.FSDPModule, name)
    ]
    assert [name for name in inherited if not name.startswith("_")] == []
    loop.model.set_reshard_after_forward(True)
    assert count(loop, "reshard:") == 8
    loop.model.set_reshard_after_forward(False)
    assert count(loop, "reshard:") == 4
    loop.model.set_reshard_after_backward(False)
    loop.model.set_is_last_backward(False)
    assert count(loop, "reshard:") == 0
    loop.model.set_reshard_after_backward(True)
    loop.model.set_reshard_after_forward(True)
    loop.model.blocks[1].set_unshard_in_backward(False)
    assert count(loop, "pre_backward unshard:") == 3
    loop.model.set_reshard_after_backward(False)
    loop.model.zero_grad()
    loop.model.blocks[0].set_gradient_divide_factor(1)
    loop.train()
    twin.train(after_backward=lambda model: [p.grad.mul_(2) for p in model.blocks[0].parameters()])
    Twin(twin.model).assert_matches(loop.model)
    with pytest.raises(shardwise.UsageError, match="does not offer set_all_reduce_hook"):
        loop.model.set_all_reduce_hook(print)
    duplicate = copy.deepcopy(loop.model)
    assert type(duplicate) is Mlp
    torch.testing.assert_close(duplicate(inputs(0, 0)), twin.model(inputs(0, 0)))


def test_fsdp2s_settings_take_effect():
    run_ranks(2, _settings)


def _two_models():
    models, twins = [shard_blocks(seeded(Mlp, seed=n)) for n in range(2)], [Twin(seeded(Mlp, seed=n)) for n in range(2)]
    order = [0, 1][:: -1 if dist.get_rank() else 1]
    sum(plain_loss(models[number], dist.get_rank(), 0) for number in order).backward()
    for model, twin in zip(models, twins, strict=True):
        sgd(model.parameters()).step()
        twin.step(plain_loss, [0])
        twin.assert_matches(model)


def test_two_models_may_be_first_called_in_different_orders():
    run_ranks(2, _two_models)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(5, 14), nn.Tanh(), nn.Linear(14, 5), nn.LayerNorm(5)) for _ in "ab"
        )

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


def _beside_tensor_parallelism(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def build(seed):
        model = seeded(Wide, seed=seed)
        for block in model.blocks:
            parallelize_module(block, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        shard_blocks(model, mesh=mesh["data"], reshard_after_forward=True)
        return model, adamw(model.parameters())

    def train(model, optimizer, batch):
        loss = plain_loss(model, mesh["data"].get_local_rank(), batch)
        assert not any(unit.viewed for unit in model.blocks[0][0].weight._shardwise.model.units)
        (loss + 0.1 * model.blocks[0][0].weight.norm()).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return float(norm)

    def with_penalty(model, rank, batch):
        return plain_loss(model, rank, batch) + 0.1 * model.blocks[0][0].weight.norm()

    twin, (model, optimizer) = Twin(seeded(Wide), adamw, clip=0.5), build(0)
    assert [p.shape for p in model.parameters()] == [p.shape for p in twin.model.parameters()]
    for batch in range(3):
        if batch == 2:
            dcp.save(dict(enumerate(helpers.get_state_dict(model, optimizer))), checkpoint_id=folder)
            model, optimizer = build(1)
            dcp.load(state := dict(enumerate(helpers.get_state_dict(model, optimizer))), checkpoint_id=folder)
            helpers.set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        expected = twin.step_on(with_penalty, [(0, batch), (1, batch)])
        assert train(model, optimizer, batch) == pytest.approx(expected, rel=1e-5)
    twin.assert_matches(model)
    with pytest.raises(shardwise.UsageError, match=r"for a sub-mesh use torch\.distributed\.checkpoint"):
        shardwise.save_checkpoint(folder, model, tag=0)


def _apart():
    """As pipeline stages are: each half of the job shards a model of its own, a different number of times."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
    depth = 1 + mesh["stage"].get_local_rank()
    twin, model = (
        Twin(seeded(Mlp, depth)),
        shard_blocks(seeded(Mlp, depth, seed=dist.get_rank() % 2), mesh=mesh["data"]),
    )
    optimizer = sgd(model.parameters())
    for batch in range(depth):
        plain_loss(model, mesh["data"].get_local_rank(), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        twin.step_on(plain_loss, [(0, batch), (1, batch)])
    twin.assert_matches(model)


def _sub_meshes(folder):
    _beside_tensor_parallelism(folder)
    _apart()


def test_a_sub_mesh_trains_beside_tensor_parallelism_and_apart_from_other_ranks(tmp_path):
    run_ranks(4, _sub_meshes, tmp_path)
