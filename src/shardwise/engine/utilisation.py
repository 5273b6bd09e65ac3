"""The two sides of FLOP utilisation: what training on a token needs, and what a device can do."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwise.config.schema import Config

# Dense TFLOP/s in half precision, by the device's name. The first match counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "H100|H200|GH200": 989,
    "B200": 2250,
    "A100|A800": 312,
    "L40S": 362,
    "L4": 121,
    "V100-SXM2": 125,
    "T4": 65,
    "MI300X": 1307,
}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def peak_flops(config: Config, device: torch.device) -> float | None:
    """A second, for one rank. None where it is not known."""
    if config.shardwise.peak_tflops:
        return config.shardwise.peak_tflops * 1e12
    in_half = config.fp16.enabled or config.bf16.enabled or config.torch_autocast.enabled or config.amp.enabled
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and in_half else ""
    return next((peak * 1e12 for pattern, peak in _PEAKS.items() if re.search(rf"\b({pattern})\b", name)), None)


@dataclass(frozen=True)
class TokenCost:
    """The usual estimate for a transformer, which leaves recomputation out."""

    matrices: list[tuple[nn.Parameter, int]]
    """Those that every token is multiplied by, with their sizes."""
    attention_width: int
    """Summed over the layers."""

    @classmethod
    def of(cls, model: nn.Module) -> "TokenCost | None":
        """None if tokens pass through only some of the weights, or if packed integers hide their number."""
        config: Any = getattr(model, "config", None)
        in_parts = any(getattr(config, name, None) for name in (*_EXPERTS, "is_encoder_decoder", "vision_config"))
        if in_parts or not all(tensor.is_floating_point() for tensor in model.parameters()):
            return None
        multiplied = (module for module in model.modules() if not isinstance(module, nn.Embedding))
        matrices = [(t, t.numel()) for module in multiplied for t in module.parameters(recurse=False) if t.dim() > 1]
        layers, heads, head, hidden = (
            getattr(config, name, None) or 0
            for name in ("num_hidden_layers", "num_attention_heads", "head_dim", "hidden_size")
        )
        return cls(matrices, layers * (heads * head or hidden))

    def of_batch(self, shape: Sequence[int], kwargs: Mapping[str, Any]) -> int:
        """A weight costs 2 in forward, 2 for the gradient of its input, and 2 for its own if it is trained."""
        rows, length = shape
        in_matrices = sum(size * (6 if tensor.requires_grad else 4) for tensor, size in self.matrices)
        # A row with positions and no mask may be many texts, each of which attends only to itself.
        may_be_packed = kwargs.get("position_ids") is not None and kwargs.get("attention_mask") is None
        return rows * length * (in_matrices + (0 if may_be_packed else 12 * self.attention_width * length))
