"""Give a model adapters and hand it to the engine, without any rank holding its frozen weights whole."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwise.construction.weight_files import WeightFiles
from shardwise.engine.engine import Engine
from shardwise.engine.initialize import initialize
from shardwise.errors import ConfigError
from shardwise.finetune.job import Job, Lora
from shardwise.finetune.libraries import failing_as
from shardwise.finetune.lora.bitsandbytes import import_offline
from shardwise.finetune.lora.four_bit import FourBitLinear
from shardwise.finetune.lora.targets import choose_targets, head_of, linear_layers
from shardwise.finetune.model_io import open_model
from shardwise.state.access import safe_set_full_fp32_param


def start_adapted_engine(job: Job, lora: Lora) -> tuple[Engine, Any]:
    """Also returns the `PeftModel`. The engine runs the transformers model inside it."""
    model, files = open_model(job)
    if files:
        _make_room(model, files)
    layers = linear_layers(model)
    adapted = _add_adapters(model, lora, job.options.seed)
    if job.classes:
        for module in head_of(model):
            module.requires_grad_(True)
    replaced = _replace_with_four_bit(model, set(layers.values())) if lora.four_bit else {}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine = initialize(model=model, model_parameters=trained, config=job.config)[0]

    # `initialize(weights=)` would look for the names that PEFT has changed.
    for parameter in model.parameters():
        if files and parameter in files:
            safe_set_full_fp32_param(parameter, files.read(parameter).to(engine.device))
    for layer, weight in replaced.items():
        packed, scales = layer.quantised((files.read(weight) if files else weight.detach()).to(engine.device))
        safe_set_full_fp32_param(layer.weight, packed)
        safe_set_full_fp32_param(layer.scales, scales)
    return engine, adapted


@torch.no_grad()
def _make_room(model: Any, files: WeightFiles) -> None:
    """Takes the model off the meta device. Stored parameters get memory that is never touched, and so costs nothing."""

    def allocate(tensor: torch.Tensor) -> None:
        empty = torch.empty_like(tensor, device="cpu")
        # In place, so that ties hold.
        torch.utils.swap_tensors(tensor, nn.Parameter(empty) if isinstance(tensor, nn.Parameter) else empty)

    for tensor in [*model.buffers(), *(parameter for parameter in model.parameters() if parameter not in files)]:
        allocate(tensor)
    model.initialize_weights()
    for buffer in filter(files.__contains__, model.buffers()):
        buffer.copy_(files.read(buffer))
    for parameter in filter(files.__contains__, model.parameters()):
        allocate(parameter)


def _add_adapters(model: Any, lora: Lora, seed: int) -> Any:
    import_offline()  # PEFT imports it, if it is there
    import peft

    targets = choose_targets(model, lora.targets)
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=targets,
        fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
        task_type="CAUSAL_LM" if model.can_generate() else None,
    )
    torch.manual_seed(seed)
    with failing_as("PEFT refuses these layers, so name others in --lora-targets"):
        adapted = peft.get_peft_model(model, config)
    changed = {name for name, module in model.named_modules() if isinstance(module, peft.tuners.lora.LoraLayer)}
    if differing := sorted(changed.symmetric_difference(targets)):  # it rewrites some targets for mixtures of experts
        raise ConfigError(
            f"PEFT does not adapt the layers asked for, as at {differing[0]}; name fewer in --lora-targets"
        )
    return adapted


def _replace_with_four_bit(model: nn.Module, layers: set[Any]) -> dict[FourBitLinear, torch.Tensor]:
    """Returns the weight that each new layer is to hold."""
    replaced = {}
    for name, layer in list(model.named_modules()):
        if layer in layers:
            model.set_submodule(name, new := FourBitLinear(layer))
            replaced[new] = layer.weight
    return replaced
