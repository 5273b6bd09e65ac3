"""Backward, update and clipping for Lightning, all of which the engine does."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise.errors import UsageError


class EnginePrecision:
    """Mixed into Lightning's `DeepSpeedPrecision`, from which it keeps the casting of batches."""

    precision: str
    _after_closure: Callable[[Any, Any], None]

    def __init__(self, precision: str, clipping: float) -> None:
        super().__init__(precision)  # type: ignore[call-arg]
        self._clipping = clipping

    def convert_input(self, data: Any) -> Any:
        return data if self.precision == "32-true" else super().convert_input(data)  # type: ignore[misc]

    def backward(self, tensor: torch.Tensor, model: Any, optimizer: Any, retain_graph: bool = False) -> None:
        # Lightning has divided the loss by the accumulation steps already.
        model.trainer.model.backward(tensor, retain_graph, scale_wrt_gas=False)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._after_closure(model, optimizer)
        model.trainer.model.step()
        return loss

    def clip_gradients(self, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm") -> None:
        if clip_val > 0 and (clip_val != self._clipping or gradient_clip_algorithm != "norm"):
            raise UsageError(
                f"gradients are clipped inside the update, by norm, and the limit is fixed at {self._clipping:g} "
                f'(0 is none); to clip at {clip_val:g}, put "gradient_clipping": {clip_val:g} in the config'
            )
