"""Write the adapter as PEFT does, or the whole model with the adapter merged into it. All ranks take part."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.export import write_state_dict
from shardwise.checkpoint.tensor_files import Pending
from shardwise.engine.engine import Engine
from shardwise.finetune.lora.four_bit import FourBitLinear
from shardwise.finetune.model_io import write_from_all_ranks
from shardwise.state.access import safe_get_full_fp32_param


def write_adapter(engine: Engine, adapted: Any, base_model: str, folder: Path, dtype: torch.dtype) -> None:
    import peft

    trained = {name: tensor for name, tensor in adapted.named_parameters() if tensor.requires_grad}
    masters = {name: safe_get_full_fp32_param(tensor).to("cpu", dtype) for name, tensor in trained.items()}
    if engine.global_rank == 0:
        state = peft.get_peft_model_state_dict(adapted, masters, save_embedding_layers=False)
        write_state_dict(state, folder / peft.utils.SAFETENSORS_WEIGHTS_NAME)
        config = copy.copy(adapted.active_peft_config)
        config.base_model_name_or_path, config.inference_mode = base_model, True
        config.save_pretrained(folder)


def write_merged(engine: Engine, outline: Any, folder: Path, dtype: torch.dtype) -> None:
    """`outline` is the model without adapters, on the meta device. The sums are taken in fp32, one layer at a time."""
    state, seen = outline.state_dict(keep_vars=True), set()
    tensors = []
    for name in sorted(state, key=outline.all_tied_weights_keys.__contains__):
        if id(state[name]) not in seen:
            seen.add(id(state[name]))
            saved = dtype if isinstance(state[name], nn.Parameter) else state[name].dtype
            tensors.append(Pending(name, tuple(state[name].shape), saved, partial(_merged, engine.module, name, saved)))
    write_from_all_ranks(engine, tensors, folder)


@torch.no_grad()
def _merged(model: nn.Module, name: str, dtype: torch.dtype) -> torch.Tensor:
    path, _, leaf = name.rpartition(".")
    module: Any = model.get_submodule(path)
    base = getattr(module, "base_layer", module)
    if isinstance(base, FourBitLinear) and leaf == "weight":
        whole = base.restored(safe_get_full_fp32_param(base.weight), safe_get_full_fp32_param(base.scales))
    else:
        tensor = getattr(base, leaf)
        whole = safe_get_full_fp32_param(tensor) if isinstance(tensor, nn.Parameter) else tensor
    if base is module or leaf != "weight":
        return whole.to(dtype)
    [adapter] = module.active_adapters
    down, up = (safe_get_full_fp32_param(half[adapter].weight) for half in (module.lora_A, module.lora_B))
    change: torch.Tensor = up @ down * module.scaling[adapter]
    return (whole + (change.T if module.fan_in_fan_out else change).to(whole.device)).to(dtype)
