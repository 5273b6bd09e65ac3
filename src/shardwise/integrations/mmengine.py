"""A strategy for MMEngine's FlexibleRunner. Importing this registers it, and its optimizer wrapper."""

import functools
import pickle
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine._strategy import BaseStrategy
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import STRATEGIES
from torch import nn

from shardwise.checkpoint.export import write_state_dict
from shardwise.config.reading import ConfigSource, read_config
from shardwise.engine.engine import Engine
from shardwise.engine.initialize import initialize
from shardwise.errors import CheckpointError, ConfigError
from shardwise.integrations.strategies import saving
from shardwise.integrations.strategies.framework_config import is_open, without_training
from shardwise.integrations.strategies.mmengine_startup import place_preprocessors, start_ranks
from shardwise.integrations.strategies.mmengine_state import (
    at_its_true_position,
    stamped,
    with_objects,
    without_objects,
)
from shardwise.integrations.strategies.mmengine_wrapper import ShardwiseOptimWrapper, on_the_engine
from shardwise.platforms.pytorch.methods import WrappedMethod
from shardwise.state.dicts import load_full_state_dict
from shardwise.torch_internals import MODULE_CALL

__all__ = ["ShardwiseOptimWrapper", "ShardwiseStrategy"]

_Callback = Callable[[dict[str, Any]], None] | None
_CONFIG_KEYS = (
    *("zero_optimization", "fp16", "bf16", "amp", "gradient_clipping", "gradient_accumulation_steps"),
    *("train_micro_batch_size_per_gpu", "activation_checkpointing", "aio", "steps_per_print"),
)


class ShardwiseStrategy(BaseStrategy):
    """Takes the arguments of MMEngine's `DeepSpeedStrategy`. A keyword such as `fp16` replaces that key of `config`.

    `allow_pickle` lets a checkpoint hold any object, and so run any code.
    """

    engine: Engine
    _seed: int
    _prepared: bool

    def __init__(
        self,
        *,
        config: ConfigSource | None = None,
        inputs_to_half: Sequence[int | str] | None = None,
        exclude_frozen_parameters: bool | None = False,
        allow_pickle: bool = False,
        **options: Any,
    ) -> None:
        keys = {key: value for key in _CONFIG_KEYS if (value := options.pop(key, None)) is not None}
        self.config = read_config({} if config is None else config) | read_config(keys)
        self.exclude_frozen_parameters = bool(exclude_frozen_parameters)
        self._inputs_to_half = inputs_to_half
        self._allow_pickle = allow_pickle
        self._in_engine = False
        super().__init__(**options)

    def prepare(
        self,
        model: nn.Module | dict[str, Any],
        *,
        optim_wrapper: Any = None,
        param_scheduler: Any = None,
        compile: dict[str, Any] | bool = False,
        dispatch_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self._prepared:
            return self._prepared_components()
        self.dispatch_kwargs.update(dispatch_kwargs or {})
        if self.config.get("scheduler") and param_scheduler:
            raise ConfigError("both the config and param_scheduler give a schedule; remove one of the two")
        module = self._init_model_weights(self.build_model(model))
        if not (self.distributed and torch.cuda.is_available()):
            module = revert_sync_batchnorm(module)
        config, optimizer = without_training(self.config), None
        if optim_wrapper is not None:
            self.optim_wrapper = on_the_engine(self.build_optim_wrapper(optim_wrapper, module))
            self._scale_lr()
            config, optimizer = self._training_config(), self.optim_wrapper.optimizer
        self.engine, *_ = initialize(
            model=module, optimizer=optimizer, config=config, inputs_to_half=self._inputs_to_half
        )
        if optimizer:
            self.optim_wrapper.attach(self.engine, self.dispatch_kwargs.get("max_iters"))
        if param_scheduler is not None:
            self.param_schedulers = self.build_param_scheduler(param_scheduler, self.optim_wrapper)
        if compile:
            options = compile if isinstance(compile, dict) else {}
            self.engine.compile(**{key: value for key, value in options.items() if key != "target"})
        place_preprocessors(self.engine)
        # The runner gets the model itself, so that its own train_step and val_step run.
        WrappedMethod(module, MODULE_CALL, self._through_the_engine)
        self.model, self._prepared = module, True
        return self._prepared_components()

    def save_checkpoint(
        self,
        filename: str,
        *,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        extra_ckpt: dict[str, Any] | None = None,
        callback: _Callback = None,
    ) -> None:
        """A folder, or without `save_optimizer` a single file in MMEngine's usual form."""
        path, frozen = saving.local_path(filename), self.exclude_frozen_parameters
        checkpoint = {**stamped(extra_ckpt, self.seed), saving.WEIGHTS: saving.live_weights(self.model)}
        if save_param_scheduler and hasattr(self, "param_schedulers"):
            checkpoint["param_schedulers"] = self.scheduler_state_dict()
        as_folder = save_optimizer and hasattr(self, "optim_wrapper")
        if as_folder:
            checkpoint["optim_wrapper"] = self.optim_state_dict()
        if callback:
            callback(checkpoint)
        checkpoint = without_objects(at_its_true_position(checkpoint))
        if as_folder:
            options = {"save_latest": False, "exclude_frozen_parameters": frozen}
            saving.save_folder(self.engine, path.parent, path.name, checkpoint, **options)
        else:
            write = functools.partial(write_state_dict, path=path)
            saving.save_file(self.engine, path, checkpoint, write, exclude_frozen=frozen)

    def load_checkpoint(
        self,
        filename: str,
        *,
        map_location: Any = "cpu",
        strict: bool = False,
        revise_keys: Sequence[tuple[str, str]] = ((r"^module\.", ""),),
        callback: _Callback = None,
    ) -> dict[str, Any]:
        """Weights alone, from a folder or a file."""
        path = saving.local_path(filename)
        if path.is_dir():
            return self._load_folder(path, callback, load_module_strict=strict, load_module_only=True)
        checkpoint = self._read_file(path)
        if callback:
            callback(checkpoint)
        weights = checkpoint.pop(saving.WEIGHTS)
        for pattern, replacement in revise_keys:
            weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
        self._load_weights(weights, path, strict=strict)
        return checkpoint

    def resume(
        self,
        filename: str,
        *,
        resume_optimizer: bool = True,
        resume_param_scheduler: bool = True,
        map_location: Any = "default",
        callback: _Callback = None,
    ) -> dict[str, Any]:
        path = saving.local_path(filename)
        if path.is_dir():
            checkpoint = self._load_folder(path, callback, load_optimizer_states=resume_optimizer)
        elif resume_optimizer and path.exists():
            raise CheckpointError(f"{path} is a single file, which gives weights alone; use load_from without resume")
        else:
            checkpoint = self.load_checkpoint(filename, callback=callback)
        if hasattr(self, "optim_wrapper"):
            self.optim_wrapper._inner_count = checkpoint["meta"]["iter"]
            if resume_optimizer:
                self.load_optim_state_dict(checkpoint.pop("optim_wrapper", {}))
        if resume_param_scheduler and hasattr(self, "param_schedulers"):
            if "param_schedulers" not in checkpoint:
                raise CheckpointError(f"{path} was saved without the state of its param_scheduler")
            self.load_scheduler_state_dict(checkpoint.pop("param_schedulers"))
        # The engine has restored the generators, so seeding them again would repeat the first epoch's numbers.
        self._seed = checkpoint["meta"].get("seed", self._seed)
        return checkpoint

    def _setup_distributed(self, launcher: str, **options: Any) -> None:
        start_ranks(launcher, **options)

    def _training_config(self) -> dict[str, Any]:
        config, size = read_config(self.config), self.dispatch_kwargs.get("train_micro_batch_size_per_gpu") or 1
        self.optim_wrapper.add_settings_to(config)
        if is_open(config, "train_micro_batch_size_per_gpu"):
            config["train_micro_batch_size_per_gpu"] = size
        return config

    def _through_the_engine(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The engine casts the inputs, and then calls the model again."""
        if self._in_engine:
            return call(*args, **kwargs)
        self._in_engine = True
        try:
            return self.engine(*args, **kwargs)
        finally:
            self._in_engine = False

    def _load_folder(self, path: Path, callback: _Callback, **options: Any) -> dict[str, Any]:
        self.logger.info(f"Loading {path}")
        with saving.opting_in_by("allow_pickle=True to the strategy"):
            _, state = self.engine.load_checkpoint(path, allow_pickle=self._allow_pickle, **options)
        if state is None:
            raise CheckpointError(f"there is no checkpoint at {path}")
        checkpoint = with_objects(saving.with_live_weights(state, self.model), trusted=self._allow_pickle)
        if callback:
            callback(checkpoint)
        checkpoint.pop(saving.WEIGHTS, None)
        return checkpoint

    def _read_file(self, path: Path) -> dict[str, Any]:
        self.logger.info(f"Loading {path}")
        if not path.exists():
            raise CheckpointError(f"there is no checkpoint at {path}")
        try:
            content = torch.load(path, "cpu", weights_only=not self._allow_pickle)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{path} is damaged, or holds pickled objects, and unpickling can run any code; "
                "if you trust it, pass allow_pickle=True to the strategy"
            ) from error
        checkpoint = content if saving.WEIGHTS in content else {saving.WEIGHTS: content}
        return with_objects(checkpoint, trusted=self._allow_pickle)

    def _load_weights(self, weights: dict[str, Any], path: Path, *, strict: bool) -> None:
        """As in MMEngine, what does not fit is left out with a warning, so that a new head can be trained."""
        live = saving.live_weights(self.model)
        shapes = {name: getattr(value, "shape", None) for name, value in live.items()}
        fitting = {name: v for name, v in weights.items() if name in live and getattr(v, "shape", None) == shapes[name]}
        if not fitting:
            raise CheckpointError(f"no tensor in {path} has the name and shape of one in the model")
        load_full_state_dict(self.model, weights if strict else fitting, strict=strict)
        if others := sorted((live.keys() | weights.keys()) - fitting.keys()):
            self.logger.warning(f"Not loaded, since the model and {path} differ in them: {', '.join(others)}")


STRATEGIES.register_module(module=ShardwiseStrategy)
