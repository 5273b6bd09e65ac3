"""Arguments of an optimizer or a scheduler that each have the right type, and that a constructor rejects or ignores."""

from collections.abc import Collection

from shardwise.config.findings import Findings
from shardwise.config.named import ARGUMENTS
from shardwise.config.schema import NamedWithParams


def check_optimizer(spec: NamedWithParams, awaited: Collection[str], findings: Findings) -> None:
    given = spec.params
    for other in ("foreach", "differentiable"):
        if given.get("fused") and given.get(other):
            findings.add("error", "optimizer.params.fused", f"cannot be combined with {other}")
    has_momentum = given.get("momentum") or "optimizer.params.momentum" in awaited
    if given.get("nesterov") and (not has_momentum or given.get("dampening")):
        findings.add("error", "optimizer.params.nesterov", "needs a momentum above 0, and no dampening")


def check_scheduler(
    spec: NamedWithParams, optimizer: NamedWithParams | None, awaited: Collection[str], findings: Findings
) -> None:
    """`optimizer` is None if the script supplies it."""
    given = spec.params
    names = {*given, *(key.removeprefix("scheduler.params.") for key in awaited)}
    if (ramp := given.get("warmup_type", "log")) not in ("log", "linear"):
        findings.add(
            "warning", "scheduler.params.warmup_type", f"{ramp!r} is neither 'log' nor 'linear', and means 'log'"
        )
    if spec.type == "OneCycleLR" and "total_steps" not in names and not {"epochs", "steps_per_epoch"} <= names:
        findings.add("error", "scheduler.params", "OneCycleLR needs total_steps, or epochs and steps_per_epoch")
    if optimizer is None or optimizer.type not in ARGUMENTS["optimizer"]:
        return
    cycles_momentum = spec.type in ("CyclicLR", "OneCycleLR") and given.get("cycle_momentum", True)
    if cycles_momentum and not {"momentum", "betas"} & ARGUMENTS["optimizer"][optimizer.type].keys():
        findings.add("error", "scheduler.params", f"{optimizer.type} has no momentum; set cycle_momentum to false")
    if given.get("last_epoch", -1) != -1:
        advice = "fails unless each parameter group has an initial_lr; to resume, load a checkpoint instead"
        findings.add("warning", "scheduler.params.last_epoch", advice)
