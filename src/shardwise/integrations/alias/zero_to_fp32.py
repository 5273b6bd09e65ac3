"""DeepSpeed's helpers for weights on their way to and from files. They read its checkpoints and ours."""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError
from torch import nn

from shardwise.checkpoint.export import write_model
from shardwise.checkpoint.finding import open_checkpoint
from shardwise.checkpoint.folder import make_folder, replacing
from shardwise.checkpoint.manifest import MANIFEST
from shardwise.checkpoint.stored import Checkpoint, StoredTensor
from shardwise.checkpoint.tensor_files import Pending
from shardwise.config.value_types import DtypeName
from shardwise.errors import CheckpointError, ConfigError, ShardwiseError
from shardwise.torch_internals import tree_map_only

Folder = str | os.PathLike[str]

_CONVERTED = re.compile(r"(pytorch_model(-\d+-of-\d+)?\.bin|model(-\d+-of-\d+)?\.safetensors)(\.index\.json)?")


@dataclasses.dataclass(frozen=True, eq=False)
class LazyTensor:
    """A weight that is read by `contiguous()`."""

    shape: torch.Size
    dtype: torch.dtype
    contiguous: Callable[[], torch.Tensor]


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """A parameter views a flat buffer, all of which `torch.save` would write."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), item)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    """Tied names share one tensor. With `lazy_mode` each value is a `LazyTensor`."""
    weights = _weights(open_checkpoint(checkpoint_dir, tag), torch.float32, exclude_frozen_parameters)
    return weights if lazy_mode else _read(weights)


def load_state_dict_from_zero_checkpoint(model: nn.Module, checkpoint_dir: Folder, tag: str | None = None) -> nn.Module:
    model.cpu().load_state_dict(get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), strict=False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    convert_zero_checkpoint_to_state_dict(
        checkpoint_dir, output_dir, torch.float32, max_shard_size, safe_serialization, tag, exclude_frozen_parameters
    )


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    dtype: torch.dtype | str = torch.float32,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write `pytorch_model.bin` or `model.safetensors`, or shards of it, in place of any earlier ones."""
    try:
        wanted = getattr(torch, TypeAdapter[str](DtypeName).validate_python(dtype))
    except ValidationError:
        raise ConfigError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}") from None
    out, limit = Path(output_dir), _bytes_in(max_shard_size)
    if out.is_file():
        raise CheckpointError(f"{out} is a file; give the folder to write to")
    weights = _weights(open_checkpoint(checkpoint_dir, tag), wanted, exclude_frozen_parameters)
    if safe_serialization:
        pending = [Pending(name, tuple(lazy.shape), lazy.dtype, lazy.contiguous) for name, lazy in weights.items()]
        written = [path.name for path in write_model(pending, out, limit)]
    else:
        written = _write_pickles(weights, out, limit)
    index = f"{'model.safetensors' if safe_serialization else 'pytorch_model.bin'}.index.json"
    for path in out.iterdir():
        if _CONVERTED.fullmatch(path.name) and path.name not in (*written, *[index] * (len(written) > 1)):
            path.unlink()


def get_optim_files(checkpoint_dir: Folder) -> list[str]:
    """Of a checkpoint that DeepSpeed wrote, in the order of the ranks."""
    return _files_of_deepspeed(Path(checkpoint_dir), "*_optim_states.pt")


def get_model_state_file(checkpoint_dir: Folder, zero_stage: int) -> str:
    """Likewise."""
    name = "zero_pp_rank_0_" * (zero_stage == 3) + "mp_rank_00_model_states.pt"
    return _files_of_deepspeed(Path(checkpoint_dir), name)[0]


def main() -> None:
    """What the scripts in a checkpoint's folder run."""
    parser = argparse.ArgumentParser(description="Write a checkpoint's weights as a plain state dict.")
    parser.add_argument("checkpoint_dir", help="the folder saved to")
    parser.add_argument("output_dir", help="the folder to write")
    parser.add_argument("--dtype", default="float32", help="float32, bfloat16 or float16")
    parser.add_argument("--max_shard_size", default="5GB", help="of one file")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors, and not pickles")
    parser.add_argument("-t", "--tag", help="the default is the one that `latest` names")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="leave them out")
    parser.add_argument("-d", "--debug", action="store_true", help="show an error's traceback")
    options = vars(parser.parse_args())
    shown = () if options.pop("debug") else (ShardwiseError, OSError)
    try:
        convert_zero_checkpoint_to_state_dict(**options)
    except shown as error:
        sys.exit(f"error: {error}")
    print(f"wrote the weights to {options['output_dir']}")


def _weights(checkpoint: Checkpoint, dtype: torch.dtype, exclude_frozen: bool) -> dict[str, LazyTensor]:
    for path in () if checkpoint.checks_pieces else checkpoint.files():
        checkpoint.check_file(path)
    weights = {}
    for name, stored in checkpoint.weights.items():
        if not (exclude_frozen and checkpoint.kinds[name] == "frozen"):
            wanted = dtype if stored.dtype.is_floating_point else stored.dtype
            weights[name] = LazyTensor(torch.Size(stored.shape), wanted, functools.partial(_cast, stored, wanted))
    return weights | {name: weights[target] for name, target in checkpoint.ties.items() if target in weights}


def _cast(stored: StoredTensor, dtype: torch.dtype) -> torch.Tensor:
    cast = (exact := stored.read()).to(dtype)
    if dtype == torch.float16 and not torch.equal(cast.isinf(), exact.float().isinf()):
        raise CheckpointError(f"{stored.name} has values beyond the range of float16; convert to bfloat16 or float32")
    return cast


def _read(weights: dict[str, LazyTensor]) -> dict[str, Any]:
    tensors = {lazy: lazy.contiguous() for lazy in dict.fromkeys(weights.values())}
    return {name: tensors[lazy] for name, lazy in weights.items()}


def _write_pickles(weights: dict[str, LazyTensor], out: Path, limit: int) -> list[str]:
    """One shard is in memory at a time. Tied names go into the same."""
    shard_of: dict[LazyTensor, int] = {}
    sizes = [0]
    for lazy in dict.fromkeys(weights.values()):
        size = lazy.shape.numel() * lazy.dtype.itemsize
        sizes += [0] * (sizes[-1] > 0 and sizes[-1] + size > limit)
        shard_of[lazy], sizes[-1] = len(sizes) - 1, sizes[-1] + size
    count = len(sizes)
    names = [f"pytorch_model{f'-{n + 1:05}-of-{count:05}' * (count > 1)}.bin" for n in range(count)]
    make_folder(out)
    with contextlib.ExitStack() as all_written:  # nothing gets its name until then, and the index gets it last
        if count > 1:
            places = {key: names[shard_of[lazy]] for key, lazy in weights.items()}
            index = json.dumps({"metadata": {"total_size": sum(sizes)}, "weight_map": places}, indent=2)
            all_written.enter_context(replacing(out / "pytorch_model.bin.index.json")).write_text(index + "\n")
        for number, name in enumerate(names):
            with all_written.enter_context(replacing(out / name)).open("wb") as file:
                torch.save(_read({key: lazy for key, lazy in weights.items() if shard_of[lazy] == number}), file)
    return names


def _bytes_in(size: int | str | None) -> int:
    if size is None:
        return sys.maxsize
    # The whole text has to match: pydantic alone reads "1,5GB" as one byte.
    if not re.fullmatch(r"\d+(\.\d+)?\s*([kmgt]i?b|b)?", text := str(size).strip(), re.IGNORECASE):
        raise ConfigError(f"max_shard_size must be a size such as 500MB or 2GiB, not {size!r}")
    return TypeAdapter(ByteSize).validate_python(text)


def _files_of_deepspeed(folder: Path, pattern: str) -> list[str]:
    if paths := sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name)):
        return list(map(str, paths))
    if (folder / MANIFEST).exists():
        raise FileNotFoundError(
            f"{folder} is Shardwise's, and has no {pattern}; use get_fp32_state_dict_from_zero_checkpoint"
        )
    raise FileNotFoundError(f"there is no {folder / pattern}")
