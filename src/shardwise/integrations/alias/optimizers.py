"""The classes of `deepspeed.ops`: our optimizers, with DeepSpeed's arguments and defaults."""

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from shardwise.errors import ConfigError
from shardwise.optim import CPUAdagrad, CPUAdam, CPULion
from shardwise.optim.plain import Lamb

Betas = tuple[float, float]


class FusedAdam(CPUAdam):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if not bias_correction:  # without an engine, torch's step may run, which would ignore it
            raise ConfigError("for Adam without bias correction, name the optimizer in the config")
        betas = (float(betas[0]), float(betas[1]))
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adam_w_mode)


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)


class DeepSpeedCPUAdagrad(CPUAdagrad):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, eps=eps, weight_decay=weight_decay)


class FusedLion(CPULion):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, weight_decay)


class DeepSpeedCPULion(CPULion):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, betas, weight_decay)


class FusedLamb(Lamb):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if max_grad_norm or amsgrad:
            raise ConfigError("FusedLamb has neither amsgrad nor max_grad_norm; to clip, set gradient_clipping")
        super().__init__(params, lr, bias_correction, betas, eps, eps_inside_sqrt, weight_decay, max_coeff, min_coeff)


class _OneBit(Optimizer):
    """MMEngine imports these whether or not they are used."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ConfigError(f"Shardwise has no 1-bit optimizers such as {type(self).__name__}; use Adam or Lamb")


class OnebitAdam(_OneBit):
    pass


class OnebitLamb(_OneBit):
    pass


class ZeroOneAdam(_OneBit):
    pass
