"""DeepSpeed's names, and what each stands for."""

import os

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
    **_from("shardwise.zero", "GatheredParameters Init"),
    **_from(f"{_HERE}.parameters", "ZeroParamStatus"),
    **_from(f"{_HERE}.hints", "register_external_parameter unregister_external_parameter"),
}
_CHECKPOINTING = _from(
    "shardwise.checkpointing", "checkpoint configure is_configured reset", non_reentrant_checkpoint="checkpoint"
)
_COMM = {
    **_from("shardwise", "init_distributed"),
    **_from("shardwise.distributed.startup", get_local_rank="local_rank"),
    **_from(f"{_HERE}.comm", "get_world_group"),
    **_from(
        "torch.distributed",
        """ProcessGroup ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all
        all_to_all_single barrier broadcast broadcast_object_list destroy_process_group gather get_global_rank get_rank
        get_world_size irecv is_available is_initialized isend monitored_barrier new_group recv reduce reduce_scatter
        reduce_scatter_tensor scatter send""",
    ),
}
_LOGGING = _from(f"{_HERE}.logs", "log_dist logger")
_SCHEDULES = _from("shardwise.optim.schedules", "LRRangeTest OneCycle WarmupCosineLR WarmupDecayLR WarmupLR")
VALID_LR_SCHEDULES = list(_SCHEDULES)
ENVIRONMENT_FILE = os.environ.get("DS_ENV_FILE", ".deepspeed_env")

_OFFERED = {
    "": {
        **_from("shardwise", "add_config_arguments init_distributed initialize"),
        **_from(
            __name__,
            __version__="VERSION",
            __version_major__="MAJOR",
            __version_minor__="MINOR",
            __version_patch__="PATCH",
        ),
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
    "launcher.runner": _from(__name__, DEEPSPEED_ENVIRONMENT_NAME="ENVIRONMENT_FILE"),
    "ops.adagrad": _from(f"{_HERE}.optimizers", "DeepSpeedCPUAdagrad"),
    "ops.adam": _from(f"{_HERE}.optimizers", "DeepSpeedCPUAdam FusedAdam"),
    "ops.adam.cpu_adam": _from(f"{_HERE}.optimizers", "DeepSpeedCPUAdam"),
    "ops.adam.fused_adam": _from(f"{_HERE}.optimizers", "FusedAdam"),
    "ops.lamb": _from(f"{_HERE}.optimizers", "FusedLamb"),
    "ops.lion": _from(f"{_HERE}.optimizers", "DeepSpeedCPULion FusedLion"),
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "runtime.base_optimizer": _from("shardwise.optim.sharded", DeepSpeedOptimizer="ShardedOptimizer"),
    "runtime.engine": _ENGINE,
    "runtime.fp16.onebit": _from(f"{_HERE}.optimizers", "OnebitAdam OnebitLamb ZeroOneAdam"),
    "runtime.lr_schedules": _SCHEDULES | _from(__name__, "VALID_LR_SCHEDULES"),
    "runtime.zero": _ZERO,
    "runtime.zero.partition_parameters": _ZERO | _from(f"{_HERE}.hints", "zero_wrapper_for_fp_tensor_constructor"),
    "utils": {
        **_LOGGING,
        **_from(f"{_HERE}.hints", "set_z3_leaf_modules"),
        **_from(
            "shardwise",
            """safe_get_full_fp32_param safe_get_full_grad safe_get_full_optimizer_state
            safe_set_full_fp32_param safe_set_full_grad safe_set_full_optimizer_state""",
        ),
    },
    "utils.logging": _LOGGING,
    "utils.zero_to_fp32": _from(
        f"{_HERE}.zero_to_fp32", "get_fp32_state_dict_from_zero_checkpoint load_state_dict_from_zero_checkpoint"
    ),
    "zero": _ZERO,
    **SEQUENCE_NAMES,
}
_PATHS = {("deepspeed", *filter(None, path.split("."))): names for path, names in _OFFERED.items()}
MODULES = {".".join(path[: end + 1]): _PATHS.get(path[: end + 1], {}) for path in _PATHS for end in range(len(path))}
"""By full name, with the packages above them. A value is a target for `pkgutil.resolve_name`."""


def not_offered(name: str) -> str:
    advice = "use `shardwise export`" if ".zero_to_fp32." in name else "docs/deepspeed.md lists what it offers"
    return f"`deepspeed` is Shardwise in this job, and Shardwise does not offer {name}; {advice}"
