"""DeepSpeed's memory estimators, with Shardwise's figures: bf16, Adam, and no activations."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from shardwise.config.schema import Config
from shardwise.errors import ConfigError
from shardwise.planning.estimate import Job, estimate_for
from shardwise.planning.models import Outline, outline_of_size

_STAGE_2 = [{"offload_optimizer": device} for device in ("cpu", "none")]
_STAGE_3 = [
    {"offload_param": weights, "offload_optimizer": state, "zero_init": zero_init}
    for weights, state in (("cpu", "cpu"), ("none", "cpu"), ("none", "none"))
    for zero_init in (1, 0)
]
_MOST_LAYERS = 1000


def estimate_zero2_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Print what stage 2 needs for this model. `additional_buffer_factor` multiplies the host's figure."""
    _print_table(model, 2, _STAGE_2, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """The same for a typical decoder of this size."""
    model = outline_of_size(int(total_params)).model
    _print_table(model, 2, _STAGE_2, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Print what stage 3 needs for this model. `additional_buffer_factor` multiplies the host's figure."""
    _print_table(model, 3, _STAGE_3, num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """The same for a model of this size, all of whose layers are as large as its largest."""
    if not 0 < largest_layer_params <= total_params:
        raise ConfigError("largest_layer_params must be above 0, and at most total_params")
    size = int(max(largest_layer_params, total_params / _MOST_LAYERS))
    count, rest = divmod(int(total_params), size)
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1, each, bias=False) for each in [size] * count + [rest] * bool(rest)))
    _print_table(model, 3, _STAGE_3, num_gpus_per_node, num_nodes, additional_buffer_factor)


def _print_table(
    model: nn.Module, stage: int, choices: Iterable[Mapping[str, object]], gpus: int, nodes: int, margin: float
) -> None:
    outline = Outline("the model", model, hidden=0, inner=0, layers=0, vocabulary=0)
    job = Job(outline, gpus * nodes, gpus, sequence_length=1)
    largest = max(tensor.numel() for tensor in model.parameters())
    print(f"Memory for {outline.parameters / 1e6:,.0f}M parameters at stage {stage}, on {nodes} x {gpus} GPU(s),")
    print("in bf16 with Adam, and without activations. `shardwise plan` has those, and takes your config.")
    print("  per CPU  |  per GPU | Options")
    for choice in choices:
        offload = {key: {"device": value} for key, value in choice.items() if key != "zero_init"}
        zero = {"stage": stage, **offload}
        config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
        estimate = estimate_for(job, Config.model_validate(config))
        loading = 4 * (largest if choice.get("zero_init") else outline.parameters)  # each rank builds it in fp32
        host = (estimate.host + loading) * gpus * margin
        options = ", ".join(f"{key}={value}" for key, value in choice.items())
        print(f"{host / 2**30:8.2f}GB | {estimate.device / 2**30:6.2f}GB | {options}")
