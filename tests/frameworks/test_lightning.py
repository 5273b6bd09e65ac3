"""Lightning's Trainer on two ranks, against the same Trainer in one plain process."""

import inspect
import os
import sys
import warnings
from fractions import Fraction

import lightning
import pytest
import torch
import torch.distributed as dist
from jobs import EXAMPLES, TESTS, run_job, try_command
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from ranks import run_ranks
from regression import (
    OPTIMIZERS,
    SHARD_ALL,
    assert_same,
    error_of_update,
    exported,
    finds_the_circle,
    micro_batch,
    samples,
)
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from twin import STAGES, Mlp, gathered_units, seeded

import shardwise
from shardwise.integrations.lightning import ShardwiseStrategy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

# Five batches leave a short last window. The limit clips the first updates only, or it would hide a wrong scale.
WINDOWS = {"accumulate_grad_batches": 2, "gradient_clip_val": 6.0}
RESUMED = [("sgd", "32-true"), ("adamw", "16-true")]


class Regression(lightning.LightningModule):
    def __init__(self, optimizer="sgd", dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = seeded(Mlp, depth=2)
        self.gain = nn.Parameter(torch.ones(1))  # belongs to the root unit, and is used outside `forward`
        self.drop = nn.Dropout(dropout)

    def loss(self, batch):
        assert batch["x"].dtype == self.gain.dtype == self.dtype
        return ((self.net(self.drop(batch["x"])) * self.gain).float() - batch["y"].float()).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch["x"])

    def configure_optimizers(self):
        options = dict(OPTIMIZERS[self.hparams.optimizer])
        optimizer = getattr(torch.optim, options.pop("type"))(self.parameters(), **options)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Manual(Regression):
    """Two updates in a step, after a backward that is thrown away."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        for _ in range(2):
            self.manual_backward(100 * self.loss(batch))
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
            optimizer.zero_grad()
        self.lr_schedulers().step()


def loader(count=60):
    """Lightning would add a sampler that shuffles."""
    data = samples(count)
    return DataLoader(
        data, micro_batch(), sampler=DistributedSampler(data, shuffle=False) if dist.is_initialized() else None
    )


def trainer_for(stage=None, config=None, zero=None, frozen=False, **options):
    """With a stage, on all the ranks there are."""
    warnings.resetwarnings()  # Lightning advises on loader workers and much else
    warnings.simplefilter("ignore")
    if stage is not None:
        config = {"zero_optimization": {**SHARD_ALL, **(zero or {})}, **(config or {})}
        strategy = ShardwiseStrategy(config, stage=stage, exclude_frozen_parameters=frozen)
        options = {"strategy": strategy, "devices": dist.get_world_size(), **options}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in options.get("callbacks", ()))
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": saves,
        "enable_model_summary": False,
    }
    return lightning.Trainer(**{"accelerator": "cpu", "devices": 1, "max_epochs": 2, **quiet, **options})


def fit(model, stage=None, resume=None, **options):
    trainer = trainer_for(stage, **options)
    trainer.fit(model, loader(), loader(24), ckpt_path=resume)
    return {
        "weights": shardwise.full_state_dict(model),
        "val": float(trainer.callback_metrics["val"]),
        "steps": trainer.global_step,
    }


def assert_same_run(run, expected):
    assert_same(run["weights"], expected["weights"])
    assert run["val"] == pytest.approx(expected["val"], abs=1e-5)
    assert run["steps"] == expected["steps"]


def computing_in(precision):
    return {"precision": precision, "config": {"fp16": {"initial_scale_power": 10}} if precision == "16-true" else {}}


def _training():
    runs = {(name, stage): fit(Regression(name), stage, **WINDOWS) for name in OPTIMIZERS for stage in STAGES}
    for stage in STAGES:
        runs["manual", stage] = fit(Manual(), stage)
        for precision in ("16-true", "bf16-true", "bf16-mixed"):
            runs[precision, stage] = fit(Regression(), stage, **computing_in(precision), **WINDOWS)
    runs["half in config"] = fit(Regression(), 3, config={"bf16": {"enabled": True}}, **WINDOWS)
    runs["unclipped"] = fit(Regression(), 2)
    runs["growing"] = fit(Regression(), 1, callbacks=[GradientAccumulationScheduler({0: 2, 1: 3})])
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    runs["offload"] = fit(Regression("adamw"), 3, zero=offload, **WINDOWS)
    options = dict(OPTIMIZERS["sgd"])
    in_config = {
        "optimizer": {"type": options.pop("type"), "params": options},
        "scheduler": {"type": "StepLR", "params": {"step_size": 2, "gamma": 0.7}},
        **dict.fromkeys(["train_batch_size", "gradient_accumulation_steps", "gradient_clipping"], "auto"),
        "bf16": {"enabled": "auto"},
    }
    runs["optimizer in config"] = fit(Regression("adamw"), 2, config=in_config, **WINDOWS)
    runs["configure_model"] = fit(BuiltLate(), 3, **WINDOWS)
    return runs


class BuiltLate(Regression):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        self.net = seeded(Mlp, depth=2)
        assert "sharded" in repr(self.net.first.weight)


def _saving(folder):
    runs = {}
    for stage in STAGES:
        for name, precision in RESUMED:
            options = {**computing_in(precision), **WINDOWS}
            home = folder / f"{name}-{precision}-{stage}"
            dropout = 0.2 * (name == "adamw")
            every = [ModelCheckpoint(home, "{epoch}", save_top_k=-1)]
            whole = fit(Regression(name, dropout), stage, callbacks=every, **options)
            resumed = fit(Regression(name, dropout), stage, resume=home / "epoch=0.ckpt", **options)
            runs[name, precision, stage] = whole, resumed

    best = ModelCheckpoint(folder / "top", "{epoch}", monitor="val", save_top_k=2, save_last="link")
    model, trainer = Regression(), trainer_for(3, callbacks=[best], max_epochs=4, enable_model_summary=True)
    trainer.fit(model, loader(), loader(24))
    runs["top"] = {os.path.basename(path): float(value) for path, value in best.best_k_models.items()}
    runs["last"] = shardwise.full_state_dict(model)
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    runs["tested"] = [
        trainer.test(model, loader(24), verbose=False),
        trainer.test(dataloaders=loader(24), ckpt_path=best.kth_best_model_path, verbose=False),
        trainer_for(1).validate(Regression(), loader(24), ckpt_path=best.best_model_path, verbose=False),
        trainer_for(3).validate(Regression(), loader(24), ckpt_path=folder / "weights.ckpt", verbose=False),
    ]
    runs["from file"] = fit(Regression("adamw"), 3, resume=folder / "plain" / "epoch=0.ckpt", **WINDOWS)

    model, trainer = Regression(), trainer_for(3, frozen=True, max_epochs=1)
    model.net.first.requires_grad_(False)
    trainer.fit(model, loader())
    trainer.save_checkpoint(folder / "adapter.ckpt", weights_only=True)
    return runs


class Inspecting(Regression):
    """Does on rank 0 alone what needs the other rank's shards."""

    def training_step(self, batch):
        loss = self.loss(batch)
        self.gathered = gathered_units(self.trainer.strategy.engine)
        return loss

    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            self.seen = self.net.last.weight.clone()

    on_train_epoch_end = on_validation_epoch_end = on_train_batch_end

    def on_predict_epoch_end(self):
        dist.barrier()


def _uneven():
    model, trainer = Inspecting(), trainer_for(3, config={"shardwise": {"timeout_seconds": 20}})
    trainer.fit(model, loader(), loader(24))
    predictions = trainer.predict(model, DataLoader(samples(13), 6))
    return model.gathered, getattr(model, "seen", None), torch.cat(predictions), shardwise.full_state_dict(model)


class ClipsItself(Regression):
    def configure_gradient_clipping(self, *_, **__):
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)


class ClipsManually(Manual):
    def training_step(self, batch):
        self.clip_gradients(self.optimizers(), 0.5)


class TwoOptimizers(Manual):
    def configure_optimizers(self):
        return [torch.optim.SGD(self.net.parameters()), torch.optim.SGD([self.gain])]


REFUSALS = {
    "accumulate_grad_batches is 1": (Regression, {"config": {"gradient_accumulation_steps": 4}}),
    "gradient_clip_val is 6.0": (Regression, {"config": {"gradient_clipping": 1}, **WINDOWS}),
    "precision is bf16-true": (Regression, {"config": {"fp16": {"enabled": True}}, "precision": "bf16-true"}),
    "cannot work through DoublePrecision": (Regression, {"precision": "64-true"}),
    "by norm only": (Regression, {"gradient_clip_algorithm": "value", **WINDOWS}),
    "both the config and configure_optimizers": (Regression, {"config": {"scheduler": {"type": "WarmupLR"}}}),
    "overrides configure_gradient_clipping": (ClipsItself, {}),
    '"gradient_clipping": 0.5': (ClipsManually, {}),
    "one optimizer": (TwoOptimizers, {}),
}


def _message(action, *args, **kwargs):
    with pytest.raises(shardwise.ShardwiseError) as caught:
        action(*args, **kwargs)
    return str(caught.value)


def _refusals(folder):
    messages = {text: _message(fit, model(), 3, **options) for text, (model, options) in REFUSALS.items()}
    model, trainer = Regression(), trainer_for(2, max_epochs=1)
    model.hparams.ratio = Fraction(1, 3)
    trainer.fit(model, loader())
    trainer.save_checkpoint(folder / "pickled.ckpt")
    messages["weights_only=False"] = _message(fit, Regression(), 2, resume=folder / "pickled.ckpt")
    messages["not a local path"] = _message(trainer.save_checkpoint, "memory://bucket/a.ckpt")
    messages["no checkpoint at"] = _message(fit, Regression(), 2, resume=folder)
    trainer = trainer_for(2)
    trainer.fit(Regression(), loader(), ckpt_path=folder / "pickled.ckpt", weights_only=False)
    return messages, trainer.global_step


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lightning")


@pytest.fixture(scope="module")
def plain(folder):
    every = [ModelCheckpoint(folder / "plain", "{epoch}", save_top_k=-1)]
    return {"sgd": fit(Regression(), **WINDOWS), "adamw": fit(Regression("adamw"), callbacks=every, **WINDOWS)}


@pytest.fixture(scope="module")
def trained():
    return run_ranks(2, _training, timeout=240)


@pytest.fixture(scope="module")
def saved(folder, plain):
    return run_ranks(2, _saving, folder, timeout=240)


@pytest.fixture(scope="module")
def uneven():
    return run_ranks(2, _uneven)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_trains_and_validates_like_one_process(trained, plain, optimizer, stage):
    assert plain[optimizer]["steps"] == 6
    for rank in trained:
        assert_same_run(rank[optimizer, stage], plain[optimizer])


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("precision", "limit"), [("16-true", 0.005), ("bf16-true", 0.03), ("bf16-mixed", 0.03)])
def test_half_precision_follows_fp32(trained, plain, precision, limit, stage):
    weights = trained[0][precision, stage]["weights"]
    assert 1e-5 < error_of_update(weights, plain["sgd"]["weights"], Regression().state_dict()) < limit


def test_precision_from_the_config_alone(trained):
    runs = trained[0]
    assert_same(runs["half in config"]["weights"], runs["bf16-true", 3]["weights"], atol=0)


def test_manual_optimization(trained):
    expected = fit(Manual())
    for stage in STAGES:
        assert_same_run(trained[1]["manual", stage], expected)


def test_nothing_is_clipped_unless_asked(trained):
    expected = fit(Regression())
    assert_same_run(trained[0]["unclipped"], expected)
    for limit in (1.0, WINDOWS["gradient_clip_val"]):  # so these limits do bite
        assert abs(fit(Regression(), gradient_clip_val=limit)["val"] - expected["val"]) > 1e-3


def test_accumulation_may_change_between_epochs(trained):
    expected = fit(Regression(), callbacks=[GradientAccumulationScheduler({0: 2, 1: 3})])
    assert_same_run(trained[0]["growing"], expected)


@pytest.mark.parametrize(
    ("run", "optimizer"), [("offload", "adamw"), ("optimizer in config", "sgd"), ("configure_model", "sgd")]
)
def test_other_ways_to_the_same_run(trained, plain, run, optimizer):
    assert_same_run(trained[0][run], plain[optimizer])


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("kind", RESUMED)
def test_a_resumed_run_equals_the_whole_one(saved, kind, stage):
    whole, resumed = saved[1][(*kind, stage)]
    assert_same(resumed["weights"], whole["weights"], atol=0)
    assert resumed["steps"] == whole["steps"] == 6


def _resume(path):
    return fit(Regression(), 2, resume=path, **WINDOWS)


def test_resumes_on_another_rank_count_and_stage(saved, folder):
    resumed = run_ranks(3, _resume, folder / "sgd-32-true-3" / "epoch=0.ckpt")[2]
    assert_same_run(resumed, fit(Regression(), **WINDOWS))


def test_resumes_from_a_file_of_plain_lightning(saved, plain):
    assert_same_run(saved[0]["from file"], plain["adamw"])


def test_only_the_best_checkpoints_stay_and_they_evaluate(saved, folder):
    runs = saved[0]
    assert len(runs["top"]) == 2
    assert {path.name for path in (folder / "top").iterdir()} == {*runs["top"], "last.ckpt"}
    assert (folder / "top" / "last.ckpt" / "checkpoint" / "manifest.json").exists()
    last, (best, second) = fit(Regression(), max_epochs=4)["val"], sorted(runs["top"].values())
    assert second - best > 1e-3
    assert [result[0]["val"] for result in runs["tested"]] == pytest.approx([last, second, best, last], abs=1e-5)


def test_weights_only_gives_a_file_for_plain_lightning(saved, folder):
    model = Regression.load_from_checkpoint(folder / "weights.ckpt", weights_only=True)
    assert_same(model.state_dict(), saved[0]["last"], atol=0)
    trained = {name for name in model.state_dict() if not name.startswith("net.first")}
    assert set(torch.load(folder / "adapter.ckpt")["state_dict"]) == trained


def test_stage_3_frees_blocks_within_a_step(uneven):
    gathered = uneven[0][0]
    assert "Inspecting" in gathered and len(gathered) <= 3  # the root, the last block, and a prefetch at most


def test_stage_3_serves_rank_0_hooks_and_uneven_predictions(uneven):
    (_, seen, first, weights), (_, _, second, _) = uneven
    assert torch.equal(seen, weights["net.last.weight"])
    model = Regression()
    model.load_state_dict(weights)
    expected = model.net(torch.stack([sample["x"] for sample in samples(13)]))
    torch.testing.assert_close((first, second), (expected[::2], expected[1::2]))


def test_what_cannot_work_is_refused_by_name(tmp_path):
    for messages, steps_after_opting_in in run_ranks(2, _refusals, tmp_path):
        assert {text: message for text, message in messages.items() if text not in message} == {}
        assert steps_after_opting_in == 10
    with pytest.raises(shardwise.ConfigError, match="no argument offload_optimizer"):
        ShardwiseStrategy(offload_optimizer=True)
    with pytest.raises(shardwise.ConfigError, match=r"sets zero_optimization\.stage to 1, but stage is 3"):
        ShardwiseStrategy({"zero_optimization": {"stage": 1}}, stage=3)


def test_the_arguments_are_spelled_out_for_lightning_cli():
    parameters = inspect.signature(ShardwiseStrategy).parameters.values()
    defaults = {one.name: one.default for one in parameters if one.kind != one.VAR_KEYWORD}
    assert "timeout" in defaults
    strategy = ShardwiseStrategy(**defaults | {"stage": 3, "process_group_backend": "gloo"})
    assert (strategy.config, strategy.process_group_backend) == ({"zero_optimization": {"stage": 3}}, "gloo")


def test_a_script_for_deepspeed_runs_under_the_alias(plain, tmp_path):
    packages = ("lightning.pytorch", "pytorch_lightning")
    run_job(tmp_path, TESTS / "frameworks" / "stock_lightning.py", *packages)
    expected, model = plain["sgd"]["weights"], Regression()
    model.load_state_dict(expected)
    loss = model.loss(next(iter(DataLoader(samples(), 60)))).item()
    for home in (tmp_path / package for package in packages):
        for name, stage in (("named", 2), ("config", 3), ("resumed", 3)):
            assert_same(exported(home / name / "epoch=1.ckpt"), expected)
            assert_same(Regression.load_from_checkpoint(home / name / "fp32.ckpt").state_dict(), expected)
            assert torch.load(home / name / "facts.pt") == {"stage": stage, "scale": 1, "loss": pytest.approx(loss)}
        weights = exported(home / "fp16" / "epoch=1.ckpt")
        assert 1e-5 < error_of_update(weights, expected, Regression().state_dict()) < 0.005
        assert torch.load(home / "fp16" / "facts.pt")["scale"] == 2**10


def test_a_fabric_script_that_starts_its_own_ranks(tmp_path):
    status, output = try_command(tmp_path, sys.executable, TESTS / "frameworks" / "stock_fabric.py")
    assert status == 0 and output.count("all checks passed") == 2, output


def test_the_example(tmp_path):
    run_job(tmp_path, EXAMPLES / "lightning_train.py", as_deepspeed=False)
    assert finds_the_circle(torch.load(tmp_path / "circle.ckpt")["state_dict"])
