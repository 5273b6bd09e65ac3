"""A config is refused if, and only if, the optimizer or scheduler that it names would refuse its arguments."""

import itertools

import pytest
import torch

from shardwise.config.named import ARGUMENTS
from shardwise.config.schema import NamedWithParams
from shardwise.config.validation import review_config
from shardwise.optim.from_config import build_optimizer, build_scheduler

VALUES = [-1, 0, 0.5, 1, 1.5, 2, True, "misspelt", [0.5, 0.9], [0.5, 1.5], [0, 1.5]]
NEEDED = {"total_steps": 10, "milestones": [2]}


def builds(optimizer, scheduler):
    model = torch.nn.Linear(2, 2)
    try:
        built = build_optimizer(optimizer, list(model.parameters()), model)
        if scheduler:
            build_scheduler(scheduler, built)
    except (ValueError, RuntimeError, KeyError, ZeroDivisionError):
        return False
    return True


def one_argument_changed(block, kind):
    arguments = ARGUMENTS[block][kind]
    base = {name: NEEDED.get(name, 2) for name, required in arguments.items() if required or name in NEEDED}
    for name, value in itertools.product(arguments, VALUES):
        if block == "optimizer" or not isinstance(value, list):  # only the script knows how many groups there are
            yield {"optimizer": {"type": "SGD"}, block: {"type": kind, "params": base | {name: value}}}


@pytest.mark.parametrize("block", ARGUMENTS)
def test_what_passes_without_a_word_can_be_built(block):
    configs = [config for kind in ARGUMENTS[block] for config in one_argument_changed(block, kind)]
    passed = [(raw, review.config) for raw in configs if not (review := review_config(raw, strict=True)).errors]
    assert len(passed) > len(configs) / 5
    assert [raw[block] for raw, config in passed if not builds(config.optimizer, config.scheduler)] == []


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "fault"),
    [
        (("SGD", {"nesterov": True, "momentum": 0.9}), None, None),
        (("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}), None, "no dampening"),
        (("Adam", {"fused": True, "foreach": True}), None, "combined with foreach"),
        (("Adadelta", {"rho": 1}), ("LinearLR", {"start_factor": 1, "end_factor": 0}), None),
        (("Rprop", {"etas": [0.5, 1.2]}), ("ConstantLR", {"factor": 1}), None),
        (("Adafactor", {"d": 1, "beta2_decay": 0}), ("ReduceLROnPlateau", {"mode": "max", "factor": 0}), None),
        (("Lion", {}), ("OneCycleLR", {"max_lr": 1, "epochs": 2, "steps_per_epoch": 5}), None),
        (("Adam", {}), ("OneCycleLR", {"max_lr": 1, "epochs": 2}), "needs total_steps"),
        (("Adagrad", {}), ("CyclicLR", {"base_lr": 1, "max_lr": 2}), "Adagrad has no momentum"),
        (("Adagrad", {}), ("CyclicLR", {"base_lr": 1, "max_lr": 2, "cycle_momentum": False}), None),
    ],
)
def test_limits_and_combinations_are_judged_as_torch_judges_them(optimizer, scheduler, fault):
    specs = [spec and NamedWithParams(type=spec[0], params=spec[1]) for spec in (optimizer, scheduler)]
    raw = {block: spec.model_dump() for block, spec in zip(ARGUMENTS, specs, strict=True) if spec}
    assert [fault in error.message for error in review_config(raw).errors] == [True] * bool(fault)
    assert builds(*specs) == (fault is None)


def test_a_misspelt_warmup_type_is_a_warning_that_lists_the_choices():
    review = review_config({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "liner"}}})
    (warning,) = review.findings.at("warning")
    assert str(warning) == "scheduler.params.warmup_type: 'liner' is neither 'log' nor 'linear', and means 'log'"
