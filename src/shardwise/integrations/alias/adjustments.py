"""The few changes that other libraries need in an aliased job. Each is made as its module is imported."""

import functools
import inspect
import os
import pkgutil
from collections.abc import Callable
from typing import Any

from shardwise.integrations.alias.converter_scripts import leaving_converters
from shardwise.integrations.alias.parameters import add_attributes
from shardwise.integrations.alias.trainer import loading_whole, reading_as_we_do, starting_afresh


def _count_ranks(state: Any) -> None:
    """Under srun, and without a GPU, Accelerate takes each rank for the only one, and gives all the same batches."""
    choose = state.PartialState._prepare_backend

    @functools.wraps(choose)
    def find_ranks_and_choose(self: Any, *args: Any, **kwargs: Any) -> Any:
        from shardwise.distributed.discovery import prepare_for_another_library

        prepare_for_another_library()
        backend, kind = choose(self, *args, **kwargs)
        if kind == state.DistributedType.NO and int(os.environ.get("LOCAL_RANK", -1)) != -1:
            return "gloo", state.DistributedType.MULTI_CPU
        return backend, kind

    state.PartialState._prepare_backend = find_ranks_and_choose


def _keep_the_optimizer_and_read_the_config(glue: Any) -> None:
    glue.map_pytorch_optim_to_deepspeed = lambda optimizer: optimizer  # with offload, most would become Adam
    glue.HfDeepSpeedConfig.__init__ = reading_as_we_do(glue.HfDeepSpeedConfig.__init__)


def _allow_bf16_on_cpus(training_args: Any) -> None:
    import torch

    on_gpu = training_args.is_torch_bf16_gpu_available
    training_args.is_torch_bf16_gpu_available = lambda: on_gpu() or not torch.accelerator.is_available()


def _train_with_a_new_engine(glue: Any) -> None:
    glue.deepspeed_init = starting_afresh(glue.deepspeed_init)
    if inspect.isgeneratorfunction(convert := getattr(glue, "_apply_weight_conversions_to_state_dict", None)):
        glue._apply_weight_conversions_to_state_dict = loading_whole(convert, glue.deepspeed_config)


def _load_and_save_models_in_shards(modeling: Any) -> None:
    from shardwise.integrations.alias.outlines import outlines_only, saving_what_is_given

    model = modeling.PreTrainedModel
    model.from_pretrained = classmethod(outlines_only()(model.from_pretrained.__func__))
    model.save_pretrained = saving_what_is_given(model.save_pretrained)


def _load_and_save_adapters_in_shards(peft: Any) -> None:
    from shardwise.integrations.alias.outlines import outlines_only, saving_what_is_given

    model = peft.PeftModel
    model.load_adapter = outlines_only()(model.load_adapter)
    model.save_pretrained = saving_what_is_given(model.save_pretrained)


def _leave_hooks_alone(models: Any) -> None:
    """TRL takes DeepSpeed's hooks off while it generates. Ours do no harm to weights that are held whole."""
    models.remove_hooks = models.add_hooks = lambda model: None


def _gather_only_parameters(utils: Any) -> None:
    """In backward, TRL's fused loss asks for the status of its saved weights. Those are plain tensors, and whole."""
    if gather := getattr(utils, "maybe_gather_lm_head_ctx", None):
        utils.maybe_gather_lm_head_ctx = lambda *tensors: gather(*(t for t in tensors if hasattr(t, "ds_status")))


def _leave_converters_in_checkpoints(engine: Any) -> None:
    engine.Engine.save_checkpoint = leaving_converters(engine.Engine.save_checkpoint)


def _by(target: str) -> Callable[[Any], None]:
    """Imported late, since it needs torch or the framework."""
    return lambda module: pkgutil.resolve_name(f"shardwise.integrations.strategies.{target}")(module)


ADJUSTMENTS: dict[str, Callable[[Any], None]] = {
    "torch.nn.parameter": lambda module: add_attributes(module.Parameter),
    "shardwise.engine.engine": _leave_converters_in_checkpoints,
    "lightning.pytorch.utilities.deepspeed": _by("lightning_converter:replace_converter"),
    "pytorch_lightning.utilities.deepspeed": _by("lightning_converter:replace_converter"),
    "lightning.pytorch.strategies.deepspeed": _by("lightning_stock:replace_strategy"),
    "pytorch_lightning.strategies.deepspeed": _by("lightning_stock:replace_strategy"),
    "lightning.fabric.strategies.deepspeed": _by("fabric_stock:adjust_strategy"),
    "lightning_fabric.strategies.deepspeed": _by("fabric_stock:adjust_strategy"),
    "lightning.fabric.plugins.precision.deepspeed": _by("fabric_stock:leave_casting_to_the_engine"),
    "lightning_fabric.plugins.precision.deepspeed": _by("fabric_stock:leave_casting_to_the_engine"),
    "lightning.fabric.wrappers": _by("fabric_stock:pass_zero_grad_on"),
    "lightning_fabric.wrappers": _by("fabric_stock:pass_zero_grad_on"),
    "mmengine._strategy.deepspeed": _by("mmengine_stock:adjust_strategy"),
    "accelerate.state": _count_ranks,
    "accelerate.utils.deepspeed": _keep_the_optimizer_and_read_the_config,
    "transformers.training_args": _allow_bf16_on_cpus,
    "transformers.integrations.deepspeed": _train_with_a_new_engine,
    "transformers.modeling_utils": _load_and_save_models_in_shards,
    "peft.peft_model": _load_and_save_adapters_in_shards,
    "trl.models.utils": _leave_hooks_alone,
    "trl.trainer.utils": _gather_only_parameters,
}
