"""A Lightning strategy on the engine. It imports neither `lightning` nor `pytorch_lightning`, and so serves both."""

import functools
import importlib
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from shardwise.construction.init import Init
from shardwise.distributed.startup import compute_device
from shardwise.engine.engine import Engine
from shardwise.engine.initialize import initialize
from shardwise.errors import CheckpointError, ConfigError, UsageError
from shardwise.integrations.strategies import saving
from shardwise.integrations.strategies.lightning_barriers import Barriers
from shardwise.integrations.strategies.lightning_config import config_for, refuse_overridden_hooks
from shardwise.integrations.strategies.lightning_precision import EnginePrecision
from shardwise.platforms.pytorch.methods import replace_innermost
from shardwise.state.dicts import load_full_state_dict

_TAG = "checkpoint"  # as in the folders of Lightning's DeepSpeedStrategy


class EngineStrategy(Barriers):
    """Mixed into `DDPStrategy`, which goes on starting the ranks and sharing out the data."""

    config: dict[str, Any]
    exclude_frozen_parameters: bool
    optimizers: list[Any]
    lr_scheduler_configs: list[Any]
    precision_plugin: Any
    _fp16_defaults: Mapping[str, Any] = {}
    _folder: tuple[Path, bool] | None = None
    """What `setup` has to load, and whether it may unpickle."""
    _optimizer_states: list[dict[str, Any]] | None = None

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False

    def setup_environment(self) -> None:
        super().setup_environment()
        self._folder = self._optimizer_states = None
        if (device := compute_device(())) != self.root_device:
            raise ConfigError(
                f"Lightning gives this rank {self.root_device}, but its process group gives it {device}; "
                "choose GPUs with CUDA_VISIBLE_DEVICES, and leave the backend at its default"
            )

    def model_sharded_context(self) -> AbstractContextManager[None]:
        return Init(config=self.config)

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == "fit"
        config = config_for(trainer, self.config, self._fp16_defaults)
        if fitting:
            self._set_up_training(trainer, config)
        elif not self._holds_the_model():
            self.engine = initialize(model=self.lightning_module, config=config)[0]
        self.model = engine = self._engine()
        self._set_up_precision(engine)
        self._join_the_loops(trainer)
        if self._folder:
            path, allow_pickle = self._folder
            strict = self.lightning_module.strict_loading
            engine.load_checkpoint(
                path, load_module_strict=strict, load_module_only=not fitting, allow_pickle=allow_pickle
            )
        self._folder = self._optimizer_states = None

    def teardown(self) -> None:
        """Unlike DDP's, this leaves the model where it is: a sharded one cannot move."""
        self.cluster_environment.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return self._engine().no_sync()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.lightning_module.automatic_optimization:
            return self._as_forward("training_step", args, kwargs)
        # It updates, and weights that the model's forward kept gathered would go stale.
        return self._engine().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward("validation_step", args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward("test_step", args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward("predict_step", args, kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return saving.live_weights(self.lightning_module)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise CheckpointError("storage_options are for a CheckpointIO, which sharded checkpoints do not use")
        engine, frozen = self._engine(), self.exclude_frozen_parameters
        filepath = self.broadcast(filepath)  # a name may hold a metric that differs by rank
        if checkpoint.pop("optimizer_states", None) is None:
            write = functools.partial(self.checkpoint_io.save_checkpoint, path=filepath)
            saving.save_file(engine, Path(filepath), checkpoint, write, exclude_frozen=frozen)
        else:
            saving.save_folder(engine, saving.local_path(filepath), _TAG, checkpoint, exclude_frozen_parameters=frozen)

    def load_checkpoint(
        self, checkpoint_path: str | os.PathLike[str], weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Lightning calls this before `setup`, so of a folder it reads only Lightning's own state."""
        allow_pickle = weights_only is False
        if not os.path.isdir(checkpoint_path):
            checkpoint: dict[str, Any] = self.checkpoint_io.load_checkpoint(
                checkpoint_path, weights_only=not allow_pickle
            )
            return checkpoint
        path = Path(checkpoint_path)
        with saving.opting_in_by("weights_only=False with ckpt_path"):
            state = saving.read_client_state(path, allow_pickle=allow_pickle)
        if "pytorch-lightning_version" not in state:
            raise CheckpointError(f"{path} was not saved by Lightning; take its weights with `shardwise export`")
        self._folder = path, allow_pickle
        return saving.with_live_weights(state, self.lightning_module)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._folder is None:
            load_full_state_dict(self.lightning_module, checkpoint[saving.WEIGHTS], strict=strict)
            self._optimizer_states = checkpoint.get("optimizer_states")

    def _engine(self) -> Engine:
        if self.engine is None:
            raise UsageError("there is no engine yet: the Trainer makes it in fit, validate, test or predict")
        return self.engine

    def _holds_the_model(self) -> bool:
        try:
            self._engine()._sharded.check_open()
        except UsageError:  # another Trainer has taken it over
            return False
        return self._engine().module is self.lightning_module

    def _set_up_training(self, trainer: Any, config: dict[str, Any]) -> None:
        refuse_overridden_hooks(self.lightning_module, self._lightning.LightningModule)
        if self._layer_sync:
            self._layer_sync.apply(self.lightning_module)
        self.optimizers, self.lr_scheduler_configs = [], []
        if not config.get("optimizer"):
            self.setup_optimizers(trainer)
            if len(self.optimizers) != 1 or type(self.optimizers[0]).__name__ == "_MockOptimizer":
                raise ConfigError("the engine trains with one optimizer, from configure_optimizers or from the config")
        if config.get("scheduler") and self.lr_scheduler_configs:
            raise ConfigError("both the config and configure_optimizers give a scheduler; remove one of the two")
        given = self.optimizers[0] if self.optimizers else None
        if self._optimizer_states:  # from a single file; the engine cuts up the state that it finds
            if given is None or len(self._optimizer_states) != 1:
                raise CheckpointError(
                    "a single-file checkpoint resumes only into one optimizer of configure_optimizers"
                )
            given.load_state_dict(self._optimizer_states[0])
        self.engine, optimizer, _, _ = initialize(model=self.lightning_module, optimizer=given, config=config)
        self.engine.set_gradient_accumulation_boundary(True)  # Lightning counts, and steps only to update
        self.optimizers = [optimizer]
        # Lightning's proxy would run it with itself as `self`, and keep the new window from the real optimizer.
        self._lightning_optimizers[0].zero_grad = self.optimizers[0].zero_grad

    def _set_up_precision(self, engine: Engine) -> None:
        dtype = torch.float16 if engine.fp16_enabled() else torch.bfloat16 if engine.bfloat16_enabled() else None
        name = self.precision_plugin.precision
        if dtype and name == "32-true":
            name = "16-mixed" if dtype == torch.float16 else "bf16-mixed"
        plugins = importlib.import_module(f"{self._lightning.__name__}.plugins")
        kind = type("ShardwisePrecision", (EnginePrecision, plugins.DeepSpeedPrecision), {})
        self.precision_plugin = kind(name, engine.gradient_clipping())
        for module in self.lightning_module.modules() if dtype else ():
            if isinstance(module, self._lightning.LightningModule):
                module._dtype = dtype  # what its `dtype` property reports

    def _as_forward(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a step as the model's forward. Outside one, stage 3 would prefetch nothing and free nothing."""
        module = self.lightning_module
        displaced: list[Callable[..., Any]] = []

        def put_back() -> None:
            if displaced:
                replace_innermost(module, "forward", lambda _: displaced.pop())

        def step(*args: Any, **kwargs: Any) -> Any:
            put_back()
            return getattr(module, name)(*args, **kwargs)

        def displace(forward: Callable[..., Any]) -> Callable[..., Any]:
            displaced.append(forward)
            return step

        replace_innermost(module, "forward", displace)
        try:
            return self._engine()(*args, **kwargs)
        finally:
            put_back()
