"""An MMEngine runner for the problem in `regression.py`."""

import itertools
import warnings

import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.runner._flexible_runner import FlexibleRunner
from regression import OPTIMIZERS, micro_batch, samples
from torch import nn
from twin import Mlp, seeded

# Two epochs of five batches: an epoch ends inside a window, and the last window holds one batch.
ACCUMULATION, LIMIT = 3, 3.0  # it clips some updates only, or it would hide a wrong scale
PRECISIONS = {
    "fp32": {},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 10}, "inputs_to_half": ["x"]},
    "bf16": {"bf16": {"enabled": True}, "inputs_to_half": [0]},
}
_RUNS = itertools.count()


class Regression(BaseModel):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.net = seeded(Mlp, depth=2)
        self.drop = nn.Dropout(dropout)

    def forward(self, x, y, mode):
        assert y.dtype == torch.float32  # `inputs_to_half` leaves it alone
        errors = (self.net(self.drop(x)).float() - y).square()
        return {"loss": errors} if mode == "loss" else [{"error": error} for error in errors.flatten().tolist()]


class MeanError(BaseMetric):
    default_prefix = "mean"

    def process(self, data_batch, data_samples):
        self.results += [sample["error"] for sample in data_samples]

    def compute_metrics(self, results):
        return {"error": sum(results) / len(results)}


def loader(count):
    sampler, collate = {"type": "DefaultSampler", "shuffle": False}, {"type": "default_collate"}
    return {"dataset": samples(count), "batch_size": micro_batch(), "sampler": sampler, "collate_fn": collate}


def runner_for(folder, strategy=None, model=None, optimizer="sgd", wrapper=None, saving=None, **options):
    warnings.simplefilter("ignore")
    if wrapper is None:
        wrapper = {"accumulative_counts": ACCUMULATION, "clip_grad": {"max_norm": LIMIT}}
    groups = {"custom_keys": {"net.last": {"lr_mult": 0.5}}}
    training = {
        "train_dataloader": loader(60),
        "train_cfg": {"by_epoch": True, "max_epochs": 2},
        "optim_wrapper": {"optimizer": dict(OPTIMIZERS[optimizer]), "paramwise_cfg": groups, **wrapper},
        "param_scheduler": [
            {"type": "LinearLR", "start_factor": 0.5, "by_epoch": False, "end": 8},
            {"type": "MultiStepLR", "milestones": [1], "gamma": 0.7},
        ],
    }
    return FlexibleRunner(
        model or Regression(),
        work_dir=str(folder),
        experiment_name=f"run{next(_RUNS)}",
        strategy=strategy,
        # Validation follows the save, and would otherwise draw a seed that a resumed run does not.
        val_dataloader={**loader(24), "generator": torch.Generator()},
        val_cfg={},
        val_evaluator=[MeanError()],
        default_hooks={"checkpoint": saving and {"type": "CheckpointHook", "interval": 1, **saving}},
        randomness={"seed": 0},
        log_level="ERROR",
        **{**training, **options},
    )
