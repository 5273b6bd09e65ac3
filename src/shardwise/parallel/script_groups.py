"""Groups for a script's own collectives, and the sizes that DeepSpeed's `mpu` and `mesh_param` describe."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from shardwise.errors import ConfigError, UsageError

# DeepSpeed's functions for these groups take no engine, so they belong to the job, like the default group.
_MADE: "weakref.WeakKeyDictionary[Any, dict[int, tuple[dist.ProcessGroup, dist.ProcessGroup]]]" = (
    weakref.WeakKeyDictionary()
)
_SIZE_IN_USE: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_TENSOR_SIZE_IN_USE: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class TransformersMpu:
    """An `mpu` that also asks the engine to split the attention of its transformers model."""

    whole_in_eval: bool

    def __getattr__(self, name: str) -> Any:
        if name.startswith("get_sequence_") and name in globals():
            return globals()[name]
        raise AttributeError(name)


def initialize_sequence_parallel(sequence_parallel_size: int) -> None:
    """Make groups of this many consecutive ranks, for the script's own collectives. All ranks call it."""
    size, ranks = sequence_parallel_size, dist.get_world_size()
    if size < 1 or ranks % size:
        raise ConfigError(f"sequence_parallel_size {size} does not divide the {ranks} rank(s) of this job")
    _make_groups(size)
    _SIZE_IN_USE[dist.group.WORLD] = size
    _TENSOR_SIZE_IN_USE.pop(dist.group.WORLD, None)


def initialize_tensor_parallel(size: int) -> None:
    """Likewise. A script that cuts its own sequences has no tensor groups."""
    _make_groups(size)
    _TENSOR_SIZE_IN_USE[dist.group.WORLD] = size
    _SIZE_IN_USE.pop(dist.group.WORLD, None)


def _make_groups(size: int) -> None:
    made, ranks = _MADE.setdefault(dist.group.WORLD, {}), dist.get_world_size()
    if size not in made:
        across = [list(range(first, ranks, size)) for first in range(size)]
        made[size] = dist.new_subgroups(size)[0], dist.new_subgroups_by_enumeration(across)[0]


def get_tensor_model_parallel_world_size() -> int:
    return _TENSOR_SIZE_IN_USE.get(dist.group.WORLD, 1) if dist.is_initialized() else 1


def get_tensor_model_parallel_rank() -> int:
    return dist.get_rank() % get_tensor_model_parallel_world_size() if dist.is_initialized() else 0


def get_tensor_model_parallel_group() -> dist.ProcessGroup:
    if get_tensor_model_parallel_world_size() == 1:
        raise UsageError("there are no tensor groups; call initialize with tensor_parallel.autotp_size or mpu first")
    return _MADE[dist.group.WORLD][get_tensor_model_parallel_world_size()][0]


def get_sequence_parallel_world_size() -> int:
    return _SIZE_IN_USE.get(dist.group.WORLD, 1) if dist.is_initialized() else 1


def get_sequence_parallel_rank() -> int:
    return dist.get_rank() % get_sequence_parallel_world_size() if dist.is_initialized() else 0


def get_sequence_parallel_group() -> dist.ProcessGroup:
    if not dist.is_initialized() or dist.group.WORLD not in _SIZE_IN_USE:
        raise UsageError("there are no sequence groups; pass mpu or mesh_param to initialize first")
    return _MADE[dist.group.WORLD][get_sequence_parallel_world_size()][0]


def get_sequence_data_parallel_group() -> dist.ProcessGroup | None:
    """The ranks that ZeRO shards over, which is all."""
    return dist.group.WORLD


def get_sequence_data_parallel_world_size() -> int:
    return dist.get_world_size()


def get_sequence_data_parallel_rank() -> int:
    return dist.get_rank()


def get_data_parallel_group() -> dist.ProcessGroup | None:
    """The ranks that have the same slice of different batches."""
    size = _ranks_sharing_batch()
    return dist.group.WORLD if size == 1 else _MADE[dist.group.WORLD][size][1]


def get_data_parallel_world_size() -> int:
    return dist.get_world_size() // _ranks_sharing_batch()


def get_data_parallel_rank() -> int:
    return dist.get_rank() // _ranks_sharing_batch()


def _ranks_sharing_batch() -> int:
    return get_sequence_parallel_world_size() * get_tensor_model_parallel_world_size()


def with_sizes_from(config: Mapping[str, Any], mpu: Any, mesh_param: Any) -> Mapping[str, Any]:
    """The config, with the two top-level keys that mean the same as these arguments of `initialize`."""
    for source, sizes in (("mpu", None if mpu is None else _sizes_of(mpu)), ("mesh_param", mesh_param)):
        if sizes is None:
            continue
        if not isinstance(sizes, list | tuple) or len(sizes) != 2:
            raise ConfigError(f"mesh_param must be (data parallel size, sequence parallel size), not {sizes!r}")
        given = dict(zip(("data_parallel_size", "sequence_parallel_size"), sizes, strict=True))
        for key, size in given.items():
            if config.get(key) not in (None, "auto", size):
                raise ConfigError(f"{key} is {config[key]}, but {source} makes it {size}")
        config = {**config, **given}
    return config


def _sizes_of(mpu: Any) -> tuple[int, int]:
    kinds = ("sequence", "data", "tensor_model", "model", "pipeline_model", "pipe", "slice", "expert_model", "context")
    getters = {kind: getattr(mpu, f"get_{kind}_parallel_world_size", None) for kind in kinds}
    sizes = {kind: int(get()) for kind, get in getters.items() if get}
    if not sizes:
        raise ConfigError("mpu has no get_sequence_parallel_world_size, nor any other function for a size")
    size, tensor, ranks = sizes.get("sequence", 1), tensor_size_of(mpu) or 1, dist.get_world_size()
    for kind in ("pipeline_model", "pipe", "expert_model", "context"):
        if sizes.get(kind, 1) > 1:
            raise ConfigError(
                f"mpu has {kind}_parallel groups of {sizes[kind]}, but can give only tensor or sequence groups; "
                "use a PipelineModule, or the config's expert_parallel or sequence_parallel_size"
            )
    if ranks % (size * tensor) or sizes.get("data", ranks // tensor) not in (ranks // tensor, ranks // tensor // size):
        raise ConfigError(f"mpu's sizes, {sizes}, do not fit the {ranks} rank(s) of this job")
    if size > 1 and tensor == 1:
        require_consecutive("mpu's sequence groups", mpu.get_sequence_parallel_group(), size)
    if tensor > 1:
        get_group = _tensor_getter(mpu, "group")
        require_consecutive("mpu's model-parallel groups", get_group and get_group(), tensor)
    return ranks // size // tensor, size


def tensor_size_of(mpu: Any) -> int | None:
    """None if there is no `mpu`, or it says nothing of tensor groups."""
    get = _tensor_getter(mpu, "world_size")
    return int(get()) if get else None


def tensor_rank_of(mpu: Any) -> int:
    get = _tensor_getter(mpu, "rank")
    return int(get()) if get else get_tensor_model_parallel_rank()


def _tensor_getter(mpu: Any, what: str) -> Any:
    getters = (getattr(mpu, f"get_{kind}_parallel_{what}", None) for kind in ("tensor_model", "slice", "model"))
    return next(filter(None, getters), None)


def require_consecutive(what: str, group: dist.ProcessGroup | None, size: int) -> None:
    first = dist.get_rank() // size * size
    if group is None or dist.get_process_group_ranks(group) != [*range(first, first + size)]:
        raise ConfigError(f"{what} must be of consecutive ranks, {size} in each")
