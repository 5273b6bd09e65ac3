"""Write plain weights, for use without Shardwise."""

import contextlib
import functools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.folder import make_folder, replacing
from shardwise.checkpoint.stored import Checkpoint, StoredTensor, extra_state_of, some_of
from shardwise.checkpoint.tensor_files import Pending, has_safetensors_code, write_tensors
from shardwise.errors import CheckpointError

logger = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_EXPORTED = re.compile(rf"model(-\d+-of-\d+)?\.safetensors|{re.escape(_INDEX)}")


def export(
    checkpoint: Checkpoint, out: Path, dtype: torch.dtype | None, max_shard_bytes: int, *, overwrite: bool = False
) -> list[Path]:
    """Hugging Face's layout. One tensor is in memory at a time, and a tied one is written under each of its names."""
    if out.exists() and not out.is_dir():
        raise CheckpointError(f"{out} is a file, and the export is a folder")
    earlier = [path for path in out.glob("model*") if _EXPORTED.fullmatch(path.name)]
    if earlier and not overwrite:
        raise CheckpointError(f"{earlier[0]} exists; pass --overwrite to replace that model")
    for path in () if checkpoint.checks_pieces else checkpoint.files():
        checkpoint.check_file(path)
    written = write_model(_tensors(checkpoint, dtype), out, max_shard_bytes, replaced=earlier)
    if checkpoint.excluded:
        logger.warning("these were frozen and not saved, so the export lacks them: %s", some_of(checkpoint.excluded))
    return written


def write_model(
    tensors: Iterable[Pending], out: Path, max_shard_bytes: int, *, replaced: Iterable[Path] = ()
) -> list[Path]:
    """Write safetensors files, with an index if there are several. Tensors of one dtype are fetched in their order."""
    shards: list[list[Pending]] = [[]]
    filled = 0
    for pending in tensors:
        if shards[-1] and filled + pending.nbytes > max_shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(pending)
        filled += pending.nbytes
    count = len(shards)
    names = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    make_folder(out)
    with contextlib.ExitStack() as all_written:  # nothing gets its name until then, and the index gets it last
        if count > 1:
            index = {
                "metadata": {"total_size": sum(pending.nbytes for shard in shards for pending in shard)},
                "weight_map": {p.key: name for name, shard in zip(names, shards, strict=True) for p in shard},
            }
            all_written.enter_context(replacing(out / _INDEX)).write_text(json.dumps(index, indent=2) + "\n")
        for name, shard in zip(names, shards, strict=True):
            _write(all_written.enter_context(replacing(out / name)), shard)
        for path in replaced:
            path.unlink()
    return [out / name for name in names]


def write_state_dict(state: Mapping[str, Any], path: Path) -> None:
    """As safetensors if the name says so, or else as torch's pickle."""
    make_folder(path.parent)
    with replacing(path) as scratch:
        if path.suffix == ".safetensors":
            _write(scratch, list(_in_memory(state)))
        else:
            torch.save(state, scratch)


def _tensors(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Iterator[Pending]:
    room = torch.empty(0, dtype=torch.uint8, device="cpu")  # reused, since freed tensors leave holes in the heap
    for name, target in {**{name: name for name in checkpoint.weights}, **checkpoint.ties}.items():
        stored = checkpoint.weights[target]
        # Buffers keep their dtype, as they do in training. So does fp8, which is a storage format.
        castable = checkpoint.kinds[target] != "buffer" and stored.dtype.is_floating_point and stored.dtype.itemsize > 1
        wanted = dtype if dtype and castable else stored.dtype
        yield Pending(name, stored.shape, wanted, functools.partial(_read, name, stored, wanted, room))
    try:
        yield from _in_memory(extra_state_of(checkpoint))
    except CheckpointError as error:
        raise CheckpointError(f"the model has extra state, which cannot be read: {error}") from None


def _read(name: str, stored: StoredTensor, dtype: torch.dtype, room: torch.Tensor) -> torch.Tensor:
    stored.check()
    if (nbytes := stored.numel * dtype.itemsize) > room.numel():
        room.set_(torch.UntypedStorage(nbytes))
    tensor = room[:nbytes].view(dtype).view(stored.shape)
    stored.read_into(tensor)
    if dtype == torch.float16 != stored.dtype and tensor.isinf().any() and not stored.read().isinf().any():
        raise CheckpointError(f"{name} has values beyond the range of float16; export as bfloat16 or float32")
    return tensor


def _in_memory(state: Mapping[str, Any]) -> Iterator[Pending]:
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            yield Pending(name, tuple(value.shape), value.dtype, value.detach)
        else:
            logger.warning(
                "%s is left out: it is a %s, and safetensors holds only dense tensors", name, type(value).__name__
            )


def _write(path: Path, tensors: list[Pending]) -> None:
    for pending in tensors:
        if not has_safetensors_code(pending.dtype):
            raise CheckpointError(f"{pending.key} is {pending.dtype}, which safetensors cannot hold")
    write_tensors(path, tensors)
