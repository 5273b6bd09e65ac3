"""Rules that concern more than one key."""

from shardwise.config.findings import Findings
from shardwise.config.schema import Config, Offload, TorchAutocast

_OFFLOADS = ("offload_optimizer", "offload_param")
_FUSED = ("Adam", "AdamW", "Adagrad", "Lion", "SGD")  # the last three only on a CPU


def reconcile(config: Config, findings: Findings) -> Config:
    """Report the keys that contradict each other, and return the settings as the engine is to run them."""
    config = _amp_as_autocast(_without_idle_offload(config, findings), findings)
    if config.fp16.enabled and config.bf16.enabled:
        findings.add("error", "bf16.enabled", "fp16.enabled and bf16.enabled are both true; choose one")
    if config.bf16.bf16_optimizer_states and not config.bf16.bf16_master_weights_and_grads:
        findings.add("error", "bf16.bf16_optimizer_states", "needs bf16_master_weights_and_grads")
    _check_half_masters(config, findings)
    for name in _OFFLOADS:
        offload, key = getattr(config.zero_optimization, name), f"zero_optimization.{name}"
        if offload.device == "nvme" and not offload.nvme_path and not findings.fault_in(f"{key}.nvme_path"):
            findings.add("error", f"{key}.device", '"nvme" needs nvme_path')
    if "activation_checkpointing" in findings.lines and not config.shardwise.recompute_activations:
        advice = "applies only where the model calls checkpointing.checkpoint; or set shardwise.recompute_activations"
        findings.add("notice", "activation_checkpointing", advice)
    if "ZeroBubble" in (config.pipeline.schedule or ""):
        findings.add("notice", "pipeline.schedule", "its order is kept, but backward is not split, so bubbles remain")
    own = config.shardwise
    if own.tile_size and not (own.tiled_loss or own.tiled_mlp or config.sequence_parallel_size > 1):
        findings.add("warning", "shardwise.tile_size", "has no effect without shardwise.tiled_loss or tiled_mlp")
    if config.script_cuts_sequences:
        advice = "as on DeepSpeed, the script cuts the sequences, and the gradients of a sequence group are added up"
        findings.add("notice", "data_parallel_size", advice)
    return config


def _check_half_masters(config: Config, findings: Findings) -> None:
    kind = config.optimizer.type if config.optimizer and not findings.fault_in("optimizer.type") else "Adam"
    if kind in _FUSED and config.shardwise.fused_step:
        return
    cause = f"{kind} lacks; use Adam or AdamW" if config.shardwise.fused_step else "shardwise.fused_step switches off"
    for name in ("fp16", "bf16"):
        block, key = getattr(config, name), f"{name}_master_weights_and_grads"
        if block.enabled and getattr(block, key):
            findings.add("error", f"{name}.{key}", f"half-precision master weights need the fused step, which {cause}")


def _without_idle_offload(config: Config, findings: Findings) -> Config:
    zero = config.zero_optimization
    if zero.stage == 3 or zero.offload_param.device == "none" or findings.fault_in("zero_optimization.stage"):
        return config
    findings.add("notice", "zero_optimization.offload_param.device", "has no effect below stage 3")
    return config.model_copy(update={"zero_optimization": zero.model_copy(update={"offload_param": Offload()})})


def _amp_as_autocast(config: Config, findings: Findings) -> Config:
    amp = config.amp
    if not amp.enabled or amp.opt_level == "o0":
        return config
    for name in ("fp16", "bf16", "torch_autocast"):
        if getattr(config, name).enabled:
            findings.add("error", "amp.enabled", f"amp.enabled and {name}.enabled are both true; choose one")
            return config
    findings.add("notice", "amp", "runs as torch.autocast in float16, with a loss scale")
    scaling = config.fp16.model_copy(update={"loss_scale": 0 if amp.loss_scale == "dynamic" else amp.loss_scale})
    return config.model_copy(update={"torch_autocast": TorchAutocast(enabled=True, dtype="float16"), "fp16": scaling})
