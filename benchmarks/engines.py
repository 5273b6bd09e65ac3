"""One training step on each engine: AdamW, clipping at 1.0, and each engine's best ordinary settings."""

import contextlib
from collections.abc import Callable
from typing import Any

import slow_link
import torch
import torch.distributed as dist
from jobs import Job
from torch import nn
from torch.distributed import fsdp

import shardwise
from shardwise.precision import cpu_matmul

Step = Callable[[dict[str, torch.Tensor]], torch.Tensor]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_DISK = {"device": "nvme", "nvme_path": "build/offload"}
_HOST = {"device": "cpu", "pin_memory": True}
VARIANTS: dict[str, dict[str, Any]] = {
    "unfused": {"shardwise": {"fused_step": False}},
    "native-matmul": {"shardwise": {"cpu_fp32_matmul": False}},
    "messages": {"shardwise": {"shared_memory": False}},
    "slow-link": {"shardwise": {"shared_memory": False}},
    "no-prefetch": {"zero_optimization": {"stage3_prefetch_bucket_size": 0}},
    "offload": {"zero_optimization": {"offload_optimizer": _HOST, "offload_param": _HOST}},
    "disk": {"zero_optimization": {"offload_optimizer": _DISK, "offload_param": _DISK}},
}
PATCHES = {"slow-link": slow_link.slow_down, "prefetch-first": slow_link.prefetch_first}


def prepare(engine: str, model: nn.Module, job: Job, precision: str, device: torch.device) -> Step:
    """`engine` is floor, plain, ddp, fsdp2, fully_shard, deepspeed-STAGE or shardwise-STAGE.

    The last takes any number of +VARIANT, and the three before it +offload. FSDP2 also takes +kept.
    """
    name, *variants = engine.split("+")
    kind, _, stage = name.partition("-")
    dtype = DTYPES[precision]
    for tensor in model.parameters():  # DeepSpeed takes its masters after the cast, and would start from other weights
        tensor.data.copy_(tensor.data.to(dtype))
    if kind == "shardwise":
        changes = {}
        for variant in variants:
            PATCHES.get(variant, lambda: None)()
            changes.update(VARIANTS.get(variant, {}))
        return _engine_step(shardwise, model, _config(job, precision, int(stage), changes))
    if kind == "deepspeed":
        import deepspeed

        changes = VARIANTS["offload"] | {"zero_force_ds_cpu_optimizer": False} if variants else {}
        step = _engine_step(deepspeed, model, _config(job, precision, int(stage), changes))
    elif kind in ("fsdp2", "fully_shard"):
        step = _fully_sharded(fsdp if kind == "fsdp2" else shardwise, model, job, dtype, device, variants)
    else:
        step = {"floor": _floor, "plain": _plain, "ddp": _ddp}[kind](model.to(device), job, dtype)
    # Peers get our matmul where the CPU needs it, so that only the engines are compared.
    slow = device.type == "cpu" and dtype != torch.float32 and cpu_matmul.cpu_is_slow_in(dtype)

    def with_the_same_matmul(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        with cpu_matmul.fp32_matmul(dtype) if slow else contextlib.nullcontext():
            return step(batch)

    return with_the_same_matmul


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([tensor for tensor in model.parameters() if tensor.requires_grad], lr=1e-5, fused=True)


def _config(job: Job, precision: str, stage: int, changes: dict[str, Any]) -> dict[str, Any]:
    zero = {"stage": stage, **changes.get("zero_optimization", {})}
    if job.shard_small_parameters:
        zero["stage3_param_persistence_threshold"] = 0
    return {
        **changes,
        "train_micro_batch_size_per_gpu": job.sequences,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 8},
    }


def _engine_step(library: Any, model: nn.Module, config: dict[str, Any]) -> Step:
    engine = library.initialize(model=model, optimizer=_adamw(model), config=config)[0]

    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = engine(**batch)["loss"]
        engine.backward(loss)
        engine.step()
        return loss

    return step


def _plain_step(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> Step:
    def step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = model(**batch)["loss"]
        loss.backward()
        if optimizer:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        model.zero_grad()
        return loss

    return step


def _floor(model: nn.Module, _job: Job, dtype: torch.dtype) -> Step:
    """Forward and backward alone."""
    return _plain_step(model.to(dtype), None)


def _plain(model: nn.Module, _job: Job, dtype: torch.dtype) -> Step:
    """One process's mixed precision: fp32 weights under autocast."""
    device = next(model.parameters()).device
    model.forward = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)(model.forward)
    return _plain_step(model, _adamw(model))


def _ddp(model: nn.Module, _job: Job, _dtype: torch.dtype) -> Step:
    return _plain_step(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), _adamw(model))


def _fully_sharded(
    library: Any, model: nn.Module, job: Job, dtype: torch.dtype, device: torch.device, variants: list[str]
) -> Step:
    options = {
        "mesh": dist.init_device_mesh(device.type, (dist.get_world_size(),)),
        "mp_policy": fsdp.MixedPrecisionPolicy(dtype),
        "offload_policy": fsdp.CPUOffloadPolicy() if "offload" in variants else fsdp.OffloadPolicy(),
    }
    if "kept" in variants:  # what stages 1 and 2 do
        options["reshard_after_forward"] = False
    for module in (*job.blocks(model), model):
        library.fully_shard(module, **options)
    for buffer in model.buffers():
        buffer.data = buffer.to(device)
    return _plain_step(model, _adamw(model))
