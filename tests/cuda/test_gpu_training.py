"""Every stage, precision and offload on GPUs, against one CPU process."""

import pytest
import torch
import torch.distributed as dist
from alone import be_impatient, random_run
from gpu_cases import (
    CASES,
    PAGEABLE,
    PINNED,
    RANKS,
    accumulate,
    both,
    lamb,
    like_twin,
    loss_on,
    pair,
    resume,
    small,
    train,
)
from gpus import on_gpus
from surprises import SURPRISES, surprising_run
from twin import STAGES, Mlp, Twin, adamw, config_for, engine_for, seeded, sgd, train_step

import shardwise
from shardwise.distributed import transports
from shardwise.distributed.groups import ProcessGroups

pytestmark = pytest.mark.gpu


def _case(name):
    CASES[name]()


@pytest.mark.parametrize("name", CASES)
def test_a_run_equals_the_twin(name):
    on_gpus(RANKS[name], _case, name)


def _offloads(folder):
    disk = {"device": "nvme", "nvme_path": str(folder)}
    return [
        {},
        {"offload_optimizer": PINNED},
        {"offload_optimizer": {**PAGEABLE, "ratio": 0.5}},
        both(PINNED),
        both(disk),
    ]


def _against_the_cpu(stage, folder):
    for zero in _offloads(folder):
        for make_optimizer in (sgd, adamw, lamb):
            twin = Twin(seeded(small), make_optimizer, clip=0.5)
            engine = engine_for(seeded(small), config_for(stage, 2, zero, gradient_clipping=0.5), make_optimizer)
            assert engine.device == torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
            for batch in range(4):
                train_step(engine, loss_on("cuda"), batch)
                if batch % 2:
                    twin.step(loss_on("cpu"), [batch - 1, batch])
            twin.assert_matches(engine)


@pytest.mark.parametrize("stage", STAGES)
def test_fp32_matches_one_cpu_process_with_every_offload(stage, tmp_path):
    on_gpus(2, _against_the_cpu, stage, tmp_path)


def _half_precision(stage, folder):
    twin = Twin(seeded(small), adamw)
    norms = [twin.step(loss_on("cpu"), [batch]) for batch in range(3)]
    for settings in (
        {"fp16": {"enabled": True, "auto_cast": True, "initial_scale_power": 8}},
        {"bf16": {"enabled": True, "auto_cast": True}},
        {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
    ):
        results = []
        for zero in _offloads(folder):
            engine = engine_for(seeded(small), config_for(stage, 1, zero, **settings), adamw)
            for batch, norm in enumerate(norms):
                train_step(engine, loss_on("cuda"), batch)
                assert float(engine.get_global_grad_norm()) == pytest.approx(norm, rel=0.1)
                if not batch:
                    results.append(shardwise.full_state_dict(engine.module))
            engine.backward(loss_on("cuda")(engine, 0, 0) * float("inf"))
            engine.step()
            assert engine.optimizer.overflow
        for offloaded in results[1:]:
            torch.testing.assert_close(offloaded, results[0])


@pytest.mark.parametrize("stage", STAGES)
def test_half_precision_follows_fp32_and_notices_overflow(stage, tmp_path):
    on_gpus(2, _half_precision, stage, tmp_path)


def _hybrid():
    for zero in ({"mics_shard_size": 2}, {"zero_hpz_partition_size": 2}):
        for offload in ({}, both(PINNED), both(PAGEABLE)):
            like_twin(accumulate, config_for(3, zero=zero | offload))
    like_twin(accumulate, (2, 2))
    like_twin(train, (2, 2), offload_policy=shardwise.CPUOffloadPolicy(pin_memory=False))


def test_hybrid_sharding():
    on_gpus(4, _hybrid)


def _resumes():
    resume(config_for(2), background=True)
    resume(config_for(2, zero={"offload_optimizer": PAGEABLE}))
    resume(config_for(3, zero=both(PINNED)), background=True)


def test_checkpoints_resume_to_the_bit():
    on_gpus(2, _resumes)


def _random_runs():
    be_impatient()
    for seed in range(3):
        random_run(seed, "cuda", steps=10)


def test_ranks_read_edit_evaluate_save_and_wait_at_random():
    on_gpus(2, _random_runs)


def _surprises():
    # A collective of the script's inside a pass runs beside ours, which needs NCCL's implicit launch order.
    surprises = [surprise for surprise in SURPRISES if not surprise.startswith("collective")]
    return [surprising_run(0, layout, "cuda", surprises) for layout in (2, 3)]


def test_ranks_that_leave_a_replay_get_the_twins_results():
    assert {count for rounds in on_gpus(2, _surprises)[0] for count in rounds} == {3}


def _means():
    ranks = range(dist.get_world_size())
    for dtype in (torch.bfloat16, torch.float16):
        values = (torch.randn(600, generator=torch.Generator().manual_seed(dist.get_rank())) * 2e4).clamp(-6e4, 6e4)
        expected = ProcessGroups(ranks, torch.device("cpu")).mean(values.to(dtype))
        for transports._FEW_RANKS in (8, 0):
            device = torch.device("cuda", torch.cuda.current_device())
            found = ProcessGroups(ranks, device).mean(values.to(device, dtype)).cpu()
            # The order of an fp32 sum can tip its one rounding to half. A sum in half differs in a third of them.
            assert found.isfinite().all() and (found != expected).float().mean() < 0.01


def test_half_gradients_are_summed_in_fp32_as_between_cpus():
    on_gpus(3, _means)


def _mixed_precision_loop():
    policy = shardwise.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    states = []
    for offload in (None, shardwise.CPUOffloadPolicy()):
        twin, loop = pair("fully_shard", sgd, mp_policy=policy, offload_policy=offload)
        for each in (twin, loop):
            each.train([0])
        states.append(shardwise.full_state_dict(loop.model))
        torch.testing.assert_close(states[-1], dict(twin.model.state_dict()), rtol=0, atol=0.02)
    torch.testing.assert_close(*states)


def test_fully_shard_in_bf16():
    on_gpus(2, _mixed_precision_loop)


def _host_syncs():
    counts = []
    for stage in STAGES:
        engine = engine_for(seeded(small), config_for(stage, bf16={"enabled": True, "auto_cast": True}), adamw)
        train_step(engine, loss_on("cuda"), 0)
        x = torch.ones(4, 5, device="cuda")
        with pytest.warns(UserWarning) as caught:  # switching the mode on warns too
            torch.cuda.set_sync_debug_mode("warn")
            engine.backward(engine(x).float().sum())
            engine.step()
            torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
    return counts


def test_a_step_makes_the_host_wait_once():
    assert on_gpus(2, _host_syncs) == [[1] * 4] * 2


def _compiled():
    twin, loop = pair(1)
    compiled = torch.compile(loop.model, backend="eager", fullgraph=True)
    loop.loss_of = lambda _, *args: loss_on("cuda")(compiled, *args)
    for each in (twin, loop):
        each.train(range(3))
    torch.testing.assert_close(shardwise.full_state_dict(loop.model), dict(twin.model.state_dict()))


def test_a_compiled_model_never_meets_weights_that_are_still_arriving():
    on_gpus(2, _compiled)


class KeepsAView(Mlp):
    kept = None

    def forward(self, x, route):
        self.kept = self.blocks[1][0].weight.detach() if self.kept is None else self.kept
        return super().forward(x * self.kept.sum(), route)


def _keeping_a_view():
    for layout in (3, config_for(3, 1, both(PINNED)), "fully_shard"):
        like_twin(lambda loop: loop.train(range(3)), layout, sgd, KeepsAView)


def test_a_view_that_forward_keeps_follows_the_weight():
    on_gpus(2, _keeping_a_view)
