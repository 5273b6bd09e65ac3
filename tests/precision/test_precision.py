"""Half precision through the engine."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from twin import Mlp, Twin, adamw, at_every_stage, config_for, engine_for, inputs, plain_loss, seeded, sgd, train_step

import shardwise

FP16 = {"fp16": {"enabled": True, "auto_cast": True, "initial_scale_power": 4}}
BF16 = {"bf16": {"enabled": True, "auto_cast": True}}
WIDE = {"data_types": {"grad_accum_dtype": "fp32"}, "shardwise": {"cpu_fp32_matmul": False}}


def poisoned(engine, rank=1):
    """A loss that is finite, but gives one parameter an infinite gradient on one rank."""
    loss = plain_loss(engine, dist.get_rank(), 0)
    if dist.get_rank() == rank:
        bias = engine.module.blocks[1][0].bias[3].float()
        bias.register_hook(lambda gradient: gradient + float("inf"))
        loss = loss + 0 * bias
    return loss


def snapshot(engine):
    moments = [value.clone() for state in engine.optimizer.state.values() for value in state.values()]
    return shardwise.full_state_dict(engine.module), moments, engine.get_lr()


def _against_masters_by_hand(stage, settings, dtype):
    for make_optimizer in (sgd, adamw):
        twin = Twin(seeded(Mlp), make_optimizer, clip=0.5)
        engine = engine_for(
            seeded(Mlp), config_for(stage, 2, gradient_clipping=0.5, **settings, **WIDE), make_optimizer
        )
        twin.assert_matches(engine, atol=0)  # masters were taken before the cast
        scale = engine.optimizer.cur_scale
        for step in range(3):
            for batch in (2 * step, 2 * step + 1):
                train_step(engine, plain_loss, batch)
                for rank in range(2):
                    half = copy.deepcopy(twin.model).to(dtype)
                    half.zero_grad()
                    ((half(inputs(rank, batch).to(dtype)).float() - 1).square().mean() * scale / 2).backward()
                    for master, rounded in zip(twin.model.parameters(), half.parameters(), strict=True):
                        master.grad = rounded.grad.float() / scale / 2 + (0 if master.grad is None else master.grad)
            assert float(engine.get_global_grad_norm()) == pytest.approx(twin.update(), rel=1e-5)
            twin.assert_matches(engine, atol=1e-6)
            masters = shardwise.full_state_dict(engine.module)
            torch.testing.assert_close(
                engine.module_state_dict(), {k: v.to(dtype) for k, v in masters.items()}, rtol=0, atol=0
            )
            twin.model.load_state_dict(masters)  # or a last bit could round to another half value


@pytest.mark.parametrize(("settings", "dtype"), [(FP16, torch.float16), (BF16, torch.bfloat16)], ids=["fp16", "bf16"])
def test_half_precision_equals_masters_kept_by_hand(settings, dtype):
    at_every_stage(_against_masters_by_hand, settings, dtype)


def _scaler_trace(stage):
    traces = {
        False: [16, 16, 32, 32, 64, 64, 64, 32, 16, 16, 16, 32, 32, 64, 64],
        True: [16, 16, 32, 32, 64, 64, 64, 64, 32, 32, 32, 64, 64, 128, 128],
    }
    for consecutive, expected in traces.items():
        fp16 = {**FP16["fp16"], "loss_scale_window": 2, "hysteresis": 2, "consecutive_hysteresis": consecutive}
        engine = engine_for(seeded(Mlp), config_for(stage, fp16=fp16), adamw)
        scales = []
        for event in ".....X.XX.....X":
            engine.backward(poisoned(engine, 1 if event == "X" else None))
            engine.step()
            assert engine.optimizer.overflow == (event == "X") != engine.was_step_applied()
            scales.append(engine.optimizer.cur_scale)
        assert scales == expected
        assert (engine.global_steps, engine.skipped_steps) == (15, 4)


def test_the_loss_scale_follows_deepspeeds_traces():
    at_every_stage(_scaler_trace)


def _one_overflow(stage, settings):
    config = config_for(stage, scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 9}}, **settings)
    engine = engine_for(seeded(Mlp), config, adamw)
    for batch in range(3):
        train_step(engine, plain_loss, batch)
    before = snapshot(engine)
    engine.backward(poisoned(engine))
    engine.step()
    assert engine.optimizer.overflow
    assert engine.get_global_grad_norm() == float("inf")
    torch.testing.assert_close(snapshot(engine), before, rtol=0, atol=0)
    train_step(engine, plain_loss, 3)
    assert engine.was_step_applied()
    assert engine.get_lr() > before[2]


@pytest.mark.parametrize(
    "settings", [FP16, {"fp16": {**FP16["fp16"], "loss_scale": 8}}, BF16, {}], ids=["fp16", "static", "bf16", "fp32"]
)
def test_an_overflow_on_one_rank_skips_the_step_on_all(settings):
    at_every_stage(_one_overflow, settings)


def _hopeless(stage):
    def steps_until_error(config, loss_of, message):
        engine = engine_for(seeded(Mlp), config)
        with pytest.raises(shardwise.NonFiniteGradientsError, match=message):
            for _ in range(50):
                engine.backward(loss_of(engine))
                engine.step()
        return engine.global_steps, engine.optimizer.cur_scale

    def too_large(engine):
        return engine(inputs(0, 0) * (1e6 if dist.get_rank() == 1 else 1)).float().mean()

    message = r"minimum loss scale, 2\. The loss itself was already non-finite on rank\(s\) 1.*first\.weight.* more"
    assert steps_until_error(config_for(stage, fp16={**FP16["fp16"], "min_loss_scale": 2}), too_large, message) == (
        4,
        2,
    )
    message = r"25 steps in a row\. The loss was finite.*Affected: blocks\.1\.0\.bias\.$"
    assert steps_until_error(config_for(stage, **BF16), poisoned, message) == (24, 1)


def test_endless_overflow_stops_with_its_cause():
    at_every_stage(_hopeless)


def _unchecked():
    config = config_for(2, bfloat16={"enabled": True, "auto_cast": True, "check_grad_overflow": False})
    engine = engine_for(seeded(Mlp), config)
    engine.backward(poisoned(engine))
    engine.step()
    assert engine.was_step_applied()
    assert not engine.module.blocks[1][0].bias.isfinite().all()

    engine = engine_for(seeded(Mlp), config_for(2, **FP16))
    plain_loss(engine, 0, 0).backward()
    with pytest.raises(shardwise.UsageError, match=r"engine\.backward"):
        engine.step()


def test_the_bf16_check_can_be_switched_off_and_fp16_refuses_a_bare_backward():
    run_ranks(2, _unchecked)


def _dtypes(stage):
    fp16, bf16, half, brain, full = FP16["fp16"], BF16["bf16"], torch.float16, torch.bfloat16, torch.float32
    narrow = {**bf16, "bf16_master_weights_and_grads": True}
    for settings, expected in (
        (FP16, (half, full, full, half)),
        ({"fp16": {**fp16, "fp16_master_weights_and_grads": True}}, (half, half, full, half)),
        ({"bf16": {**bf16, "immediate_grad_update": True}, **WIDE}, (brain, full, full, full)),
        ({"bf16": narrow}, (brain, brain, full, brain)),
        ({"bf16": {**narrow, "bf16_optimizer_states": True}}, (brain, brain, brain, brain)),
        ({"torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"}}, (full, full, full, full)),
    ):
        twin, engine = Twin(seeded(Mlp), adamw), engine_for(seeded(Mlp), config_for(stage, **settings), adamw)
        engine.backward(plain_loss(engine, dist.get_rank(), 0))
        row = next(row for row in engine.optimizer.shards.rows if row.master.numel())
        gradient = row.parameter.gradient().dtype
        engine.step()
        moments = engine.optimizer.state[row.key]["exp_avg"].dtype
        assert (engine.module.first.weight.dtype, row.master.dtype, moments, gradient) == expected
        assert float(engine.get_global_grad_norm()) == pytest.approx(twin.step(plain_loss, [0]), rel=0.03)
        assert plain_loss(engine, 0, 0).item() == pytest.approx(plain_loss(twin.model, 0, 0).item(), rel=0.05)
    with pytest.raises(shardwise.ConfigError, match="need the fused step"):
        engine_for(Mlp(), config_for(stage, bf16=narrow), torch.optim.RMSprop)


def test_each_precision_key_sets_the_dtype_that_it_names():
    at_every_stage(_dtypes)


def _communication_dtype(stage):
    def mean_gradient(wire, values):
        model = nn.Linear(1, 1, bias=False)
        engine = engine_for(model, config_for(stage, communication_data_type=wire))
        engine.backward(engine(torch.tensor([values[dist.get_rank()]])).sum())
        return shardwise.safe_get_full_grad(model.weight).item()

    assert mean_gradient("fp32", [257.0, 257.0]) == 257
    assert mean_gradient("bf16", [257.0, 257.0]) == 256
    assert mean_gradient("fp16", [60000.0, 60000.0]) == 60000  # the sum is out of range
    assert mean_gradient("fp16", [2.0**-24, 2.0**-24]) == 2.0**-24  # and so is each half


def test_gradients_travel_in_the_communication_dtype_without_leaving_its_range():
    at_every_stage(_communication_dtype)


def _autocast(stage):
    def loss_of(model, rank, batch):
        with torch.autocast("cpu", torch.float16, enabled=not isinstance(model, shardwise.Engine)):
            output = model(inputs(rank, batch))
        assert output.dtype == torch.float16
        return output.float().square().mean()

    config = config_for(stage, torch_autocast={"enabled": True, "dtype": "float16"}, fp16={"initial_scale_power": 3})
    twin, engine = Twin(seeded(Mlp)), engine_for(seeded(Mlp), config)
    train_step(engine, loss_of, 0)
    assert engine.optimizer.cur_scale == 8
    assert float(engine.get_global_grad_norm()) == pytest.approx(twin.step(loss_of, [0]), rel=3e-3)


def test_torch_autocast_scales_the_loss_in_fp16():
    at_every_stage(_autocast)


class Sensitive(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(1024.0))
        self.gain = nn.Parameter(torch.tensor(257.0))
        self.first, self.norm, self.router, self.last = (
            nn.Linear(5, 6),
            nn.BatchNorm1d(6),
            nn.Linear(6, 6),
            nn.Linear(6, 1),
        )

    def forward(self, x):
        return self.last(self.router(self.norm(self.first(x)))).float() * self.gain / self.table[257]


def _sensitive(stage):
    for sharded_construction in (False, True):
        with shardwise.zero.Init(enabled=sharded_construction):
            model = seeded(Sensitive)
        engine = engine_for(model, config_for(stage, data_types={"keep_in_fp32_modules": ["gain", "rou*r"]}, **BF16))
        in_fp32 = {name for name, tensor in model.named_parameters() if tensor.dtype == torch.float32}
        assert in_fp32 == {"gain", "norm.weight", "norm.bias", "router.weight", "router.bias"}
        assert model.gain.item() == 257
        train_step(engine, plain_loss, 0)
        assert engine.was_step_applied()
        assert torch.equal(model.table, torch.arange(1024.0))
        assert model.norm.running_mean.dtype == torch.float32
        assert model.norm.running_mean.any()
    model = Sensitive()
    model._keep_in_fp32_modules_strict, model._keep_in_fp32_modules = ["gain"], ["router"]
    engine_for(model, config_for(stage, **BF16))
    assert (model.gain.dtype, model.router.weight.dtype) == (torch.float32, torch.bfloat16)
    with pytest.raises(shardwise.ConfigError, match="'ruoter' matches no parameter"):
        engine_for(Sensitive(), config_for(stage, data_types={"keep_in_fp32_modules": ["ruoter"]}, **BF16))


def test_buffers_batch_norm_and_named_modules_stay_in_fp32():
    at_every_stage(_sensitive)


class Products(TorchDispatchMode):
    """Sees the dtype in which torch is really asked to multiply."""

    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(word in func.__name__ for word in ("mm", "conv", "attention", "linear")):
            self.dtypes.append(args[1].dtype)
        return func(*args, **(kwargs or {}))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.attention, self.last = nn.Conv1d(4, 4, 2), nn.MultiheadAttention(4, 2), nn.Linear(4, 1)

    def forward(self, x):
        x = self.conv(x)
        x = checkpoint(lambda y: self.attention(y, y, y, need_weights=False)[0], x, use_reentrant=False)
        return self.last(x)


def _cpu_matmul(stage):
    norms = []
    for switch, bare, dtype in (
        (True, False, torch.float32),
        (True, True, torch.float32),
        (False, False, torch.bfloat16),
    ):
        engine = engine_for(seeded(Mixed), config_for(stage, shardwise={"cpu_fp32_matmul": switch}, **BF16))
        saved = []
        with Products() as seen:
            with torch.autograd.graph.saved_tensors_hooks(lambda t, s=saved: s.append(t) or t, lambda t: t):
                output = engine(inputs(0, 0))
            loss = output.float().square().mean()
            loss.backward() if bare else engine.backward(loss)
            with torch.inference_mode():
                engine(inputs(0, 0))
        assert set(seen.dtypes) == {dtype}
        assert output.dtype == torch.bfloat16
        assert {t.dtype for t in saved if t.numel()} == {torch.bfloat16}  # torch 2.11's checkpoint saves an empty one
        engine.step()
        norms.append(float(engine.get_global_grad_norm()))
        with Products() as outside:
            torch.ones(2, 2).bfloat16() @ torch.ones(2, 2).bfloat16()
        assert outside.dtypes == [torch.bfloat16]
    assert norms[0] == norms[1] == pytest.approx(norms[2], rel=0.02)


def test_cpu_matmul_runs_in_fp32_only_inside_the_engine():
    at_every_stage(_cpu_matmul)
