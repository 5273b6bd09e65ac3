"""The fp16 loss scale."""

from dataclasses import dataclass

from shardwise.config.schema import Fp16

# With no floor, a loss that is always NaN would be skipped a thousand times on the way down to zero.
_LOWEST_FLOOR = 2.0**-24


@dataclass
class LossScaler:
    """The default neither scales nor adapts."""

    scale: float = 1.0
    dynamic: Fp16 | None = None
    credit: int = 1
    """Overflows left, counting the one that halves the scale."""
    clean_steps: int = 0

    @classmethod
    def from_config(cls, fp16: Fp16) -> "LossScaler":
        if fp16.loss_scale > 0:
            return cls(float(fp16.loss_scale))
        return cls(2.0**fp16.initial_scale_power, fp16, fp16.hysteresis)

    @property
    def cur_scale(self) -> float:
        """DeepSpeed's name for `scale`."""
        return self.scale

    @cur_scale.setter
    def cur_scale(self, scale: float) -> None:
        self.scale = float(scale)

    loss_scale = cur_scale

    @property
    def exhausted(self) -> bool:
        """Another overflow would have to lower a scale that is at its minimum."""
        return self.dynamic is not None and self.credit <= 1 and self.scale <= self._floor(self.dynamic)

    def update(self, *, overflow: bool) -> None:
        if self.dynamic is None:
            return
        if overflow:
            self.clean_steps = 0
            if self.credit > 1:
                self.credit -= 1
            else:
                self.scale = max(self.scale / 2, self._floor(self.dynamic))
            return
        grow = self.clean_steps > 0 and self.clean_steps % self.dynamic.loss_scale_window == 0
        if grow:
            self.scale *= 2
        if grow or self.dynamic.consecutive_hysteresis:
            self.credit = self.dynamic.hysteresis
        self.clean_steps += 1

    @staticmethod
    def _floor(fp16: Fp16) -> float:
        return max(float(fp16.min_loss_scale), _LOWEST_FLOOR)
