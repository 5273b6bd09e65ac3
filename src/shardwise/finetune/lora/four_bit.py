"""A frozen linear layer in bitsandbytes' NF4 format, which the engine can shard.

bitsandbytes' own layer keeps its scales outside the parameters, and on some CPUs repacks its weight when it evaluates.
"""

import math
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

_BLOCK = 64


class FourBitLinear(nn.Module):
    """Takes the place of `layer`, with no values yet."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.is_transposed = isinstance(layer, Conv1D)
        self.out_features, self.in_features = layer.weight.shape[:: -1 if self.is_transposed else 1]
        count = layer.weight.numel()
        self.weight = nn.Parameter(torch.empty(math.ceil(count / 2), 1, dtype=torch.uint8), requires_grad=False)
        # The bits of fp32 numbers, which as integers are safe from the cast to half precision.
        self.scales = nn.Parameter(torch.empty(math.ceil(count / _BLOCK), dtype=torch.int32), requires_grad=False)
        self.bias = layer.bias

    def quantised(self, whole: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Values for `weight` and `scales`, from the replaced layer's weight."""
        from bitsandbytes.functional import quantize_4bit

        whole = (whole.T if self.is_transposed else whole).contiguous()
        packed, state = quantize_4bit(whole, blocksize=_BLOCK, quant_type="nf4")
        return packed, state.absmax.float().view(torch.int32)

    def restored(self, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """The reverse of `quantised`: in fp32, and in the replaced layer's shape."""
        whole = _restored(packed, scales, (self.out_features, self.in_features), torch.float32)
        return whole.T if self.is_transposed else whole

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        shape = self.out_features, self.in_features
        product: torch.Tensor = _Product.apply(inputs, self.weight, self.scales, shape)  # type: ignore[no-untyped-call]
        return product if self.bias is None else product + self.bias


def _restored(packed: torch.Tensor, scales: torch.Tensor, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = QuantState(scales.view(torch.float32), torch.Size(shape), blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
    whole: torch.Tensor = dequantize_4bit(packed.detach(), state)
    return whole.reshape(shape)


class _Product(torch.autograd.Function):
    """Keeps the 4-bit weight for backward, where autograd would keep the restored one."""

    @staticmethod
    def forward(
        context: Any, inputs: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, shape: tuple[int, int]
    ) -> torch.Tensor:
        context.save_for_backward(packed, scales)
        context.shape = shape
        return nn.functional.linear(inputs, _restored(packed, scales, shape, inputs.dtype))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        packed, scales = context.saved_tensors
        return gradient @ _restored(packed, scales, context.shape, gradient.dtype), None, None, None
