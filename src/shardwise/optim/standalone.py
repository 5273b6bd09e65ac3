"""The fused CPU kernels as ordinary optimizers, whose arguments and state dicts are those of their torch classes."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.offload.pipeline import OffloadPipeline
from shardwise.offload.stores import Store
from shardwise.optim.algorithms import ADAGRAD, ADAM, LION, SGD
from shardwise.optim.hooks import share_step_hooks
from shardwise.optim.kernels import formats
from shardwise.optim.mapping import algorithm_of
from shardwise.optim.plain import Lion
from shardwise.optim.rules import Fused, Row, choose_algorithm
from shardwise.torch_internals import leave_unscaling_to_grad_scaler, note_step


class _OnKernels(Optimizer):
    """Where a tensor or an option does not suit the kernel, the torch class's own step runs. Moments are fp32."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        leave_unscaling_to_grad_scaler(self)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        rows = [
            (Row(weight, number, None, Store(weight.device)), weight.grad)
            for number, group in enumerate(self.param_groups)
            for weight in group["params"]
            if weight.grad is not None
        ]
        algorithm = algorithm_of(self)
        if isinstance(algorithm, str) or not all(_suits(row.master) and _suits(grad) for row, grad in rows):
            plain_step: Any = super().step
            # Called through torch's wrapper a second time, it would fire the step hooks twice.
            plain_step.__wrapped__(self) if getattr(plain_step, "hooked", False) else plain_step()
        else:
            with torch.no_grad():
                Fused(self, algorithm, torch.float32, OffloadPipeline()).apply(rows, 1.0)
            torch.autograd.graph.increment_version([row.master for row, _ in rows])
        return loss

    step.is_fused_step = True  # type: ignore[attr-defined]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        shared = self.param_groups  # with the optimizer that this was mapped from, and so with its scheduler
        super().load_state_dict(state_dict)
        for group, loaded in zip(shared, self.param_groups, strict=True):
            group.update(loaded)
        self.param_groups = shared
        weights = itertools.chain.from_iterable(group["params"] for group in self.param_groups)
        numbers = itertools.chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        for weight, number in zip(weights, numbers, strict=True):
            for key, value in state_dict["state"].get(number, {}).items():
                if isinstance(value, torch.Tensor) and value.dim() and _suits(weight):
                    self.state[weight][key] = value.to("cpu", copy=True)  # torch has rounded it to the weight's dtype


def _suits(tensor: torch.Tensor) -> bool:
    if hasattr(tensor, "full_tensor"):  # it is sharded, so the kernels cannot reach its memory
        return False
    return tensor.is_cpu and not tensor.is_sparse and tensor.is_contiguous() and formats.supports(tensor.dtype)


class CPUAdam(_OnKernels, torch.optim.Adam):
    """torch's Adam, with its arguments, on the fused CPU kernel. `decoupled_weight_decay=True` makes it AdamW."""


class CPUAdagrad(_OnKernels, torch.optim.Adagrad):
    """torch's Adagrad, with its arguments, on the fused CPU kernel."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for weight, state in self.state.items():
            state["sum"] = state["sum"].float() if _suits(weight) else state["sum"]


class CPULion(_OnKernels, Lion):
    """Lion on the fused CPU kernel. It takes `params`, `lr`, `betas` and `weight_decay`."""


class _CPUSGD(_OnKernels, torch.optim.SGD):
    pass


_CLASSES: dict[str, Any] = {
    "Adam": (CPUAdam, ADAM),
    "Adagrad": (CPUAdagrad, ADAGRAD),
    "SGD": (_CPUSGD, SGD),
    "Lion": (CPULion, LION),
}


def map_optimizer(optimizer: Optimizer) -> Optimizer:
    """The same algorithm on the fused CPU kernels, or the optimizer itself if they cannot reproduce it.

    The result shares the optimizer's groups, so a scheduler made for either drives it, and takes over its state.
    """
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    algorithm = choose_algorithm(optimizer, {w.device for w in weights}, {w.dtype for w in weights if w.requires_grad})
    if algorithm is None or isinstance(optimizer, _OnKernels):
        return optimizer
    kind, torch_style = _CLASSES[algorithm.name]
    mapped: Optimizer = kind([torch.zeros(1)], **({"decoupled_weight_decay": True} if kind is CPUAdam else {}))
    mapped.defaults.update(optimizer.defaults)
    mapped.param_groups = optimizer.param_groups
    share_step_hooks(optimizer, mapped)
    for group in mapped.param_groups:
        group.update({**mapped.defaults, **group})
    names = dict(zip(algorithm.moments, torch_style.moments, strict=True))
    mapped.state.clear()
    for weight, state in optimizer.state.items():
        mapped.state[weight] = {names.get(key, key): value for key, value in state.items()}
        if "step" in state:
            mapped.state[weight]["step"] = torch.tensor(float(state["step"]), device="cpu")
    note_step(optimizer)  # or its scheduler warns that it never steps
    return mapped
