"""Build the optimizer and the scheduler that a config names."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from shardwise.config.schema import NamedWithParams
from shardwise.errors import ConfigError
from shardwise.optim.plain import Lamb, Lion, Muon
from shardwise.optim.schedules import SCHEDULES

T = TypeVar("T")


def build_optimizer(spec: NamedWithParams, parameters: Sequence[Any], model: torch.nn.Module) -> Optimizer:
    kind, options = spec.type.lower(), dict(spec.params)
    if "max_grad_norm" in options:
        raise ConfigError("optimizer.params.max_grad_norm has no effect; set gradient_clipping at the top level")
    if isinstance(options.get("betas"), list):
        options["betas"] = tuple(float(beta) for beta in options["betas"])
    if kind in ("adam", "adamw"):
        return _build_adam(kind, options, parameters)
    if kind == "muon":  # DeepSpeed's, which unlike torch's hands part of the model to Adam
        return _build_muon(options, parameters, model)
    classes = {name.lower(): value for name, value in vars(torch.optim).items() if isinstance(value, type)}
    classes.update(lion=Lion, lamb=Lamb)
    del classes["optimizer"]
    if kind not in classes:
        raise ConfigError(
            f"optimizer.type {spec.type!r} is not supported: use Adam, AdamW, Lamb, Lion, Muon "
            "or a name from torch.optim, or pass an optimizer to initialize"
        )
    optimizer: Optimizer = _construct("optimizer", classes[kind], parameters, options)
    return optimizer


def _build_adam(kind: str, options: dict[str, Any], parameters: Iterable[Any]) -> Optimizer:
    decoupled = options.pop("adam_w_mode", True) or kind == "adamw"
    if not options.pop("torch_adam", False):
        options.setdefault("weight_decay", 0.0)  # DeepSpeed's default, where torch's AdamW has 0.01
    bias_correction = options.pop("bias_correction", True)
    optimizer = _construct("optimizer", torch.optim.AdamW if decoupled else torch.optim.Adam, parameters, options)
    if not bias_correction:
        for group in optimizer.param_groups:
            group["bias_correction"] = False
    return optimizer


def _build_muon(options: dict[str, Any], parameters: Sequence[Any], model: torch.nn.Module) -> Optimizer:
    named = model.named_parameters(remove_duplicate=False)
    tables = {tensor for name, tensor in named if "embed" in name.lower() or "lm_head" in name.lower()}
    rates = {
        True: options.pop("muon_lr", options.get("lr", 0.02)),
        False: options.pop("adam_lr", options.get("lr", 3e-4)),
    }
    options.pop("ns_method", None)  # both methods compute the same polynomial
    groups = []
    for given in parameters if parameters and isinstance(parameters[0], dict) else [{"params": parameters}]:
        tensors = list(given["params"])
        for use_muon, rate in rates.items():
            members = [tensor for tensor in tensors if (tensor.dim() >= 2 and tensor not in tables) == use_muon]
            groups += [{"lr": rate, **given, "params": members, "use_muon": use_muon}] * bool(members)
    return _construct("optimizer", Muon, groups, options)


def build_scheduler(spec: NamedWithParams, optimizer: Optimizer) -> Any:
    ours = {schedule.__name__.lower(): schedule for schedule in SCHEDULES}
    scheduler = ours.get(spec.type.lower()) or getattr(torch.optim.lr_scheduler, spec.type, None)
    if not isinstance(scheduler, type):
        raise ConfigError(
            f"scheduler.type {spec.type!r} is not one of {', '.join(schedule.__name__ for schedule in SCHEDULES)}, "
            "nor a name from torch.optim.lr_scheduler"
        )
    return _construct("scheduler", scheduler, optimizer, spec.params)


def _construct(block: str, kind: Callable[..., T], first: Any, options: dict[str, Any]) -> T:
    try:
        return kind(first, **options)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{block}.params: {error}") from None
