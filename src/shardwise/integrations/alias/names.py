"""DeepSpeed's names, and what each stands for."""

import os
import re

from shardwise.integrations.alias.pipeline_names import PIPELINE_NAMES
from shardwise.integrations.alias.sequence_names import SEQUENCE_NAMES

VERSION = "0.20.3"
"""The release whose behaviour Shardwise follows. Frameworks choose their code paths by it."""
MAJOR, MINOR, PATCH = map(int, VERSION.split("."))

_HERE = "shardwise.integrations.alias"


def _from(home: str, names: str = "", **renamed: str) -> dict[str, str]:
    return {name: f"{home}:{ours}" for name, ours in ({name: name for name in names.split()} | renamed).items()}


_ENGINE = _from("shardwise", DeepSpeedEngine="Engine")
_ACCELERATOR = _from(f"{_HERE}.accelerator", "get_accelerator")
_ZERO = {
    **_from(f"{_HERE}.tiled_linear", "TiledLinear"),
    **_from("shardwise.zero", "GatheredParameters Init"),
    **_from(f"{_HERE}.parameters", "ZeroParamStatus"),
    **_from(f"{_HERE}.hints", "register_external_parameter unregister_external_parameter"),
}
_CHECKPOINTING = {
    **_from("shardwise.checkpointing", "configure is_configured reset"),
    **_from(
        f"{_HERE}.random_streams",
        "CheckpointFunction CudaRNGStatesTracker checkpoint get_cuda_rng_tracker model_parallel_cuda_manual_seed",
        non_reentrant_checkpoint="checkpoint",
    ),
}
_COMM = {
    **_from("shardwise", "init_distributed"),
    **_from("shardwise.distributed.startup", get_local_rank="local_rank"),
    **_from(f"{_HERE}.comm", "all_gather_into_tensor all_to_all_single get_world_group reduce_scatter_tensor"),
    **_from(
        "torch.distributed",
        """ProcessGroup ReduceOp all_gather all_gather_object all_reduce all_to_all barrier broadcast
        broadcast_object_list destroy_process_group gather get_backend get_global_rank get_rank get_world_size irecv
        is_available is_initialized isend monitored_barrier new_group recv reduce reduce_scatter scatter send""",
    ),
}
_LOGGING = _from(f"{_HERE}.logs", "log_dist logger")
_BY_PATH = _from(f"{_HERE}.conveniences", "recursive_getattr recursive_setattr")
_REPEATING = _from(f"{_HERE}.conveniences", "RepeatingLoader")
_LEAVES = _from(
    f"{_HERE}.leaf_modules",
    """get_z3_leaf_modules set_z3_leaf_module set_z3_leaf_modules set_z3_leaf_modules_by_name
    set_z3_leaf_modules_by_suffix unset_z3_leaf_modules z3_leaf_module z3_leaf_parameter""",
)
_FRAGMENTS = {
    **_from(
        "shardwise.state.access",
        """safe_get_full_fp32_param safe_get_full_grad safe_get_full_optimizer_state safe_set_full_fp32_param
        safe_set_full_grad safe_set_full_optimizer_state safe_update_full_grad_vectorized""",
    ),
    **_from(
        "shardwise.state.partitions",
        """safe_get_local_fp32_param safe_get_local_grad safe_get_local_optimizer_state safe_set_local_fp32_param
        safe_set_local_grad safe_set_local_optimizer_state""",
    ),
}
_PROFILER = _from(
    "shardwise.engine.flops_profiler",
    """FlopsProfiler duration_to_string flops_to_string get_model_profile macs_to_string number_to_string
    params_to_string""",
)
_ESTIMATES = "shardwise.planning.zero_estimates"
_SCHEDULES = _from("shardwise.optim.schedules", "LRRangeTest OneCycle WarmupCosineLR WarmupDecayLR WarmupLR")
VALID_LR_SCHEDULES = list(_SCHEDULES)
ENVIRONMENT_FILE = os.environ.get("DS_ENV_FILE", ".deepspeed_env")

_OFFERED = {
    "": {
        **_from("shardwise", "PipelineModule add_config_arguments init_distributed initialize"),
        **_from(
            __name__,
            version="VERSION",
            __version__="VERSION",
            __version_major__="MAJOR",
            __version_minor__="MINOR",
            __version_patch__="PATCH",
        ),
        **_from("shardwise.parallel.tensor.axis", "tp_model_init"),
        **_ENGINE,
        **_ACCELERATOR,
        **_LOGGING,
        "dist": "deepspeed.comm",
    },
    "accelerator": _ACCELERATOR,
    "checkpoint.utils": _from(f"{_HERE}.zero_to_fp32", "clone_tensors_for_torch_save"),
    "checkpointing": _CHECKPOINTING,
    "comm": _COMM,
    "comm.comm": _COMM,
    "compression.helper": _BY_PATH,
    "git_version_info": _from(__name__, version="VERSION"),
    "launcher.runner": _from(__name__, DEEPSPEED_ENVIRONMENT_NAME="ENVIRONMENT_FILE"),
    "moe.layer": _from("shardwise.parallel.experts.layer", "MoE"),
    "moe.utils": _from(
        f"{_HERE}.moe",
        """MoE configure_moe_param_groups has_moe_layers is_moe_param is_moe_param_group
        split_params_grads_into_shared_and_expert_params split_params_into_different_moe_groups_for_optimizer
        split_params_into_shared_and_expert_params""",
    ),
    "ops.adagrad": _from(f"{_HERE}.optimizers", "DeepSpeedCPUAdagrad"),
    "ops.adam": _from(f"{_HERE}.optimizers", "DeepSpeedCPUAdam FusedAdam"),
    "ops.adam.cpu_adam": _from(f"{_HERE}.optimizers", "DeepSpeedCPUAdam"),
    "ops.adam.fused_adam": _from(f"{_HERE}.optimizers", "FusedAdam"),
    "ops.lamb": _from(f"{_HERE}.optimizers", "FusedLamb"),
    "ops.lion": _from(f"{_HERE}.optimizers", "DeepSpeedCPULion FusedLion"),
    "profiling.flops_profiler": _PROFILER,
    "profiling.flops_profiler.profiler": _PROFILER,
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "runtime.base_optimizer": _from("shardwise.optim.sharded", DeepSpeedOptimizer="ShardedOptimizer"),
    "runtime.dataloader": _REPEATING,
    "runtime.engine": _ENGINE,
    "runtime.fp16.onebit": _from(f"{_HERE}.optimizers", "OnebitAdam OnebitLamb ZeroOneAdam"),
    "runtime.lr_schedules": _SCHEDULES | _from(__name__, "VALID_LR_SCHEDULES"),
    "runtime.torch_autocast": _from(f"{_HERE}.hints", "get_default_autocast_lower_precision_modules"),
    "runtime.utils": _from(f"{_HERE}.conveniences", "see_memory_usage"),
    "runtime.zero": _ZERO,
    "runtime.zero.offload_config": _from("shardwise.optim.state_offload", "OffloadDeviceEnum OffloadStateTypeEnum"),
    "runtime.zero.offload_states": _from(f"{_HERE}.conveniences", "get_state_devices"),
    "runtime.zero.partition_parameters": {
        **_ZERO,
        **_ACCELERATOR,
        **_from(f"{_HERE}.hints", "zero_wrapper_for_fp_tensor_constructor"),
        **_from("torch", _orig_torch_arange="arange"),
    },
    "runtime.zero.stage3": _from(
        _ESTIMATES, "estimate_zero3_model_states_mem_needs_all_cold estimate_zero3_model_states_mem_needs_all_live"
    ),
    "runtime.zero.stage_1_and_2": _from(
        _ESTIMATES, "estimate_zero2_model_states_mem_needs_all_cold estimate_zero2_model_states_mem_needs_all_live"
    ),
    "runtime.zero.tiling": _from(f"{_HERE}.tiled_linear", "TiledLinear"),
    "utils": _LOGGING | _LEAVES | _FRAGMENTS | _BY_PATH | _REPEATING,
    "utils.logging": _LOGGING,
    "utils.module_utils": _BY_PATH,
    "utils.tensor_fragment": _FRAGMENTS,
    "utils.zero_to_fp32": _from(
        f"{_HERE}.zero_to_fp32",
        """convert_zero_checkpoint_to_fp32_state_dict convert_zero_checkpoint_to_state_dict
        get_fp32_state_dict_from_zero_checkpoint get_model_state_file get_optim_files
        load_state_dict_from_zero_checkpoint""",
    ),
    **PIPELINE_NAMES,
    "zero": _ZERO,
    **SEQUENCE_NAMES,
}
_PATHS = {("deepspeed", *filter(None, path.split("."))): names for path, names in _OFFERED.items()}
MODULES = {".".join(path[: end + 1]): _PATHS.get(path[: end + 1], {}) for path in _PATHS for end in range(len(path))}
"""By full name, with the packages above them. A value is a target for `pkgutil.resolve_name`."""


_INSTEAD = {
    r"zero_to_fp32\.": "use `shardwise export`",
    r"\bmoe\b": "of deepspeed.moe it has layer.MoE and utils",
    r"\b(pipe|Pipeline\w+)\b": "of deepspeed.pipe it has PipelineModule, LayerSpec and TiedLayerSpec",
    r"\bmodule_inject\b": "use the config's tensor_parallel section",
    "[Ii]nference": "it only trains, and `shardwise export` gives weights for an inference engine",
    "autotuning": "use `shardwise plan`",
    "onebit": "use Adam or Lamb",
    r"DeepSpeedTransformer|ops\.transformer": "use the model's own layers, with `compile` in the config",
    "elasticity": "set train_batch_size, and a checkpoint resumes on any number of ranks",
}


def not_offered(name: str) -> str:
    otherwise = "docs/deepspeed.md lists what it offers"
    advice = next((text for pattern, text in _INSTEAD.items() if re.search(pattern, name)), otherwise)
    return f"`deepspeed` is Shardwise in this job, and Shardwise does not offer {name}; {advice}"
