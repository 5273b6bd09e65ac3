"""What an engine remembers besides its model and optimizer: counters, loss scale, window and place in the data."""

import functools
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import torch

from shardwise.checkpoint.load_model import Change, stored_names, warn_once
from shardwise.checkpoint.stored import Checkpoint, StoredTensor
from shardwise.checkpoint.training_state import TrainingState, region_of
from shardwise.engine.backward import BackwardDriver
from shardwise.engine.data import EpochLoader
from shardwise.optim.window import Window
from shardwise.parallel.pipeline.module import PipelineModule
from shardwise.sharding.parameter import ShardedParameter

if TYPE_CHECKING:
    from shardwise.engine.engine import Engine

# Spelled out, because these names are part of the format.
_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_WINDOW = ("position", "share", "weighted", "unweighted", "loss_sum", "unscaled", "awaiting_step")


def records_of(engine: "Engine", driver: BackwardDriver | None) -> dict[str, Any]:
    loader = engine.training_dataloader
    records: dict[str, Any] = {
        "counters": {name: getattr(engine, name) for name in _COUNTERS},
        "data_position": loader.position() if isinstance(loader, EpochLoader) else None,
    }
    if isinstance(engine.module, PipelineModule):  # `seed_layers` draws its seeds from this
        records["pipeline_forwards"] = max(engine.module._forward_counts.values())
    if driver is None:
        return records
    optimizer, scaler = driver.optimizer, driver.optimizer.scaler
    records["updates"] = {
        "consecutive_skips": optimizer.consecutive_skips,
        "gradient_norm": optimizer.gradient_norm,
        "overflow": optimizer.overflow,
        "usual_weight": driver.usual_weight,
    }
    if scaler.dynamic:
        records["loss_scale"] = {"scale": scaler.scale, "credit": scaler.credit, "clean_steps": scaler.clean_steps}
    records["window"] = {
        **{name: getattr(optimizer.window, name) for name in _WINDOW},
        "loss_scale": scaler.scale,
        "accumulation": engine.gradient_accumulation_steps(),
        "micro_batch": engine.train_micro_batch_size_per_gpu(),
    }
    return records


def plan_counters(engine: "Engine", checkpoint: Checkpoint, rank: int) -> Iterator[Change]:
    counters = checkpoint.record("counters", rank) or {}
    for name in _COUNTERS:
        if name in counters:
            yield functools.partial(setattr, engine, name, counters[name])
    if isinstance(engine.module, PipelineModule):
        counts = engine.module._forward_counts
        forwards = checkpoint.record("pipeline_forwards", rank) or counters.get("micro_steps", 0)
        yield functools.partial(counts.update, dict.fromkeys(counts, forwards))
    loader, position = engine.training_dataloader, checkpoint.record("data_position", rank)
    if isinstance(loader, EpochLoader) and position:
        if position["size"] != (size := loader.position()["size"]):
            warn_once(f"training_data has {size} samples and had {position['size']}, so its epoch starts again")
            position["seen"] = 0
        yield functools.partial(loader.seek, position["epoch"], position["seen"])


def plan_updates(
    engine: "Engine", driver: BackwardDriver, training: TrainingState, checkpoint: Checkpoint, rank: int
) -> Iterator[Change]:
    optimizer, scaler = driver.optimizer, driver.optimizer.scaler
    if updates := checkpoint.record("updates", rank):
        yield functools.partial(setattr, driver, "usual_weight", updates["usual_weight"])
        for name in ("consecutive_skips", "gradient_norm", "overflow"):
            yield functools.partial(setattr, optimizer, name, updates[name])
    scale = scaler.scale
    if scaler.dynamic and (saved := checkpoint.record("loss_scale", rank)):
        scale = saved["scale"]
        for name in ("scale", "credit", "clean_steps"):
            yield functools.partial(setattr, scaler, name, saved[name])
    if saved := checkpoint.record("window", rank):
        window, factor = _continued_window(engine, training, checkpoint, saved)
        yield functools.partial(setattr, optimizer, "window", window)
        for parameter, name in stored_names(training, checkpoint).items() if factor else ():
            if parameter.trainable and (gradient := checkpoint.gradients.get(name)):
                gradient.check(region_of(parameter))
                yield functools.partial(_read_gradient, parameter, gradient, factor * scale / saved["loss_scale"])


def _continued_window(
    engine: "Engine", training: TrainingState, checkpoint: Checkpoint, saved: dict[str, Any]
) -> tuple[Window, float]:
    """The window as this engine would have filled it, and the factor for its gradients."""
    accumulation, ranks = engine.gradient_accumulation_steps(), engine.world_size
    if training.stages > 1:
        if checkpoint.gradients:
            warn_once(f"{checkpoint.path.parent} was saved inside a window, whose gradients a pipeline has to drop")
        return Window(), 0.0
    if (saved["accumulation"], checkpoint.ranks) == (accumulation, ranks):
        return Window(**{name: saved[name] for name in _WINDOW}), 1.0
    if not checkpoint.gradients and not saved["position"]:
        return Window(), 0.0
    windows = [checkpoint.record("window", rank) for rank in range(checkpoint.ranks)]
    stretch = Fraction(accumulation, saved["accumulation"])
    counts = {
        name: max(window[name] for window in windows) * stretch for name in ("position", "weighted", "unweighted")
    }
    if any(count.denominator != 1 for count in counts.values()):
        warn_once(
            f"{checkpoint.path.parent} was saved after {saved['position']} of {saved['accumulation']} micro-batches, "
            f"which is no whole number out of {accumulation}, so their gradients are dropped"
        )
        return Window(), 0.0
    # A weight counts for one over all the micro-batches of a window, on all ranks.
    factor = float(checkpoint.ranks / (ranks * stretch)) if counts["weighted"] else 1.0
    losses = [window["loss_sum"] for window in windows if window["loss_sum"] is not None]
    return Window(
        position=int(counts["position"]),
        share=factor * sum(window["share"] for window in windows) / len(windows),
        weighted=int(counts["weighted"]),
        unweighted=int(counts["unweighted"]),
        loss_sum=factor * torch.stack(losses).sum() / len(windows) if losses else None,
        unscaled=any(window["unscaled"] for window in windows),
        awaiting_step=saved["awaiting_step"],
    ), factor


def _read_gradient(parameter: ShardedParameter, stored: StoredTensor, factor: float) -> None:
    master = parameter.master()
    wide = master.new_empty(master.numel(), dtype=torch.promote_types(master.dtype, torch.float32))
    stored.read_into(wide, region_of(parameter))
    parameter.buffer.gradients.add_reduced(parameter.index, wide.mul_(factor))
