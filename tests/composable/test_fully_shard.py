"""`fully_shard` with a hand-written loop, against one plain process."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint
from twin import Mlp, Twin, adamw, inputs, plain_loss, profiled_ranges, seeded, sgd

import shardwise


def shard(model, **options):
    for block in model.blocks:
        shardwise.fully_shard(block, **options)
    return shardwise.fully_shard(model, **options)


def train_beside(twin, model, make_optimizer=sgd, loss_of=plain_loss, accumulation=1, before_backward=None, atol=1e-5):
    optimizer = make_optimizer(model.parameters())
    for step in range(3):
        batches = range(step * accumulation, (step + 1) * accumulation)
        for batch in batches:
            if before_backward:
                before_backward(batch == batches[-1])
            (loss_of(model, dist.get_rank(), batch) / accumulation).backward()
        norm = shardwise.clip_grad_norm_(model.parameters(), twin.clip or 1e9)
        optimizer.step()
        optimizer.zero_grad()
        assert float(norm) == pytest.approx(twin.step(loss_of, batches), rel=10 * atol)
    twin.assert_matches(model, atol)


def _meshes(shape):
    mesh = init_device_mesh("cpu", shape)
    for make_optimizer, reshard in ((sgd, True), (adamw, False)):
        twin = Twin(seeded(Mlp), make_optimizer, clip=0.5)
        model = seeded(Mlp, seed=dist.get_rank())
        norms = [p for module in model.modules() if isinstance(module, nn.LayerNorm) for p in module.parameters()]
        shard(model, mesh=mesh, reshard_after_forward=reshard, replicate_params=norms)
        assert all(p.shape == (13,) for p in norms)
        train_beside(twin, model, make_optimizer)
    for switch in ("set_requires_gradient_sync", "set_requires_all_reduce", None):
        model = shard(seeded(Mlp), mesh=mesh)
        train_beside(Twin(seeded(Mlp)), model, accumulation=3, before_backward=switch and getattr(model, switch))


@pytest.mark.parametrize("shape", [(1,), (3,), (1, 2), (2, 1), (2, 2)], ids=str)
def test_every_mesh_matches_plain_pytorch(shape):
    run_ranks(int(torch.tensor(shape).prod()), _meshes, shape)


def _sync_switches():
    model = shard(seeded(Mlp), mesh=init_device_mesh("cpu", (2, 2)))

    def reductions():
        ranges = profiled_ranges(lambda: plain_loss(model, dist.get_rank(), 0).backward())
        return sum(name.startswith("reduce:") for name in ranges)

    model.set_requires_gradient_sync(False)
    model.set_requires_all_reduce(True)
    assert reductions() == 0
    model.set_requires_gradient_sync(True)
    model.set_requires_all_reduce(False)
    assert reductions() == 4
    model.set_requires_all_reduce(True)
    assert reductions() == 8
    model.set_requires_gradient_sync(False)
    assert reductions() == 0
    plain = seeded(Mlp)
    sum(plain_loss(plain, rank, 0) for rank in range(4)).backward()
    torch.testing.assert_close(model.last.weight.grad.full_tensor(), plain.last.weight.grad)  # using it syncs it


def test_sync_switches_hold_communication_back():
    run_ranks(4, _sync_switches)


class Tied(Mlp):
    def __init__(self):
        super().__init__()
        self.blocks[2][0].weight = self.blocks[0][0].weight
        self.blocks[1][0].bias.requires_grad = False
        self.spare = nn.Parameter(torch.ones(3))

    def forward(self, x, route=(0, 1, 2)):
        x = self.first(x) * self.blocks[1][1].weight
        for number in route:
            x = x + checkpoint(self.blocks[number], x, use_reentrant=number == 1)
        return self.last(x)

    def features(self, x):
        return self.blocks[0](self.first(x))


def _awkward_model():
    def loss_of(model, rank, batch):
        return model(inputs(rank, batch), [(0, 1, 2), (2, 2, 1)][(rank + batch) % 2]).square().mean()

    twin, model = Twin(seeded(Tied), adamw), seeded(Tied)
    early_optimizer = adamw(model.parameters())
    train_beside(twin, shard(model), lambda _: early_optimizer, loss_of)
    model.register_forward_method("features")
    torch.testing.assert_close(model.features(inputs(0, 0)), twin.model.features(inputs(0, 0)))


def test_ties_frozen_weights_checkpoints_and_divergent_routes():
    run_ranks(2, _awkward_model)


def _mixed_precision():
    policy = shardwise.MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    model, seen = seeded(Mlp), []
    model.first.register_forward_pre_hook(lambda module, args: seen.append((args[0].dtype, module.weight.dtype)))
    for block in model.blocks:
        shardwise.fully_shard(block, mp_policy=shardwise.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    shardwise.fully_shard(
        model, mp_policy=policy, replicate_params=model.last.parameters(), offload_policy=shardwise.CPUOffloadPolicy()
    )
    assert model(x=inputs(0, 0)).dtype == torch.float32
    assert seen == [(torch.bfloat16, torch.bfloat16)]
    assert {p.dtype for p in model.parameters()} == {torch.float32}

    plain = seeded(Mlp)
    optimizer, plain_optimizer = sgd(model.parameters()), sgd(plain.parameters())
    for batch in range(3):
        plain_loss(model, dist.get_rank(), batch).backward()
        halves = [copy.deepcopy(plain).bfloat16() for _ in range(2)]
        for rank, half in enumerate(halves):
            (half(inputs(rank, batch).bfloat16()).float() - 1).square().mean().backward()
        for master, *copies in zip(plain.parameters(), *(half.parameters() for half in halves), strict=True):
            master.grad = sum(p.grad.float() for p in copies) / 2
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
        Twin(plain).assert_matches(model)


def test_mixed_precision_policy():
    run_ranks(2, _mixed_precision)


def _lists_and_ignored():
    twin, model = Twin(seeded(Mlp)), seeded(Mlp)
    for each in (model, twin.model):
        each.first.requires_grad_(False)
    shardwise.fully_shard([model.blocks[0], model.blocks[1]], reshard_after_forward=True)
    shardwise.fully_shard(model, ignored_params=model.first.parameters())
    assert model.first.weight.shape == (13, 5)
    ranges = profiled_ranges(lambda: plain_loss(model, 0, 0).backward())
    assert ranges.count("reshard:blocks.0") == 2  # once in forward and once in backward, for both blocks
    model.zero_grad()
    train_beside(twin, model)


def test_a_list_is_one_unit_and_ignored_parameters_are_left_alone():
    run_ranks(2, _lists_and_ignored)


def _manual_control():
    plain, model = seeded(Mlp), shard(seeded(Mlp))
    block = model.blocks[1]
    assert "sharded" in repr(block[0].weight)
    handle = block.unshard(async_op=True)
    handle.wait()
    assert "sharded" not in repr(block[0].weight)
    torch.testing.assert_close(block[0].weight.data, plain.blocks[1][0].weight.data)
    block.reshard()
    assert "sharded" in repr(block[0].weight)
    assert block.unshard() is None
    torch.testing.assert_close(model(inputs(0, 0)), plain(inputs(0, 0)))
    assert "sharded" in repr(block[0].weight)

    other = seeded(Mlp, seed=9)
    shardwise.load_full_state_dict(model, other.state_dict())
    torch.testing.assert_close(model(inputs(0, 0)), other(inputs(0, 0)))
    assert (shardwise.full_state_dict(model, rank0_only=True) == {}) == (dist.get_rank() == 1)
    with pytest.raises(shardwise.UsageError, match=r"missing \['blocks.2"):
        shardwise.load_full_state_dict(model, Mlp(depth=2).state_dict())

    plain_loss(model, dist.get_rank(), 0).backward()
    sum(plain_loss(other, rank, 0) / 2 for rank in range(2)).backward()
    for order in (float("inf"), 1.0):
        expected = nn.utils.clip_grad_norm_(other.parameters(), 0.3, order)
        torch.testing.assert_close(shardwise.clip_grad_norm_(model, 0.3, order), expected)


def test_unshard_reshard_state_dicts_and_other_norms():
    run_ranks(2, _manual_control)


def _explicit_prefetch():
    model = shard(seeded(Mlp, depth=4), reshard_after_forward=True)
    model.blocks[0].set_modules_to_forward_prefetch([model.blocks[3], model.blocks[2]])
    model.blocks[3].set_modules_to_backward_prefetch([model.blocks[0]])
    plain_loss(model, 0, 0).backward()
    ranges = [name for name in profiled_ranges(lambda: plain_loss(model, 0, 0).backward()) if name.startswith("pre_")]
    start = ranges.index("pre_forward unshard:blocks.0")
    assert ranges[start + 1 : start + 4] == [
        "pre_forward prefetch:blocks.3",
        "pre_forward prefetch:blocks.2",
        "pre_forward unshard:blocks.1",
    ]
    assert ranges[ranges.index("pre_backward unshard:blocks.3") + 1] == "pre_backward prefetch:blocks.0"


def test_explicit_prefetch_lists_replace_the_recorded_order():
    run_ranks(2, _explicit_prefetch)


def _misuse():
    model = shardwise.fully_shard(Mlp())
    for bad, message in ((model, "already been called"), (model.blocks[0], "inside out"), (Mlp().blocks, "container")):
        with pytest.raises(shardwise.ConfigError, match=message):
            shardwise.fully_shard(bad)
    with pytest.raises(shardwise.ConfigError, match="takes torch modules, not object"):
        shardwise.fully_shard(object())
    with pytest.raises(shardwise.RankMismatchError, match=r"at weight \(rank 0: is \[1, 2\]"):
        shardwise.fully_shard(nn.Linear(2, 1 + dist.get_rank()))
    with pytest.raises(shardwise.ConfigError, match="TorchScript"):
        shardwise.fully_shard(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)))
    with pytest.raises(shardwise.ConfigError, match="through fully_shard"):
        shardwise.initialize(model=model, config={"train_batch_size": 2})


def test_misuse_is_named():
    run_ranks(2, _misuse)


def _fsdp_habits():
    twin, model = Twin(seeded(Mlp)), shard(seeded(Mlp))
    assert [p.dim() for p in model.parameters()] == [p.dim() for p in twin.model.parameters()]
    torch.testing.assert_close(model.state_dict(), twin.model.state_dict())
    other = seeded(Mlp, seed=4).state_dict()
    model.load_state_dict(other)
    torch.testing.assert_close(shardwise.full_state_dict(model), dict(other))
    plain_loss(torch.compile(model, backend="eager"), 0, 0).backward()
    shards = list(model.parameters())
    model.unshard(async_op=True)
    model.zero_grad()
    assert all(tensor.grad is None for tensor in shards)

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama, runs = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=9, use_cache=False, **sizes)), []
    llama.gradient_checkpointing_enable()
    llama.layers[0].input_layernorm.register_forward_pre_hook(lambda *_: runs.append(1))
    for module in (llama.layers[0], llama):
        shardwise.fully_shard(module)
    llama(torch.tensor([[1, 2]])).last_hidden_state.sum().backward()
    assert len(runs) == 2


def test_habits_from_fsdp_work():
    run_ranks(2, _fsdp_habits)
