"""With no config: the stage, recomputation, micro-batch and offload that fit this machine."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from shardwise.config.auto import ACCUMULATION, MICRO
from shardwise.config.validation import review_config
from shardwise.finetune.data.store import Store
from shardwise.finetune.data.tokens import TokenStore
from shardwise.finetune.job import Options
from shardwise.finetune.lora.targets import choose_targets
from shardwise.parallel.pretrained_head import has_tileable_head
from shardwise.planning.choices import Choice
from shardwise.planning.estimate import Job, estimate_for
from shardwise.planning.models import outline_of_model, with_adapters
from shardwise.planning.search import ranked, search
from shardwise.planning.timing import Speeds

_SPECIAL_TOKENS = 4
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_CPU = Speeds(compute=1e11, device_memory=1e10, within_node=2e9, between_nodes=1e9)


@dataclasses.dataclass(frozen=True)
class Room:
    """Bytes for one rank. They are totals, so that the same command chooses the same again."""

    device_type: str
    device: int
    host: int


def room_here(nproc: int) -> Room:
    host = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is none, or it says "max"
            host = min(host, int(Path(path).read_text()))
    if not torch.cuda.device_count():
        return Room("cpu", host // nproc, 0)
    return Room("cuda", min(torch.cuda.get_device_properties(n).total_memory for n in range(nproc)), host // nproc)


def longest_example(store: Store | TokenStore, max_length: int) -> int:
    """In tokens. Texts are not tokenised yet, so each of their bytes counts as one."""
    example = int(store.longest_first()[0])
    if isinstance(store, TokenStore):
        return len(store.document(example).ids)
    return min(max_length, len("".join(store.texts(example)).encode()) + _SPECIAL_TOKENS)


def fit(usual: dict[str, Any], options: Options, model: Any, nproc: int, length: int) -> tuple[dict[str, Any], str]:
    """`usual` if it fits, or else the fastest config that takes the same examples in a step; and what to say of it."""
    room, outline = room_here(nproc), outline_of_model(options.model, model)
    if lora := options.lora:
        targets = set(choose_targets(model, lora.targets))
        outline = with_adapters(outline, lora.rank, four_bit=lora.four_bit, targets=targets)
    job = Job(outline, nproc * options.machines.nnodes, nproc, length, room.device_type)
    # The task tiles the loss by itself.
    fixed = {"tiled_loss": model.can_generate() and has_tileable_head(model), "tiled_mlp": False}
    base = {**usual, "shardwise": {**usual["shardwise"], **fixed}, "sequence_parallel_size": 1}
    estimate = estimate_for(job, review_config(base).config)
    chosen = Choice(usual["zero_optimization"]["stage"], {}, ("none", "none"), estimate, base)
    if not chosen.fits(room.device, room.host):
        choices = ranked(_choices(job, base, batch_is_free=not (options.batch_size or options.accumulation)))
        smallest = min(choices, key=lambda choice: (choice.estimate.host > room.host, choice.estimate.device))
        chosen = next((choice for choice in choices if choice.fits(room.device, room.host)), smallest)
    config = {key: chosen.config[key] for key in usual}
    config["shardwise"] = {key: value for key, value in config["shardwise"].items() if key not in fixed}
    return config, _described(chosen, room)


def _choices(job: Job, base: dict[str, Any], *, batch_is_free: bool) -> Iterator[Choice]:
    """No disk is used unasked."""
    usual, on_gpu = base[MICRO], job.device_type == "cuda"
    for micro in range(1 if batch_is_free else usual, usual + 1):
        if usual % micro == 0:
            batch = {MICRO: micro, ACCUMULATION: base[ACCUMULATION] * usual // micro}
            for choice in search(job, {**base, **batch, "zero_optimization": {}}, None, Speeds() if on_gpu else _CPU):
                if choice.offload[0] == "none" or (on_gpu and choice.offload[0] == "cpu"):
                    yield choice


def _described(choice: Choice, room: Room) -> str:
    offloaded = [name for name, place in zip(("optimizer", "weights"), choice.offload, strict=True) if place != "none"]
    offloaded += ["activations"] * ("offload_activations" in choice.savings)
    mesh = "".join(f" with {key} {size}" for key, size in choice.mesh.items())
    line = (
        f"planned: stage {choice.stage}{mesh}, {choice.config[ACCUMULATION]} micro-batch(es) of "
        f"{choice.config[MICRO]}, {'' if 'recompute_activations' in choice.savings else 'no '}recomputation, "
        f"{' and '.join(offloaded) + ' on the host' if offloaded else 'no offload'}; "
        f"about {choice.estimate.device / 2**30:.1f} of {room.device / 2**30:.1f} GiB a rank"
    )
    if choice.fits(room.device, room.host):
        return line
    return f"{line}\nwarning: even this may not fit; see --lora, --qlora, --max-length and `shardwise plan`"
