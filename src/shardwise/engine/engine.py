"""Forward, backward, step."""

import contextlib
import functools
import inspect
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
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
from shardwise.engine.auto_save import AutoSaver
from shardwise.engine.backward import FIRST_WEIGHT, BackwardDriver
from shardwise.engine.checkpoints import Checkpoints
from shardwise.engine.compute import Compute
from shardwise.engine.data import repeated
from shardwise.engine.manual_scaling import scaled_loss
from shardwise.engine.pipeline import PipelineRunner
from shardwise.engine.reports import Reports
from shardwise.errors import ConfigError, UsageError
from shardwise.optim.sharded import FLUSH, STEP, ShardedOptimizer
from shardwise.optim.state_offload import StateOffload
from shardwise.parallel.group import SequenceGroup
from shardwise.platforms.choice import as_module
from shardwise.platforms.interface import Framework
from shardwise.sharding.driver import Untrained
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.unit import Sync
from shardwise.state.dicts import full_state_dict
from shardwise.torch_internals import children_of

T = TypeVar("T")


class Engine(nn.Module):
    """Trains a sharded model. `initialize` makes it.

    It holds the model as `module`, and attributes that it lacks are looked up there.
    """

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
        self.global_rank = sharded.job.rank
        self.world_size = sharded.job.size
        self.dp_world_size = batch.total // (batch.micro * batch.accumulation)
        self.local_rank = local_rank()
        self.global_steps = self.micro_steps = self.skipped_steps = self.global_samples = 0
        self._sharded = sharded
        self._compute = compute
        self._settings = config
        self._batch = batch
        self._driver = BackwardDriver(sharded, optimizer, config, batch.accumulation) if optimizer else None
        self._reports = Reports(config, sharded)
        self.tput_timer = self._reports.timer
        self._checkpoints = Checkpoints(sharded, config)
        self._auto_saver = AutoSaver(config.shardwise.auto_save if optimizer else None)
        self._states = StateOffload.of(sharded)
        self._states.shards = optimizer.shards if optimizer else None
        self._step_applied = False
        self._pipeline: PipelineRunner | None = None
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
        """Run the model on `args` and `kwargs`, cast as the config asks. Call the engine itself, as any module."""
        self._refuse_in_pipeline("forward")
        return self._forward(*args, **kwargs)

    def backward(
        self,
        loss: torch.Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
        *,
        weight: float | torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Add this micro-batch's gradients to the window, and reduce them while backward runs.

        Args:
            loss: A tensor with one element.
            retain_graph: As in torch.
            scale_wrt_gas: Divide the loss by the accumulation steps.
            weight: Such as the count of tokens that `loss` is the mean of. The update then follows the weighted mean
                over all micro-batches and ranks.

        Returns:
            The loss, divided by the accumulation steps if `scale_wrt_gas`.
        """
        self._refuse_in_pipeline("backward")
        driver = self._training()
        with self._sharded.timeline.phase("backward"), self._compute.matmul():
            driver.run(loss, retain_graph, scale_wrt_gas, None if weight is None else float(weight))
        return loss / self._batch.accumulation if scale_wrt_gas else loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """Multiply `loss` by the loss scale, so that `engine.scale(loss).backward()` can replace `backward` in fp16."""
        return scaled_loss(loss, self._sharded, self._training().optimizer, self._batch.accumulation)

    def forward_backward(self, loss_of: Callable[..., T], /, *args: Any, weight: Any = None, **kwargs: Any) -> T:
        """Call `loss_of(*args, **kwargs)`, run `backward` from its result, and return that result as it is.

        The result is the loss, or a tuple that starts with it, and `weight` is that of `backward`. This is the only way
        to train a MindSpore Cell.
        """
        self._refuse_in_pipeline("forward_backward")
        forward = functools.partial(loss_of, *args, **kwargs)
        weight = None if weight is None else float(weight)
        return self._training().run_with_forward(forward, weight, self._compute.matmul)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call after every micro-batch. At the end of a window it updates, unless gradients overflowed on any rank.

        Args:
            lr_kwargs: Keywords for the scheduler's `step`.
        """
        self._refuse_in_pipeline("step")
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
        self.tput_timer.micro_step_count += 1
        self._auto_saver.save_if_agreed(self)

    def flush(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Update from a window that is not full, as the mean of the micro-batches in it. All ranks call it.

        Args:
            lr_kwargs: Keywords for the scheduler's `step`.
        """
        self._refuse_in_pipeline("flush")
        self._step_applied = False
        self._update(FLUSH, lr_kwargs)
        self._auto_saver.save_if_agreed(self)

    def train_batch(self, data_iter: Iterable[Any] | None = None) -> torch.Tensor:
        """Train a `PipelineModule` on `gradient_accumulation_steps` micro-batches, and update. All ranks call it.

        Args:
            data_iter: An iterator of `(inputs, labels)`, which only the first and last stages read. The default is the
                one given last, or else `training_data`, epoch after epoch. If it runs out, all raise `StopIteration`.

        Returns:
            The mean loss over all micro-batches, on every rank.
        """
        pipeline, driver, count = self._pipelined("train_batch"), self._training(), self._batch.accumulation
        if not torch.is_grad_enabled():
            raise UsageError("train_batch needs gradients; use eval_batch")
        if data_iter is not None:
            self.set_dataiterator(data_iter)
        elif pipeline.batches is None and self.training_dataloader is not None:
            pipeline.batches, pipeline.all_stages_read = repeated(self.training_dataloader), True
        batches = pipeline.read("train_batch", pipeline.batches, count, everywhere=pipeline.all_stages_read)
        self.module.train()
        self._step_applied, override = False, driver.boundary_override
        with pipeline.failing_together():
            pipeline.train(batches, count, driver, self._forward)
            driver.boundary_override = override
            with pipeline.updating(driver):
                self._update(STEP, None)
        self.micro_steps += count
        self.tput_timer.micro_step_count += count
        self._auto_saver.save_if_agreed(self)
        return torch.tensor(pipeline.loss, device=self.device)

    def eval_batch(
        self,
        data_iter: Iterable[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Run a `PipelineModule` in evaluation mode, without gradients. All ranks call it.

        Args:
            data_iter: As for `train_batch`.
            return_logits: Return a pair, which ends with the last micro-batch's outputs on the last stage, or None.
            compute_loss: If False, the outputs take the place of the loss, and stay on the last stage.
            reduce_output: "avg" for the mean over all micro-batches. None for a list of this rank's, on the last stage.
            bcast_loss: Give the mean loss to all stages.
            num_micro_batches: The default is `gradient_accumulation_steps`.

        Returns:
            The loss, or None on a stage that does not have it.
        """
        pipeline = self._pipelined("eval_batch")
        count = self._batch.accumulation if num_micro_batches is None else num_micro_batches
        if reduce_output not in ("avg", None):
            raise UsageError(f'reduce_output must be "avg" or None, not {reduce_output!r}')
        if count < 1:
            raise UsageError(f"num_micro_batches cannot be {count}")
        batches = pipeline.read("eval_batch", _iterator(data_iter), count)
        self.module.eval()
        with pipeline.failing_together(), torch.no_grad():
            results, outputs = pipeline.evaluate(batches, count, self._forward, compute_loss=compute_loss)
            to_all = compute_loss and bcast_loss
            result = pipeline.mean(results, to_all_stages=to_all) if reduce_output else results or None
        return (result, outputs) if return_logits else result

    def set_dataiterator(self, iterator: Iterable[Any]) -> None:
        """Have `train_batch` read from `iterator`."""
        pipeline = self._pipelined("set_dataiterator")
        pipeline.batches, pipeline.all_stages_read = _iterator(iterator), False

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        """Have `train_batch` read one pass of `loader`."""
        self.set_dataiterator(iter(loader))

    def set_batch_fn(self, fn: Callable[[Any], Any]) -> None:
        """Have `fn` turn what the iterator gives into `(inputs, labels)`."""
        self._pipelined("set_batch_fn").batch_fn = fn

    def is_first_stage(self) -> bool:
        """Whether this rank has the model's first layer."""
        return self._pipeline is None or self._pipeline.is_first

    def is_last_stage(self) -> bool:
        """Whether this rank has the model's last layer."""
        return self._pipeline is None or self._pipeline.is_last

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the window if a backward has run since the last `step`. `set_to_none` changes nothing."""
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
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """Like `no_sync`, but at every stage each rank keeps whole gradients, and `step` reduces them once."""
        driver = self._training()
        before, driver._within_window = driver._within_window, Sync.NONE
        try:
            with self.no_sync():
                yield
        finally:
            driver._within_window = before

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Around a loop that is longer on some ranks. Those that finish serve the rest, and share their updates."""
        self._refuse_in_pipeline("join")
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
                    self._auto_saver.save_if_agreed(self)
        self._sharded.edits.compare()
        if any(self._sharded.coordinator.share_json(trained)):  # an evaluation leaves a half-full window as it is
            self._finish_window(short=True, joined=True)
            self._auto_saver.save_if_agreed(self)

    def offload_states(
        self,
        include: Iterable[str] | None = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Move training state from the GPU to the host, until `reload_states` or a call that needs it.

        Args:
            include: Some of "optim_states", "hp_params" (masters), "lp_params" (weights), "lp_grads" and
                "contiguous_grad_buffer". The default is all.
            device: "cpu", or "none" to move nothing.
            pin_memory: Use page-locked host memory, which is faster to copy.
            non_blocking: Accepted for DeepSpeed's sake. The memory is free when the call returns.
        """
        self._states.offload(include, device, pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        """Bring back what `offload_states` has moved. It is there when the call returns, whatever `non_blocking` is."""
        self._states.reload()

    def empty_partition_cache(self) -> None:
        """Free gathered weights that are not in use, and hand cached memory back to the device."""
        self._states.empty_cache()

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the accumulation steps so that an update takes `train_batch_size` samples.

        All ranks call it, between updates.
        """
        driver, at_once = self._training(), self._batch.micro * self.dp_world_size
        self._sharded.job_barrier(f"set_train_batch_size({train_batch_size})")
        accumulation, rest = divmod(int(train_batch_size), at_once)
        if rest or accumulation < 1:
            raise ConfigError(f"train_batch_size {train_batch_size} is no multiple of micro batch x ranks, {at_once}")
        window = driver.optimizer.window
        if accumulation != self._batch.accumulation and (window.position or window.awaiting_step):
            raise UsageError("set_train_batch_size cannot change a window that has begun; call it after an update")
        self._batch = BatchSizes(accumulation * at_once, self._batch.micro, accumulation)
        driver._accumulation = accumulation

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Note that micro-batches now hold `micro_batch_size` samples. No loader is changed."""
        if micro_batch_size < 1:
            raise ConfigError(f"a micro-batch cannot hold {micro_batch_size} samples")
        accumulation = self._batch.accumulation
        self._batch = BatchSizes(micro_batch_size * accumulation * self.dp_world_size, micro_batch_size, accumulation)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` will update."""
        return self._training().at_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on `is_boundary`, and not the count of micro-batches, says whether `step` updates."""
        self._training().boundary_override = is_boundary

    def was_step_applied(self) -> bool:
        """Whether the last `step` changed the weights."""
        return self._step_applied

    def get_global_grad_norm(self) -> torch.Tensor | None:
        """Of the last update: unscaled, before clipping, and infinite after an overflow."""
        norm = self.optimizer.gradient_norm if self.optimizer else None
        return None if norm is None else torch.tensor(norm, device="cpu")

    def get_lr(self) -> list[float]:
        """The rate of each parameter group."""
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_mom(self) -> list[Any]:
        """The betas of each parameter group, or else its momentum."""
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group.get("betas", group.get("momentum", 0.0)) for group in groups]

    def steps_per_print(self) -> float | None:
        return self._settings.steps_per_print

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
        """The weights that the model computes with, whole, on the CPU. At stage 3 all ranks call it.

        Args:
            exclude_frozen_parameters: Leave out those that do not require a gradient.
        """
        state = full_state_dict(self.module, masters=False, exclude_frozen_parameters=exclude_frozen_parameters)
        return OrderedDict(state)  # like torch's, on which libraries set attributes

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        state = full_state_dict(
            self.module, masters=False, rank0_only=True, exclude_frozen_parameters=exclude_frozen_parameters
        )
        return OrderedDict(state) if self.global_rank == 0 else None

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: str | int | None = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write all that training needs to go on, and return True. All ranks call it.

        Args:
            save_dir: The same folder on all ranks.
            tag: The name of the folder inside it. The default is `global_step<N>`.
            client_state: A dict of your own, which `load_checkpoint` returns.
            save_latest: Write the tag to the file `latest`.
            exclude_frozen_parameters: Leave them out.
        """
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
        """Go on from a checkpoint of any layout, Shardwise's or DeepSpeed's. All ranks call it.

        Args:
            load_dir: The folder saved to, or one tag's folder.
            tag: The default is the one that `latest` names.
            load_module_strict: If False, load the names that match, and list the others.
            load_optimizer_states: Load moments, group options, the loss scale and unapplied gradients.
            load_lr_scheduler_states: Load the schedule and the current rates.
            load_module_only: Load weights and buffers alone.
            custom_load_fn: Called as `fn(src=state_dict, dst=module)` to load the weights.
            allow_pickle: Unpickle objects in the client state, which can run any code in the checkpoint.

        Returns:
            The path and the client state, or two Nones if nothing has been saved there.
        """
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
        """Write the weights that the model computes with to one file, and return whether it did. All ranks call it.

        Args:
            save_dir: The folder.
            save_filename: It is written as safetensors if it ends so.
            exclude_frozen_parameters: Leave them out.
        """
        path = Path(save_dir) / save_filename
        return self._checkpoints.save_16bit_model(self, path, exclude_frozen=exclude_frozen_parameters)

    def compile(self, *args: Any, compile_kwargs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        """Run `torch.compile` on the model, or at stage 3 on each unit between its gathers.

        Args:
            *args: The backend.
            compile_kwargs: Keywords for `torch.compile`.
            **kwargs: More of them.
        """
        if args:
            kwargs["backend"] = args[0]
        cast(Framework, self._sharded.platform).compile({**kwargs, **(compile_kwargs or {})})

    def destroy(self) -> None:
        """Free gradients and optimizer state. The model keeps its weights and can still run forward."""
        self._reports.close()
        self._auto_saver.close()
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

    def _pipelined(self, call: str) -> PipelineRunner:
        self._sharded.check_open()
        if self._pipeline is None:
            raise UsageError(f"{call} needs a PipelineModule; train any other model with backward and step")
        return self._pipeline

    def _refuse_in_pipeline(self, call: str) -> None:
        if self._sharded.job is not self._sharded.coordinator:
            raise UsageError(f"a pipeline has no {call}; call train_batch or eval_batch")

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self._sharded.check_open()
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._reports.meter.count_inputs(args, kwargs)
        with self._sharded.timeline.phase("forward"), self._compute.autocast():
            args, kwargs = self._compute.cast_inputs(args, kwargs)
            return self.module(*args, **kwargs)

    def _run_method(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._compute.autocast(), self._compute.matmul():
            return self._sharded.platform.visit(None, method, args, kwargs)

    def _update(self, call: str, lr_kwargs: dict[str, Any] | None) -> None:
        self._training().optimizer.window.request = self._auto_saver.request(self.global_steps + 1)
        with self._sharded.timeline.phase("update"):
            self._training().optimizer.barrier(call)
        self._finish_window(lr_kwargs, short=call == FLUSH)

    def _finish_window(self, lr_kwargs: dict[str, Any] | None = None, *, short: bool, joined: bool = False) -> None:
        driver = self._training()
        self._reports.before_update(self.global_steps + 1)
        driver.optimizer.window.request = self._auto_saver.request(self.global_steps + 1)
        with self._sharded.timeline.phase("update"):
            totals = driver.optimizer.update(short=short, joined=joined)
        if short and not totals.micro_batches:
            return
        driver.follow_weights(totals)
        self._auto_saver.agree(totals.request)
        self._step_applied = not driver.optimizer.overflow
        self.global_steps += 1
        samples = totals.micro_batches * self._batch.micro * self.dp_world_size // self._sharded.coordinator.size
        self.global_samples += samples
        if not self._step_applied:
            self.skipped_steps += 1
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step(**(lr_kwargs or {}))
        self._reports.after_step(
            self.global_steps, self.skipped_steps, driver.optimizer, self.global_samples, totals.loss, samples
        )
        driver.optimizer.check_disk()
        self._sharded.refresh_escaped_views()


def _iterator(batches: Any) -> Iterator[Any] | None:
    if batches is not None and not hasattr(batches, "__next__"):  # each call would start from its first batch again
        raise UsageError(f"a pipeline reads from an iterator, not a {type(batches).__name__}; pass iter(...) of it")
    return cast(Iterator[Any] | None, batches)


def _look_at_module(engine: Engine, *_: object) -> None:
    """What `train`, `parameters` and `state_dict` reach. A mirror is outdated once its model replaces a buffer."""
    children_of(engine)["module"] = as_module(engine.module)
