"""A model's shapes, on the meta device."""

import copy
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from shardwise.config.findings import printable
from shardwise.engine.config_resolution import hidden_size
from shardwise.errors import ConfigError

_WEIGHTS_TO_A_SCALE = 64


@dataclass(frozen=True)
class Outline:
    name: str
    model: nn.Module
    hidden: int
    inner: int
    """The width inside each block's MLP."""
    layers: int
    vocabulary: int
    """0 if the model makes no logits over it."""
    longest_input: int | None = None
    attention: int = 0
    """The widths of a token's queries, keys, values and attention output together. 0 means 4 x `hidden`."""
    method: str = "full"
    """Or "LoRA", or "QLoRA"."""
    experts_per_token: int = 1

    @property
    def parameters(self) -> int:
        """As they are stored: two 4-bit weights count as one."""
        return sum(tensor.numel() for tensor in self.model.parameters())

    @property
    def attention_width(self) -> int:
        return self.attention or 4 * self.hidden


def with_adapters(outline: Outline, rank: int, *, four_bit: bool, targets: Collection[str] = ()) -> Outline:
    """Frozen, with LoRA on the layers that `targets` names in full, or on all linear layers but the head."""
    model = copy.deepcopy(outline.model).requires_grad_(False)

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), dtype.is_floating_point)

    layers: dict[str, Any] = dict(model.named_modules())
    for name, layer in layers.items():
        if "." not in name or not (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"):
            continue
        shape = layer.weight.shape
        if name in targets or not targets:
            layer.lora_A, layer.lora_B = (empty(rank, side) for side in shape)
        if four_bit:
            layer.weight = empty(math.ceil(shape.numel() / 2), dtype=torch.uint8)
            layer.scales = empty(math.ceil(shape.numel() / _WEIGHTS_TO_A_SCALE), dtype=torch.int32)
    return replace(outline, model=model, method="QLoRA" if four_bit else "LoRA")


def outline_of_size(parameters: int) -> Outline:
    """A decoder with the usual proportions: about 128 of width to each layer."""
    hidden = max(1, round((parameters * 128 / 12) ** (1 / 3) / 64)) * 64
    vocabulary = min(32_000, parameters // (8 * hidden))
    in_blocks = parameters - 2 * vocabulary * hidden
    layers = max(1, round(in_blocks / (12 * hidden**2)))
    inner = round((in_blocks / layers / hidden - 4 * hidden - 2) / 3)

    def block() -> nn.Module:
        widths = (hidden,) * 4 + (inner,) * 3
        return nn.Sequential(nn.LayerNorm(hidden), *(nn.Linear(hidden, width, bias=False) for width in widths))

    with torch.device("meta"):
        ends = [nn.Linear(hidden, vocabulary, bias=False) for _ in range(2)]
        model = nn.Sequential(ends[0], *(block() for _ in range(layers)), ends[1])
    return Outline("a typical decoder", model, hidden, inner, layers, vocabulary)


def outline_of_pretrained(name: str) -> Outline:
    """Reads only the model's config.json, and runs none of its code."""
    try:
        import transformers
    except ImportError:
        raise ConfigError("--model needs transformers: pip install 'shardwise[hf]', or give --params") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        build: Any = kind if is_model else transformers.AutoModel.from_config
        with torch.device("meta"):
            model = build(config).float()
    except Exception as error:  # a wrong config.json can make a constructor raise anything
        cause = str(error).partition("\n")[0]
        raise ConfigError(
            printable(f"cannot build the model {name}: {cause} Or give its size with --params.")
        ) from None
    return outline_of_model(name, model)


def outline_of_model(name: str, model: Any) -> Outline:
    """Of a transformers model."""
    config = model.config
    text = config.get_text_config()
    hidden = hidden_size(config) or 0
    layers = _count(text, "num_hidden_layers") + (_count(text, "num_decoder_layers", "decoder_layers"))
    experts = _count(text, "num_experts_per_tok") or 1
    inner = experts * _count(text, "moe_intermediate_size", "intermediate_size", "d_ff", "ffn_dim") or 4 * hidden
    vocabulary = _count(text, "vocab_size") if model.get_output_embeddings() is not None else 0
    longest = _count(text, "max_position_embeddings") or None
    heads = _count(text, "num_attention_heads") or 1
    attention = (
        2 * (heads + (_count(text, "num_key_value_heads") or heads)) * (_count(text, "head_dim") or hidden // heads)
    )
    return Outline(
        printable(name), model, hidden, inner, layers, vocabulary, longest, attention, experts_per_token=experts
    )


def _count(config: object, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)
