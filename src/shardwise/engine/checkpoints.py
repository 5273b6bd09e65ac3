"""Saving and loading, as the engine does them."""

import functools
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from shardwise.checkpoint.collective import on_all_ranks
from shardwise.checkpoint.export import write_state_dict
from shardwise.checkpoint.load import LoadOptions, load
from shardwise.checkpoint.load_model import Change, warn_once
from shardwise.checkpoint.save import SaveOptions, Saver
from shardwise.checkpoint.stored import Checkpoint
from shardwise.checkpoint.training_state import TrainingState
from shardwise.config.schema import Config
from shardwise.engine import progress
from shardwise.engine.backward import BackwardDriver
from shardwise.errors import UsageError
from shardwise.optim.window import Window
from shardwise.parallel.pipeline.module import PipelineModule
from shardwise.platforms.choice import as_module
from shardwise.precision.policy import Precision
from shardwise.sharding.model import ShardedModel

if TYPE_CHECKING:
    from shardwise.engine.engine import Engine


class Checkpoints:
    def __init__(self, sharded: ShardedModel, config: Config) -> None:
        self._sharded = sharded
        self._config = config
        self.saver = Saver(sharded.job_groups.ranks, timedelta(seconds=config.shardwise.timeout_seconds))
        if config.shardwise.background_save:
            self.saver.connect()

    def save(
        self,
        engine: "Engine",
        root: str | os.PathLike[str],
        tag: object,
        client_state: Mapping[str, Any] | None,
        *,
        save_latest: bool,
        exclude_frozen: bool,
    ) -> None:
        config = self._config
        training, driver = self._barrier(engine, "save_checkpoint")
        options = SaveOptions(
            save_latest=bool(save_latest),
            exclude_frozen=bool(exclude_frozen),
            node_local=config.checkpoint.use_node_local_storage,
            background=config.shardwise.background_save,
            keep_last=config.shardwise.keep_last_checkpoints,
        )
        self.saver.save(
            training,
            root,
            f"global_step{engine.global_steps}" if tag is None else str(tag),
            options,
            client_state,
            progress.records_of(engine, driver),
            stage=config.zero_optimization.stage,
            step=engine.global_steps,
            with_gradients={name for parameter, name in training.names.items() if parameter.has_gradient},
        )

    def load(
        self,
        engine: "Engine",
        root: str | os.PathLike[str],
        tag: object,
        options: LoadOptions,
        custom_load_fn: Callable[..., Any] | None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        training, driver = self._barrier(engine, "load_checkpoint")
        self.saver.wait()

        def plan(checkpoint: Checkpoint, rank: int) -> list[Change]:
            changes = list(progress.plan_counters(engine, checkpoint, rank)) if options.progress else []
            if driver:  # gradients so far are those of other weights
                changes += [
                    self._sharded.gradients.clear,
                    functools.partial(setattr, driver.optimizer, "window", Window()),
                ]
            if driver and options.optimizer:
                changes += progress.plan_updates(engine, driver, training, checkpoint, rank)
            return changes

        return load(training, root, None if tag is None else str(tag), options, plan, custom_load_fn)

    def save_16bit_model(self, engine: "Engine", path: Path, *, exclude_frozen: bool) -> bool:
        if engine.zero_optimization_stage() == 3 and not engine.zero_gather_16bit_weights_on_model_save():
            warn_once(f"{path} was not written: stage 3 needs stage3_gather_16bit_weights_on_model_save for that")
            return False
        self._sharded.job_barrier("save_16bit_model")
        state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen)
        write = (lambda: None) if state is None else functools.partial(write_state_dict, state, path)
        on_all_ranks(self._sharded.job, f"{path} was not written", write)
        return True

    def _barrier(self, engine: "Engine", call: str) -> tuple[TrainingState, BackwardDriver | None]:
        """Afterwards, all gradients so far lie reduced beside the masters."""
        self._sharded.check_open()
        driver, module = self._sharded.driver, as_module(engine.module)
        first_names = module.first_names if isinstance(module, PipelineModule) else None
        if engine.optimizer is None:
            self._sharded.job_barrier(call)
            return TrainingState(module, self._sharded, None, None, first_names=first_names), None
        if not isinstance(driver, BackwardDriver):
            raise UsageError(f"{call} needs the optimizer's state, which destroy has freed")
        engine.optimizer.barrier(call)
        if self._sharded.job is not self._sharded.coordinator:
            self._sharded.job_barrier(call)
        precision = Precision.from_config(self._config, engine.device)
        moments = (precision.moments or torch.float32) if precision.half_masters else None
        optimizer, scheduler, shards = engine.basic_optimizer, engine.lr_scheduler, engine.optimizer.shards
        return TrainingState(module, self._sharded, optimizer, scheduler, shards, moments, first_names), driver
