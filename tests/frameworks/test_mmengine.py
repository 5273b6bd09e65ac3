"""MMEngine's FlexibleRunner on two ranks, against its own strategy in one plain process."""

import itertools
import os
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
from jobs import EXAMPLES, TESTS, run_job
from mmengine.hooks import Hook
from ranks import run_ranks
from regression import (
    OPTIMIZERS,
    SHARD_ALL,
    assert_same,
    error_of_update,
    exported,
    finds_the_circle,
)
from runners import ACCUMULATION, LIMIT, PRECISIONS, Regression, runner_for
from torch import nn
from twin import STAGES, Mlp, seeded

import shardwise
from shardwise.integrations.mmengine import ShardwiseOptimWrapper

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

RESUMED = [("sgd", "fp32"), ("adamw", "fp16")]


class OwnStep(Regression):
    def train_step(self, data, optim_wrapper):
        loss = 3 * self(**self.data_preprocessor(data, True), mode="loss")["loss"].mean()
        optim_wrapper.backward(optim_wrapper.scale_loss(loss))
        if optim_wrapper.should_update():
            optim_wrapper.step()
            optim_wrapper.zero_grad()
        return {"loss": loss}


def strategy_for(stage, zero=None, **options):
    return {"type": "ShardwiseStrategy", "zero_optimization": {"stage": stage, **SHARD_ALL, **(zero or {})}, **options}


def train(*args, **options):
    runner = runner_for(*args, **options)
    model = runner.train()
    logged = runner.message_hub.log_scalars
    return {
        "weights": shardwise.full_state_dict(model),
        **{name: logged[name].data[0].tolist() for name in ("val/mean/error", "train/lr", "train/base_lr")},
        "norms": logged["train/grad_norm"].data[0].tolist() if "train/grad_norm" in logged else [],
    }


def assert_same_run(run, expected, logs=("val/mean/error", "train/lr", "train/base_lr", "norms")):
    assert_same(run["weights"], expected["weights"])
    for name in logs:
        assert run[name] == pytest.approx(expected[name], abs=1e-5), name


def _training(folder):
    runs = {}
    for stage in STAGES:
        runs |= {(name, stage): train(folder, strategy_for(stage), optimizer=name) for name in OPTIMIZERS}
        runs |= {(half, stage): train(folder, strategy_for(stage, **PRECISIONS[half])) for half in ("fp16", "bf16")}
    in_strategy = {"gradient_accumulation_steps": ACCUMULATION, "gradient_clipping": LIMIT}
    for kind in ("ShardwiseOptimWrapper", "DeepSpeedOptimWrapper"):
        runs[kind] = train(folder, strategy_for(2, **in_strategy), wrapper={"type": kind})
    implied = {"train_batch_size": 12 * ACCUMULATION, "gradient_clipping": LIMIT}
    runs["train_batch_size"] = train(folder, strategy_for(1, config=implied), wrapper={})
    runs["offload"] = train(folder, strategy_for(3, {"offload_optimizer": {"device": "cpu"}}))
    runs["own step"] = train(folder, strategy_for(3), OwnStep())
    runs["scaled lr"] = train(folder, strategy_for(3), auto_scale_lr={"enable": True, "base_batch_size": 24})
    return runs


class Note(Hook):
    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint["note"] = checkpoint["state_dict"]["net.last.weight"].detach().clone()

    def after_load_checkpoint(self, runner, checkpoint):
        self.agrees = torch.equal(checkpoint["note"], checkpoint["state_dict"]["net.last.weight"])


class StopAfterOneEpoch(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            raise InterruptedError


def by_iteration(count):
    cycle = {"type": "OneCycleLR", "eta_max": 0.02, "total_steps": 5, "by_epoch": False}
    return {"train_cfg": {"by_epoch": False, "max_iters": count}, "param_scheduler": cycle}


def evaluate(folder, strategy, path, model=None):
    nothing = dict.fromkeys(["train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler"])
    return runner_for(folder, strategy, model, load_from=str(path), **nothing).val()["mean/error"]


def _saving(folder):
    runs = {}
    for stage, (name, half) in itertools.product(STAGES, RESUMED):
        home, dropout = folder / f"{name}-{stage}", 0.2 * (name == "adamw")
        runs[name, stage] = [
            train(home, strategy_for(stage, **PRECISIONS[half]), Regression(dropout), name, **options)
            for options in ({"saving": {"by_epoch": True}}, {"resume": str(home / "epoch_1.pth")})
        ]
    home, note = folder / "iterations", Note()
    whole = train(home, strategy_for(3), saving={"by_epoch": False}, custom_hooks=[Note()], **by_iteration(5))
    resumed = train(home, strategy_for(3), resume=str(home / "iter_2.pth"), custom_hooks=[note], **by_iteration(5))
    runs["iterations"] = whole, resumed, note.agrees

    best = {"max_keep_ckpts": 1, "save_best": "mean/error", "rule": "less"}
    with pytest.raises(InterruptedError):
        train(folder / "best", strategy_for(3), saving=best, custom_hooks=[StopAfterOneEpoch()])
    dist.barrier()  # rank 0 writes down where to resume from
    runs["best"] = train(folder / "best", strategy_for(3), saving=best, resume=True)
    by_count = {"train_cfg": {"by_epoch": False, "max_iters": 5, "val_interval": 2}}
    home, keeping = folder / "best by iteration", {"by_epoch": False, "save_best": "mean/error", "rule": "less"}
    runs["best by iteration"] = [
        train(home, strategy_for(3), **by_iteration(5) | by_count, **options)
        for options in ({"saving": keeping}, {"resume": str(home / "iter_2.pth")})
    ]
    runs["evaluated"] = [
        evaluate(folder, strategy_for(stage), folder / "best" / name)
        for stage, name in ((3, "epoch_2.pth"), (3, "best_mean_error_epoch_2.pth"), (1, "epoch_2.pth"))
    ]
    new_head = Regression()
    new_head.net.last = seeded(nn.Linear, 13, 2)
    evaluate(folder, strategy_for(3), folder / "best" / "best_mean_error_epoch_2.pth", new_head)
    runs["new head"] = shardwise.full_state_dict(new_head)
    return runs


def _message(action, *args, **kwargs):
    with pytest.raises(shardwise.ShardwiseError) as caught:
        action(*args, **kwargs)
    return str(caught.value)


def _refusals(folder):
    cases = {
        "accumulative_counts is 3": ({"gradient_accumulation_steps": 2}, {}),
        "max_norm is 3.0": ({"gradient_clipping": 1}, {}),
        "L2 norm only": ({}, {"wrapper": {"clip_grad": {"type": "value", "clip_value": 1}}}),
        "through OptimWrapperDict": ({}, {"optim_wrapper": {}, "param_scheduler": None}),
        "both the config and param_scheduler": ({"config": {"scheduler": {"type": "WarmupLR"}}}, {}),
        "inputs_to_half names 'image'": ({"bf16": {"enabled": True}, "inputs_to_half": ["image"]}, {}),
        "no checkpoint at": ({}, {"resume": str(folder / "absent.pth")}),
        "gives weights alone": ({}, {"resume": str(folder / "file.pth")}),
        "file.pth is damaged, or holds pickled objects": ({}, {"load_from": str(folder / "file.pth")}),
        "allow_pickle=True to the strategy": ({}, {"resume": str(folder / "folder.pth")}),
    }
    runner = runner_for(folder, strategy_for(2), train_cfg={"by_epoch": True, "max_epochs": 1})
    runner.train()
    for name, whole in (("folder.pth", True), ("file.pth", False)):
        runner.save_checkpoint(str(folder), name, save_optimizer=whole, meta={"ratio": Fraction(1, 3)})
    messages = {text: _message(train, folder, strategy_for(3, **own), **rest) for text, (own, rest) in cases.items()}
    trusting = runner_for(folder, strategy_for(3, allow_pickle=True), resume=str(folder / "folder.pth"))
    trusting.train()

    script = f"open({str(folder / 'executed')!r}, 'w').close()"
    runner.save_checkpoint(str(folder), "script.pth", meta={"config": script})
    runner_for(folder, strategy_for(3), resume=str(folder / "script.pth")).train()
    return messages, trusting.iter


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mmengine")


@pytest.fixture(scope="module")
def plain(folder):
    return {name: train(folder, optimizer=name) for name in OPTIMIZERS}


@pytest.fixture(scope="module")
def trained(folder):
    return run_ranks(2, _training, folder, timeout=240)


@pytest.fixture(scope="module")
def saved(folder):
    return run_ranks(2, _saving, folder, timeout=240)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_trains_and_validates_like_one_process(trained, plain, optimizer, stage):
    norms = plain[optimizer]["norms"]
    assert len(norms) == 4 and min(norms) < LIMIT < max(norms)
    for rank in trained:
        assert_same_run(rank[optimizer, stage], plain[optimizer])


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("half", "limit"), [("fp16", 0.005), ("bf16", 0.03)])
def test_half_precision_follows_fp32(trained, plain, half, limit, stage):
    weights = trained[0][half, stage]["weights"]
    assert 1e-5 < error_of_update(weights, plain["sgd"]["weights"], Regression().state_dict()) < limit


@pytest.mark.parametrize("run", ["ShardwiseOptimWrapper", "DeepSpeedOptimWrapper", "train_batch_size", "offload"])
def test_other_ways_to_the_same_run(trained, plain, run):
    assert_same_run(trained[0][run], plain["sgd"], logs=["val/mean/error", "train/base_lr"])


def test_a_model_keeps_its_own_train_step(trained, folder):
    assert_same_run(trained[0]["own step"], train(folder, model=OwnStep()))


def test_auto_scale_lr(trained, folder):
    assert_same_run(trained[0]["scaled lr"], train(folder, auto_scale_lr={"enable": True, "base_batch_size": 24}))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("optimizer", [name for name, _ in RESUMED])
def test_a_run_resumed_inside_a_window_equals_the_whole_one(saved, optimizer, stage):
    whole, resumed = saved[1][optimizer, stage]
    assert_same(resumed["weights"], whole["weights"], atol=0)
    assert [resumed[log] for log in ("train/lr", "train/base_lr")] == [whole["train/lr"], whole["train/base_lr"]]


def test_resumes_by_iteration_with_hooks(saved, folder):
    whole, resumed, hook_saw_its_weights = saved[0]["iterations"]
    assert_same(resumed["weights"], whole["weights"], atol=0)
    assert_same_run(resumed, train(folder, **by_iteration(5)))
    assert hook_saw_its_weights


def _resume(folder):
    return train(folder, strategy_for(2), resume=str(folder / "epoch_1.pth"))


def test_resumes_on_another_rank_count_and_stage(saved, plain, folder):
    assert_same_run(run_ranks(3, _resume, folder / "sgd-3")[2], plain["sgd"], logs=["train/lr", "norms"])


def test_keeps_the_last_and_the_best_and_evaluates_them(saved, plain, folder):
    assert_same(saved[0]["best"]["weights"], plain["sgd"]["weights"])
    kept = {name for name in os.listdir(folder / "best") if name.endswith(".pth")}
    assert kept == {"epoch_2.pth", "best_mean_error_epoch_2.pth"}
    assert saved[0]["evaluated"] == pytest.approx([plain["sgd"]["val/mean/error"][-1]] * 3, abs=1e-5)


def test_a_checkpoint_saved_again_for_a_best_score_skips_no_iteration(saved):
    whole, resumed = saved[0]["best by iteration"]
    assert_same(resumed["weights"], whole["weights"], atol=0)


def test_the_best_is_a_file_for_plain_mmengine(saved, plain, folder):
    error = evaluate(folder, None, folder / "best" / "best_mean_error_epoch_2.pth")
    assert error == pytest.approx(plain["sgd"]["val/mean/error"][-1], abs=1e-5)


def test_a_file_loads_into_a_model_with_a_new_head(saved, plain):
    head = {f"net.last.{name}": value for name, value in seeded(nn.Linear, 13, 2).state_dict().items()}
    assert_same(saved[1]["new head"], {**plain["sgd"]["weights"], **head})


def test_what_cannot_work_is_refused_by_name(tmp_path):
    for messages, iterations_after_opting_in in run_ranks(2, _refusals, tmp_path):
        assert {text: message for text, message in messages.items() if text not in message} == {}
        assert iterations_after_opting_in == 10
    assert not (tmp_path / "executed").exists()
    with pytest.raises(shardwise.UsageError, match="works only with"):
        ShardwiseOptimWrapper(torch.optim.SGD(Mlp().parameters())).step()


def test_a_script_for_deepspeed_runs_under_the_alias(tmp_path):
    run_job(tmp_path, TESTS / "frameworks" / "stock_mmengine.py")
    expected = train(tmp_path, wrapper={"accumulative_counts": 2, "clip_grad": {"max_norm": LIMIT}})
    for name in ("stage1", "stage3", "resumed"):
        assert_same(exported(tmp_path / name / "epoch_2.pth"), expected["weights"])
        assert torch.load(tmp_path / name / "errors1.pt") == pytest.approx(expected["val/mean/error"], abs=1e-5)
    weights = exported(tmp_path / "fp16" / "epoch_2.pth")
    assert 1e-5 < error_of_update(weights, expected["weights"], Regression().state_dict()) < 0.005


def test_the_example(tmp_path):
    run_job(tmp_path, EXAMPLES / "mmengine_train.py", as_deepspeed=False)
    assert finds_the_circle(exported(tmp_path / "circle" / "epoch_3.pth"))
