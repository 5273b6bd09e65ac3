"""Forward, backward, step."""

import contextlib
import functools
import inspect
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from shardwise.checkpoint.load import LoadOptions
from shardwise.config.batch import BatchSizes
from shardwise.config.schema import Config
from shardwise.distributed.coordinator import Call, Level
from shardwise.distributed.startup import local_rank
from shardwise.engine.backward import FIRST_WEIGHT, BackwardDriver
from shardwise.engine.checkpoints import Checkpoints
from shardwise.engine.compute import Compute
from shardwise.engine.reports import Reports
from shardwise.errors import UsageError
from shardwise.optim.sharded import FLUSH, STEP, ShardedOptimizer
from shardwise.parallel.group import SequenceGroup
from shardwise.platforms.choice import as_module
from shardwise.platforms.interface import Framework
from shardwise.sharding.driver import Untrained
from shardwise.sharding.model import ShardedModel
from shardwise.state.dicts import full_state_dict
from shardwise.torch_internals import children_of

T = TypeVar("T")


class Engine(nn.Module):
    """Holds the model as `module`. Attributes that it lacks are looked up there."""

    def __init__(
        self,
        module: nn.Module,
        sharded: ShardedModel,
        optimizer: ShardedOptimizer | None,
        compute: Compute,
        raw_config: dict[str, Any],
        config: Config,
        batch: BatchSizes,
    ) -> None:
        super().__init__()
        self.module = module
        _look_at_module(self)
        self.register_state_dict_pre_hook(_look_at_module)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_look_at_module)  # type: ignore[no-untyped-call]
        self.optimizer = optimizer
        self.basic_optimizer: Optimizer | None = optimizer.optimizer if optimizer else None
        self.lr_scheduler: Any = None
        self.training_dataloader: DataLoader[Any] | None = None
        self.sequence_group: SequenceGroup
        self.config = raw_config
        self.device = sharded.groups.device
        self.global_rank = sharded.coordinator.rank
        self.world_size = sharded.coordinator.size
        self.local_rank = local_rank()
        self.global_steps = self.micro_steps = self.skipped_steps = self.global_samples = 0
        self._sharded = sharded
        self._compute = compute
        self._settings = config
        self._batch = batch
        self._driver = BackwardDriver(sharded, optimizer, config, batch.accumulation) if optimizer else None
        self._reports = Reports(config, sharded)
        self._checkpoints = Checkpoints(sharded, config)
        self._step_applied = False
        sharded.driver, sharded.optimizer = self._driver or sharded.driver, self.basic_optimizer

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            value = getattr(vars(self).get("module", super().__getattr__("module")), name)
        if inspect.ismethod(inspect.unwrap(value, stop=inspect.ismethod) if callable(value) else value):
            return functools.wraps(value)(functools.partial(self._run_method, value))
        return value

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise UsageError("an engine cannot be copied; copy.deepcopy(engine.module) gives a plain copy of its model")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._sharded.check_open()
        with self._sharded.timeline.phase("forward"), self._compute.autocast():
            args, kwargs = self._compute.cast_inputs(args, kwargs)
            return self.module(*args, **kwargs)

    def backward(
        self,
        loss: torch.Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
        *,
        weight: float | torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the loss, divided by the accumulation steps if `scale_wrt_gas`.

        With `weight`, such as the count of tokens that `loss` is the mean of, the update follows the weighted mean
        over all micro-batches and ranks.
        """
        driver = self._training()
        with self._sharded.timeline.phase("backward"), self._compute.matmul():
            driver.run(loss, retain_graph, scale_wrt_gas, None if weight is None else float(weight))
        return loss / self._batch.accumulation if scale_wrt_gas else loss

    def forward_backward(self, loss_of: Callable[..., T], /, *args: Any, weight: Any = None, **kwargs: Any) -> T:
        """Call `loss_of(*args, **kwargs)`, run `backward` from its result, and return that result as it is.

        The result is the loss, or a tuple that starts with it. This is the only way to train a MindSpore Cell.
        """
        forward = functools.partial(loss_of, *args, **kwargs)
        weight = None if weight is None else float(weight)
        return self._training().run_with_forward(forward, weight, self._compute.matmul)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call after every micro-batch. At the end of a window it updates, unless gradients overflowed on any rank."""
        driver = self._training()
        if driver.in_no_sync:
            raise UsageError("step cannot be called inside no_sync")
        self._step_applied = False
        if driver.at_boundary:
            self._update(STEP, lr_kwargs)
        else:
            driver.optimizer.window.position += 1
            driver.optimizer.window.awaiting_step = False
        self.micro_steps += 1

    def flush(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Update from a window that is not full, as the mean of the micro-batches in it. All ranks call it."""
        self._step_applied = False
        self._update(FLUSH, lr_kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.optimizer:
            self.optimizer.zero_grad()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Put off what communication can be put off. Stages 2 and 3 still reduce to shards, to keep memory down."""
        driver = self._training()
        before, driver.in_no_sync = driver.in_no_sync, True
        try:
            yield
        finally:
            driver.in_no_sync = before

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Around a loop that is longer on some ranks. Those that finish serve the rest, and share their updates."""
        if not self._settings.shardwise.rank_agreement:
            raise UsageError("join needs shardwise.rank_agreement")
        backwards_before = self._driver.backward_count if self._driver else 0
        with self._driver.joining() if self._driver else contextlib.nullcontext():
            yield
            trained = self._driver is not None and self._driver.backward_count > backwards_before
            if self._driver:
                self._driver.run_out_of_data()
            while (call := self._sharded.executor.barrier(Call(Level.JOINED, "the end of join"))).level != Level.JOINED:
                if call.name == FIRST_WEIGHT:
                    self._training().agree_on_usual_weight(None)
                else:
                    self._finish_window(short=call.name == FLUSH, joined=True)
        self._sharded.edits.compare()
        if any(self._sharded.coordinator.share_json(trained)):  # an evaluation leaves a half-full window as it is
            self._finish_window(short=True, joined=True)

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._training().at_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Overrides the count of micro-batches from now on."""
        self._training().boundary_override = is_boundary

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> torch.Tensor | None:
        """Of the last update: unscaled, before clipping, and infinite after an overflow."""
        norm = self.optimizer.gradient_norm if self.optimizer else None
        return None if norm is None else torch.tensor(norm, device="cpu")

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def train_batch_size(self) -> int:
        return self._batch.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch.accumulation

    def gradient_clipping(self) -> float:
        return self._settings.gradient_clipping

    def zero_optimization_stage(self) -> int:
        return self._settings.zero_optimization.stage

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._settings.zero_optimization.stage3_gather_16bit_weights_on_model_save

    def fp16_enabled(self) -> bool:
        return self._settings.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self._settings.bf16.enabled

    def module_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any]:
        """The weights that the model computes with, whole, on the CPU. At stage 3 all ranks call it."""
        state = full_state_dict(self.module, masters=False, exclude_frozen_parameters=exclude_frozen_parameters)
        return OrderedDict(state)  # like torch's, on which libraries set attributes

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        state = full_state_dict(
            self.module, masters=False, rank0_only=True, exclude_frozen_parameters=exclude_frozen_parameters
        )
        return OrderedDict(state) if self.global_rank == 0 else None

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: str | int | None = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write all that training needs to go on, under `global_step<N>` unless `tag` is given. All ranks call it."""
        self._checkpoints.save(
            self, save_dir, tag, client_state, save_latest=save_latest, exclude_frozen=exclude_frozen_parameters
        )
        return True

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: str | int | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
        *,
        allow_pickle: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Returns the path and the client state, or two Nones if nothing has been saved there. All ranks call it."""
        resume = not load_module_only
        options = LoadOptions(
            load_module_strict,
            resume and load_optimizer_states,
            resume and load_lr_scheduler_states,
            resume,
            allow_pickle,
        )
        return self._checkpoints.load(self, load_dir, tag, options, custom_load_fn)

    def wait_for_checkpoint(self) -> None:
        """Until a background save is on the disk. Raises if it failed."""
        self._checkpoints.saver.wait()

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the weights that the model computes with to one file. Returns whether it did."""
        path = Path(save_dir) / save_filename
        return self._checkpoints.save_16bit_model(self, path, exclude_frozen=exclude_frozen_parameters)

    def compile(self, *args: Any, compile_kwargs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        """Run `torch.compile` on the model, or at stage 3 on each unit between its gathers."""
        if args:
            kwargs["backend"] = args[0]
        cast(Framework, self._sharded.platform).compile({**kwargs, **(compile_kwargs or {})})

    def destroy(self) -> None:
        """Free gradients and optimizer state. The model keeps its weights and can still run forward."""
        self._reports.close()
        self._sharded.gradients.clear()
        self._sharded.groups.pool.clear()
        if self.optimizer:
            self.optimizer.state.clear()
        self._driver, self._sharded.driver = None, Untrained(self._sharded)
        self.wait_for_checkpoint()

    def _training(self) -> BackwardDriver:
        self._sharded.check_open()
        if self._driver is None:
            cause = "it has been destroyed" if self.optimizer else "neither the config nor initialize gave an optimizer"
            raise UsageError(f"this engine cannot train: {cause}")
        return self._driver

    def _run_method(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._compute.autocast(), self._compute.matmul():
            return self._sharded.platform.visit(None, method, args, kwargs)

    def _update(self, call: str, lr_kwargs: dict[str, Any] | None) -> None:
        with self._sharded.timeline.phase("update"):
            self._training().optimizer.barrier(call)
        self._finish_window(lr_kwargs, short=call == FLUSH)

    def _finish_window(self, lr_kwargs: dict[str, Any] | None = None, *, short: bool, joined: bool = False) -> None:
        driver = self._training()
        with self._sharded.timeline.phase("update"):
            totals = driver.optimizer.update(short=short, joined=joined)
        if short and not totals.micro_batches:
            return
        driver.follow_weights(totals)
        self._step_applied = not driver.optimizer.overflow
        self.global_steps += 1
        self.global_samples += totals.micro_batches * self._batch.micro // self.sequence_group.size
        if not self._step_applied:
            self.skipped_steps += 1
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step(**(lr_kwargs or {}))
        self._reports.after_step(
            self.global_steps, self.skipped_steps, driver.optimizer, self.global_samples, totals.loss
        )
        driver.optimizer.check_disk()


def _look_at_module(engine: Engine, *_: object) -> None:
    """What `train`, `parameters` and `state_dict` reach. A mirror is outdated once its model replaces a buffer."""
    children_of(engine)["module"] = as_module(engine.module)
