"""Offload changes where state lives, and never the algorithm."""

import errno
import os
import threading

import pytest
import torch
import torch.distributed as dist
import transformers
from offloading import offloaded, on_disk, resident_offloaded_bytes, rmsprop, wide
from ranks import run_ranks
from torch import nn, optim
from twin import (
    Mlp,
    Twin,
    adamw,
    assert_trains_like_twin,
    at_every_stage,
    config_for,
    engine_for,
    plain_loss,
    seeded,
    sgd,
    train_step,
)

import shardwise
from shardwise.offload import disk, pipeline
from shardwise.optim import whole
from shardwise.optim.plain import Lamb, Lion, Muon


def adagrad(parameters):
    return optim.Adagrad(parameters, lr=0.01, initial_accumulator_value=0.1)


def _same_numbers(stage, device, folder):
    for make_optimizer in (sgd, rmsprop, adamw, adagrad):
        config = config_for(stage, 2, offloaded(device, folder), gradient_clipping=0.5)
        engine, _ = assert_trains_like_twin(seeded(wide), config, make_optimizer=make_optimizer)
        assert type(engine.basic_optimizer) is type(make_optimizer(wide().parameters()))
        assert (on_disk(engine)[1] > 0.9) == (device == "nvme")


@pytest.mark.parametrize("device", ["cpu", "nvme"])
def test_the_users_algorithm_gives_the_same_numbers_under_offload(device, tmp_path):
    at_every_stage(_same_numbers, device, tmp_path / "new")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def _half_precision_is_bit_exact(folder):
    def trained(zero):
        engine = engine_for(seeded(wide), config_for(3, 2, zero, bf16={"enabled": True, "auto_cast": True}), adamw)
        for batch in range(6):
            train_step(engine, plain_loss, batch)
        return shardwise.full_state_dict(engine.module), on_disk(engine)

    disk_block = offloaded("nvme", folder)["offload_param"]
    for layout in ({}, {"mics_shard_size": 2}, {"zero_hpz_partition_size": 2}):
        expected, _ = trained(layout)
        for zero, low, high in (
            (offloaded("nvme", folder, buffer_count=1), 0.85, 1),
            (offloaded("nvme", folder, ratio=0.5), 0.4, 0.55),
            (offloaded("nvme", folder, ratio=0), 0, 0),
            ({"offload_optimizer": disk_block}, 0.85, 1),
            ({"offload_param": disk_block}, 0, 0),
            ({"cpu_offload": True, "cpu_offload_params": True, "cpu_offload_use_pin_memory": True}, 0, 0),
        ):
            state, shares = trained({**layout, **zero})
            torch.testing.assert_close(state, expected, rtol=0, atol=0)
            assert all(low <= share <= high for share in shares), (zero, shares)


def test_every_offload_setting_and_hybrid_layout_is_bit_exact(tmp_path):
    run_ranks(4, _half_precision_is_bit_exact, tmp_path)


def _nothing_stays_resident(folder):
    for make_optimizer in (adamw, rmsprop, Lamb):
        engine = engine_for(seeded(wide), config_for(3, zero=offloaded("nvme", folder)), make_optimizer)
        for batch in range(2):
            train_step(engine, plain_loss, batch)
        assert resident_offloaded_bytes() == 0
    next(buffer.weights.master for buffer in engine._sharded.buffers if disk.is_on_disk(buffer.weights.master)).sum()
    assert resident_offloaded_bytes() > 0


def test_state_on_disk_is_let_go_of_after_each_step(tmp_path):
    run_ranks(2, _nothing_stays_resident, tmp_path / "offloaded")


@pytest.mark.parametrize("buffers", [1, 2, 4])
def test_the_pipeline_overlaps_within_its_buffers(buffers, tmp_path, monkeypatch):
    tensor = disk.DiskStore(torch.device("cpu"), folder=tmp_path).zeros(10_000, torch.float32)
    resident, counts, threads = set(), [], set()

    def read(piece):
        resident.add(piece.data_ptr())
        counts.append(len(resident))
        threads.add(threading.get_ident())

    def write(piece, changed):
        resident.remove(piece.data_ptr())
        threads.add(threading.get_ident())

    monkeypatch.setattr(disk, "read_ahead", read)
    monkeypatch.setattr(disk, "write_behind", write)
    for chunk in pipeline.OffloadPipeline(1100, buffers).carry([(None, [tensor])], [True]):
        for _, (piece,) in chunk:
            assert piece.data_ptr() in resident
            piece += 1
    assert tensor.tolist() == [1] * 10_000
    assert not resident
    assert max(counts) <= buffers
    assert len(threads - {threading.get_ident()}) == 2


def _through_the_device_link(folder):
    # Stands in for a GPU: half weights and gradients are copied to the host and back, on torch's CPU streams.
    pipeline._must_cross = lambda operand, first: operand.dtype != first.dtype
    states = []
    for zero in ({}, offloaded("nvme", folder)):
        engine = engine_for(seeded(wide), config_for(2, zero=zero, bf16={"enabled": True, "auto_cast": True}), adamw)
        for batch in range(3):
            train_step(engine, plain_loss, batch)
        states.append(engine.module_state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_weights_on_another_device_cross_to_the_host_and_back(tmp_path):
    run_ranks(2, _through_the_device_link, tmp_path)


def _disk_trouble(folder):
    twin, model, rank = Twin(seeded(wide), adamw), seeded(wide), dist.get_rank()
    unusable = folder / "file" / "below" if rank == 1 else folder
    with pytest.raises(shardwise.OffloadError, match=r"rank 1 cannot put .* in .*below: Not a directory"):
        engine_for(model, config_for(2, zero=offloaded("nvme", unusable)), adamw)
    engine = engine_for(model, config_for(2, zero=offloaded("nvme", folder)), adamw)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if rank == 1:
        os.posix_fallocate = full
    with pytest.raises(shardwise.OffloadError, match=r"rank 1 .*No space left on device"):
        train_step(engine, plain_loss, 0)
    twin.step(plain_loss, [0])
    twin.assert_matches(engine)  # the step was completed, so it can still be saved


def test_an_unwritable_or_full_disk_is_reported_on_every_rank(tmp_path):
    (tmp_path / "file").touch()
    run_ranks(2, _disk_trouble, tmp_path)


def _two_jobs(folder):
    jobs = [
        (
            engine_for(seeded(wide, seed=seed), config_for(3, zero=offloaded("nvme", folder)), adamw),
            Twin(seeded(wide, seed=seed), adamw),
        )
        for seed in range(2)
    ]
    for batch in range(2):
        for engine, twin in jobs:
            train_step(engine, plain_loss, batch)
            twin.step(plain_loss, [batch])
            twin.assert_matches(engine)
    assert list(folder.iterdir()) == []  # so a killed job leaves nothing either


def test_jobs_share_a_folder_and_never_have_files_in_it(tmp_path):
    run_ranks(2, _two_jobs, tmp_path)


class Stranger(optim.Optimizer):
    """Needs true shapes, counts steps in its group, and takes a missing gradient for zero."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "step": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] += 1
            for weight in group["params"]:
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                rows = self.state[weight].setdefault("rows", torch.ones_like(weight[..., :1]))
                rows += gradient.square().mean(-1, keepdim=True)
                weight.data = weight * 0.99 - group["lr"] / group["step"] * gradient / rows.sqrt()


def _matrices(parameters):
    return [tensor for tensor in parameters if tensor.dim() == 2]


WHOLE_TENSORS = {
    "lamb": lambda p: Lamb(p, lr=0.01, eps=1e-4, weight_decay=0.1),
    "muon": lambda p: Muon(_matrices(p), lr=0.01),
    "torch-adafactor": optim.Adafactor,
    "transformers-adafactor": transformers.Adafactor,
    "stranger": Stranger,
}


def _whole_tensors(stage, name, folder):
    whole._BATCH_PER_RANK = 100
    for zero in ({}, offloaded("nvme", folder, buffer_size=50)):
        model = seeded(Mlp)
        for tensor in model.parameters():
            tensor.requires_grad = name != "muon" or tensor.dim() == 2
        _, twin = assert_trains_like_twin(model, config_for(stage, zero=zero), make_optimizer=WHOLE_TENSORS[name])
        for key, value in twin.optimizer.state[twin.model.first.weight].items():
            ours = shardwise.safe_get_full_optimizer_state(model.first.weight, key)
            torch.testing.assert_close(ours.float(), torch.as_tensor(value).float())


@pytest.mark.parametrize("name", WHOLE_TENSORS)
def test_optimizers_that_need_whole_tensors_give_the_unsharded_result(name, tmp_path):
    at_every_stage(_whole_tensors, name, tmp_path, world_size=3)


def _bit_for_bit(stage):
    from offline_bitsandbytes import bnb

    # These round to 8 bits or to bf16, or take signs, so gradients must be equal to the bit: both ranks get one batch.
    def loss_of(model, _, batch):
        return plain_loss(model, 0, batch)

    for build in (bnb.optim.Lion8bit, bnb.optim.AdamW8bit, bnb.optim.AdamW, Lion, lambda p: optim.Muon(_matrices(p))):
        model = seeded(wide)
        twin, engine = Twin(model, build), engine_for(model, config_for(stage, zero={"cpu_offload": True}), build)
        train_step(engine, loss_of, 0)
        twin.step(loss_of, [0])
        twin.assert_matches(engine, atol=1e-7)
        twin.model.load_state_dict(shardwise.full_state_dict(model))
        twin.model.zero_grad()
        train_step(engine, loss_of, 1)
        twin.step(loss_of, [1])
        twin.assert_matches(engine, atol=1e-7)


def test_bitsandbytes_lion_and_torchs_muon_keep_their_algorithms():
    at_every_stage(_bit_for_bit)


def _hybrid_whole():
    for zero in ({"mics_shard_size": 2}, {"zero_hpz_partition_size": 2}):
        assert_trains_like_twin(seeded(Mlp), config_for(3, zero=zero), make_optimizer=WHOLE_TENSORS["lamb"])


def test_whole_tensors_on_hybrid_layouts():
    run_ranks(4, _hybrid_whole)


class GlobalNorm(optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1e-3)
        super().step()


class Talkative(optim.SGD):
    def step(self):
        dist.all_reduce(torch.ones(1))


class Combined(optim.Optimizer):
    def __init__(self, parameters, first=Stranger, share_groups=True):
        parameters = list(parameters)
        super().__init__(parameters, {})
        self.inner = [first(_matrices(parameters)), adagrad([tensor for tensor in parameters if tensor.dim() == 1])]
        if share_groups:
            self.param_groups = [group for inner in self.inner for group in inner.param_groups]

    def step(self):
        for inner in self.inner:
            inner.step()


class Apart(Combined):
    def __init__(self, parameters):
        super().__init__(parameters, share_groups=False)


class CoupledWithin(Combined):
    def __init__(self, parameters):
        super().__init__(parameters, GlobalNorm)


class OwnList(Stranger):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.matrices = _matrices(self.param_groups[0]["params"])


class Particular(optim.Optimizer):
    """Goes by its parameters' names and attributes, and counts steps beside their state, as MADGRAD does."""

    def __init__(self, model):
        model.first.weight.lr_scale = 0.1
        super().__init__(model.named_parameters(), {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        count = self.state.setdefault("k", torch.zeros(1)).add_(1)
        (group,) = self.param_groups
        for name, weight in zip(group["param_names"], group["params"], strict=True):
            weight -= (
                group["lr"] * getattr(weight, "lr_scale", 1) * (0.5 if "bias" in name else 1) * weight.grad / count
            )


def _assert_trains_alike(config, build, afterwards=lambda optimizer: None):
    """`build` takes the model. What is done `afterwards` is done to the optimizer that `initialize` returns."""
    twin, model = Twin(seeded(Mlp)), seeded(Mlp)
    twin.optimizer = build(twin.model)
    afterwards(twin.optimizer)
    for batch in range(3):
        twin.step(plain_loss, [batch])
    engine = engine_for(model, config, lambda _: build(model))
    afterwards(engine.optimizer)
    for batch in range(3):
        train_step(engine, plain_loss, batch)
    twin.assert_matches(engine)


def _with_overrides(model):
    from offline_bitsandbytes import bnb

    manager = bnb.optim.GlobalOptimManager.get_instance()
    manager.initialize()
    manager.override_config(model.first.bias, "lr", 0.0)
    manager.register_parameters(model.parameters())
    manager.pid2config.clear()  # as when the parameters have been replaced, and only their positions are left
    manager.register_module_override(model.last, "weight", {"lr": 0.0})
    return bnb.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)


def _what_optimizers_know(folder):
    for config in (config_for(0), config_for(2), config_for(0, zero=offloaded("nvme", folder, buffer_size=50))):
        for build in (Particular, _with_overrides, lambda model: Combined(model.parameters())):
            _assert_trains_alike(config, build)


def test_names_attributes_overrides_counters_and_inner_optimizers_carry_over(tmp_path):
    run_ranks(2, _what_optimizers_know, tmp_path)


def _hooks(folder):
    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.05)

    def clamp(optimizer, *_):
        for weight in optimizer.param_groups[0]["params"]:
            weight.data.clamp_(-0.2, 0.2)

    def register(optimizer):
        optimizer.register_step_post_hook(clamp)
        optimizer.register_step_pre_hook(clip)

    calls = []
    for stage in (0, 2):
        config = config_for(stage, zero=offloaded("nvme", folder, buffer_size=50))
        for make in (sgd, rmsprop, Stranger):
            _assert_trains_alike(config, lambda model, make=make: make(model.parameters()), register)
            engine = engine_for(seeded(Mlp), config, make)
            if dist.get_rank() == 0:
                engine.basic_optimizer.register_step_post_hook(lambda *_: calls.append(1))
            train_step(engine, plain_loss, 0)
    return len(calls)


def test_step_hooks_fire_once_an_update_and_their_edits_count(tmp_path):
    assert run_ranks(2, _hooks, tmp_path) == [6, 0]


def _refused():
    for kind, reason in (
        (GlobalNorm, "depends on the others"),
        (CoupledWithin, "depends on the others"),
        (Talkative, "communicates"),
        (optim.LBFGS, "closure"),
        (Apart, "groups of its own"),
        (OwnList, "keeps parameters in `matrices`"),
    ):
        with pytest.raises(shardwise.ConfigError, match=f"{kind.__name__}.*{reason}"):
            engine_for(Mlp(), config_for(1), kind)
    assert_trains_like_twin(seeded(Mlp), config_for(0), make_optimizer=lambda p: GlobalNorm(p, lr=1))


def test_optimizers_that_cannot_be_right_are_refused_with_the_reason():
    run_ranks(2, _refused)


def _from_config():
    def one_step(optimizer):
        model = nn.ModuleDict({"embed": nn.Linear(2, 2, bias=False), "tall": nn.Linear(2, 8)})
        for tensor in model.parameters():
            nn.init.constant_(tensor, 3.0)
        engine = shardwise.initialize(model=model, config=config_for(1, optimizer=optimizer))[0]
        engine.backward(2 * (model.embed.weight.sum() + model.tall.bias.sum() + model.tall.weight.diagonal().sum()))
        engine.step()
        return [3 - tensor.flatten()[0].item() for tensor in model.parameters()]

    singular_value = 0.5**0.5
    for _ in range(5):
        singular_value = 3.4445 * singular_value - 4.7750 * singular_value**3 + 2.0315 * singular_value**5
    assert one_step({"type": "Muon"}) == pytest.approx([3e-4, 0.02 * 2 * singular_value, 3e-4], abs=1e-6)
    # Lamb's direction is 0.1 / sqrt(0.001) and its bias correction the inverse, so it moves by lr x the trust ratio.
    trust = 3 / (0.1 / 0.001**0.5)
    assert one_step({"type": "Lamb", "params": {"lr": 0.1}})[0] == pytest.approx(0.1 * trust, abs=1e-5)
    assert one_step({"type": "lamb", "params": {"lr": 0.1, "max_coeff": 0.3}})[0] == pytest.approx(0.03, abs=1e-5)
    assert one_step({"type": "Lion"})[0] == pytest.approx(1e-3, abs=1e-6)
    no_correction = {"type": "Adam", "params": {"lr": 0.1, "bias_correction": False}}
    assert one_step(no_correction)[0] == pytest.approx(0.1 * 0.1 / 0.001**0.5, abs=1e-5)
    decayed = {"lr": 0.1, "weight_decay": 0.5}
    assert one_step({"type": "Adam", "params": decayed})[0] == pytest.approx(0.25, abs=1e-5)
    assert one_step({"type": "Adam", "params": {**decayed, "adam_w_mode": False}})[0] == pytest.approx(0.1, abs=1e-5)
    assert one_step({"type": "AdamW", "params": {"lr": 0.1, "torch_adam": True}})[0] == pytest.approx(0.103, abs=1e-5)


def test_config_optimizers_have_deepspeeds_formulas_and_defaults():
    run_ranks(2, _from_config)


def _existing_state(stage):
    for make_optimizer in (adamw, rmsprop, optim.Adafactor):
        twin, warmed = Twin(seeded(Mlp), make_optimizer), Twin(seeded(Mlp), make_optimizer)
        twin.step(plain_loss, [0]), warmed.step(plain_loss, [0])
        engine = engine_for(warmed.model, config_for(stage), lambda _, warmed=warmed: warmed.optimizer)
        engine.optimizer.load_state_dict(engine.optimizer.state_dict())
        train_step(engine, plain_loss, 1)
        twin.step(plain_loss, [1])
        twin.assert_matches(engine)


def test_state_from_before_initialize_carries_over():
    at_every_stage(_existing_state)
