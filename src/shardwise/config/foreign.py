"""DeepSpeed's keys that the schema lacks, by dotted name: old spellings, hints, and features that we do not have."""

from shardwise.config import expert_parallel, pipeline, tensor_parallel

_ZERO = "zero_optimization."


def _each(prefix: str, keys: str, text: str) -> dict[str, str]:
    return {prefix + key: text for key in keys.split()}


RENAMED = {
    "bfloat16": "bf16",
    "bf16.check_overflow": "bf16.check_grad_overflow",
    f"{_ZERO}stage3_gather_fp16_weights_on_model_save": f"{_ZERO}stage3_gather_16bit_weights_on_model_save",
    f"{_ZERO}gather_fp16_weights_on_model_save": f"{_ZERO}stage3_gather_16bit_weights_on_model_save",
    f"{_ZERO}cpu_offload_params": f"{_ZERO}cpu_offload_param",
    f"{_ZERO}allgather_size": f"{_ZERO}allgather_bucket_size",
    **{
        _ZERO + key: f"{_ZERO}stage3_{key}"
        for key in (
            *("prefetch_bucket_size", "param_persistence_threshold", "max_live_parameters", "max_reuse_distance"),
            *("gather_16bit_weights_on_model_save", "model_persistence_threshold", "module_granularity_threshold"),
            *("use_all_reduce_for_fetch_params", "allgather_sequential"),
        )
    },
}

OLD_OFFLOAD = {
    f"{_ZERO}cpu_offload": f"{_ZERO}offload_optimizer.device",
    f"{_ZERO}cpu_offload_param": f"{_ZERO}offload_param.device",
    f"{_ZERO}cpu_offload_use_pin_memory": f"{_ZERO}offload_optimizer.pin_memory",
}
"""Flags that became blocks."""

HINTS = {
    **expert_parallel.HINTS,
    **pipeline.HINTS,
    **tensor_parallel.HINTS,
    **_each("", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", "your optimizer is always kept"),
    **_each("", "prescale_gradients gradient_predivide_factor", "reductions already guard against overflow"),
    **_each("", "sparse_gradients", "gradients travel dense, with the same values"),
    **_each("", "seq_parallel_communication_data_type", "one reduction covers all ranks, in communication_data_type"),
    **_each("", "use_data_before_expert_parallelism", "ZeRO does not use it"),
    **_each("", "aio", "disk offload uses ordinary files"),
    **_each(
        "",
        "disable_allgather disable_python_gc graph_harvesting log_level timers vocabulary_size optimizer.legacy_fusion "
        "torch_autocast.lower_precision_safe_modules data_types.param_dtype",
        "tunes DeepSpeed's implementation",
    ),
    **_each("bf16.", "immediate_grad_update", "both values give the same numbers"),
    **_each(
        "bf16.",
        "loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale",
        "bfloat16 needs no loss scale",
    ),
    **_each(
        "amp.",
        "cast_model_type cast_model_outputs patch_torch_functions keep_batchnorm_fp32 master_weights num_losses "
        "verbosity min_loss_scale max_loss_scale",
        "tunes Apex",
    ),
    **_each(_ZERO, "overlap_comm", "gathers and reductions start as early as they can"),
    **_each(_ZERO, "contiguous_gradients", "gradients are always contiguous"),
    **_each(_ZERO, "ignore_unused_parameters leaf_module", "ranks may use different parameters"),
    **_each(_ZERO, "elastic_checkpoint load_from_fp32_weights", "every checkpoint holds masters and loads anywhere"),
    **_each(
        _ZERO,
        "allgather_bucket_size allgather_partitions reduce_scatter round_robin_gradients sub_group_size "
        "mics_hierarchical_params_gather use_multi_rank_bucket_allreduce compute_grad_norm legacy_stage1 "
        "retain_gpu_grad_partition_until_step reflow parameter_alignment memory_efficient_linear grad_hooks "
        "pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings enable_sanity_checks "
        "save_muon_momentum_buffer_in_memory stage3_model_persistence_threshold stage3_module_granularity_threshold "
        "stage3_use_all_reduce_for_fetch_params stage3_allgather_sequential offload_param.max_in_cpu",
        "tunes DeepSpeed's implementation",
    ),
    **_each(
        f"{_ZERO}offload_optimizer.",
        "fast_init pipeline pipeline_read pipeline_write super_offload cpuadam_cores_perc max_in_cpu",
        "tunes DeepSpeed's implementation",
    ),
    **_each("activation_checkpointing.", "partition_activations", "it applies only with tensor parallelism"),
    **_each(
        "activation_checkpointing.",
        "contiguous_memory_optimization number_checkpoints synchronize_checkpoint_boundary profile",
        "tunes DeepSpeed's implementation",
    ),
    **_each("checkpoint.", "load_universal", "every checkpoint holds masters and loads anywhere"),
    **_each(
        "checkpoint.",
        "tag_validation parallel_write writer checkpoint_serialization",
        "tunes DeepSpeed's implementation",
    ),
    **_each(
        "compile.",
        "autoep_non_moe free_activation free_activation_threshold offload_activation offload_activation_pin_memory "
        "offload_opt_states offload_parameters double_buffer symmetric_memory debug_log sync_before_reduce passes "
        "sync_after_reduce sync_before_allgather sync_after_allgather keep_int_input_tensors keep_all_input_tensors",
        "tunes DeepCompile",
    ),
}
"""No effect here, and none on the results there."""

DONE_WITHOUT = {
    **_each(
        _ZERO,
        "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param",
        "communication is exact, not quantised, and so moves more bytes",
    ),
    **_each("", "comms_logger", "use shardwise.trace or wall_clock_breakdown"),
    **_each("", "autotuning memory_breakdown", "use `shardwise plan`"),
    **_each("", "dump_state", "use `shardwise check`"),
    **_each("", "comet", "use tensorboard, csv_monitor or wandb"),
    **_each("", "nebula datastates", "use shardwise.background_save"),
    **_each("", "hybrid_engine", "`generate` runs on the training engine"),
}
"""Unsupported, but training is right without them. Switched on, they get a notice."""

REFUSED = {
    **expert_parallel.REFUSED,
    **pipeline.REFUSED,
    **tensor_parallel.REFUSED,
    **_each(
        "",
        "compression_training quantize_training quantization weight_quantization eigenvalue",
        "train in bf16 or fp16, and quantise afterwards",
    ),
    **_each("", "curriculum_learning data_efficiency", "order the data in your own loader"),
    **_each("", "progressive_layer_drop", "skip layers in the model itself"),
    **_each("", "sparse_attention", "choose the attention in the model itself"),
    **_each("", "elasticity", "set train_batch_size; a checkpoint resumes on any number of ranks"),
    **_each(_ZERO, "zenflow", "use offload_optimizer alone"),
}
"""Switched on, these would change the mathematics or the layout."""


def current_name(name: str) -> str:
    """The dotted name, with each old spelling in it replaced."""
    current = ""
    for part in name.split("."):
        current = f"{current}.{part}" if current else part
        current = RENAMED.get(current, current)
    return current
