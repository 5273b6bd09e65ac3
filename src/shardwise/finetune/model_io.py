"""Weights into the engine and out of it, without any rank holding them all."""

import logging
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from shardwise.checkpoint.export import write_model
from shardwise.checkpoint.tensor_files import Pending
from shardwise.config.validation import review_config
from shardwise.construction.weight_files import WeightFiles
from shardwise.engine.engine import Engine
from shardwise.engine.initialize import initialize
from shardwise.errors import ConfigError
from shardwise.finetune.job import Job
from shardwise.finetune.pretrained import empty_model, model_class
from shardwise.state.access import safe_get_full_fp32_param

logger = logging.getLogger(__name__)

_LARGEST_FILE = 2 * 2**30


def start_engine(job: Job) -> Engine:
    model, files = open_model(job)
    return initialize(model=model, config=job.config, weights=job.weights if files else None)[0]


def open_model(job: Job) -> tuple[Any, WeightFiles | None]:
    """The model on the meta device and the files that hold its values, or else the model whole."""
    config = transformers.AutoConfig.from_pretrained(job.model_files)
    # The config already names the classifier, which would say that the files hold its head.
    if job.new_head or (job.classes and _shards_weights(job)):
        config.architectures = None
    torch.manual_seed(job.options.seed)
    model = empty_model(config, job.classes)
    try:
        files = WeightFiles(job.weights, model)
        if not job.new_head and (absent := [name for name in files.missing if name not in files.resized]):
            raise ConfigError(f"{job.weights} has no tensor named {absent[0]}")
    except ConfigError as error:
        if dist.get_rank() == 0:
            logger.warning("each rank loads the whole model before sharding it, because %s", error)
        return _load_whole(job, config), None
    return model, files


def _shards_weights(job: Job) -> bool:
    return review_config(job.config).config.zero_optimization.stage == 3


def _load_whole(job: Job, config: Any) -> Any:
    """transformers reads pickles too old to map, and replaces a head of another size."""
    try:
        model, report = model_class(job.classes).from_pretrained(
            job.weights, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True
        )
    except Exception as error:  # each file format has its own
        raise ConfigError(f"cannot load the weights in {job.weights}: {error}") from None
    new = sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])])
    if lacking := [name for name in new if name.startswith(f"{model.base_model_prefix}.") and "pooler" not in name]:
        raise ConfigError(f"{job.weights} lacks {len(lacking)} of the model's tensors, such as {lacking[0]}")
    if new and dist.get_rank() == 0:
        logger.warning("newly initialised: %s", ", ".join(new))
    return model


def write_weights(engine: Engine, folder: Path, dtype: torch.dtype | None = None) -> None:
    """The masters, as transformers saves them, in `dtype` or else fp32. All ranks call it."""
    model: Any = engine.module
    state = model.state_dict(keep_vars=True)
    # Of tied names, transformers wants the one that the others point to.
    names = {id(state[name]): name for name in sorted(state, key=lambda name: name not in model.all_tied_weights_keys)}
    tensors = [_pending(name, tensor, dtype) for name, tensor in state.items() if names[id(tensor)] == name]
    write_from_all_ranks(engine, tensors, folder)


def write_from_all_ranks(engine: Engine, tensors: list[Pending], folder: Path) -> None:
    """Every rank fetches each tensor, and rank 0 writes it. At stage 3 no file is larger than a rank's share."""
    tensors = sorted(tensors, key=lambda pending: -pending.dtype.itemsize)  # the order in which they are written
    limit = _LARGEST_FILE
    if engine.zero_optimization_stage() == 3 and engine.world_size > 1:
        limit = min(limit, sum(pending.nbytes for pending in tensors) // engine.world_size)
    if engine.global_rank == 0:
        write_model(tensors, folder, limit)
    else:
        for pending in tensors:
            pending.fetch()


def _pending(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> Pending:
    is_parameter, saved = isinstance(tensor, torch.nn.Parameter), tensor.dtype
    if tensor.is_floating_point():
        saved = dtype or (torch.promote_types(saved, torch.float32) if is_parameter else saved)

    def fetch() -> torch.Tensor:
        return (safe_get_full_fp32_param(tensor) if is_parameter else tensor).to(saved)

    return Pending(name, tuple(tensor.shape), saved, fetch)
