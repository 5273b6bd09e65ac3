"""DeepSpeed's classes for Ulysses sequence parallelism. The engine that gets their `mpu` does the splitting."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from shardwise.errors import UsageError
from shardwise.parallel import script_groups
from shardwise.parallel.attention import SequenceParallelAttention
from shardwise.parallel.pretrained_layers import SPLIT, around_attention
from shardwise.platforms.pytorch.methods import WrappedMethod

_IGNORED = -100
_END = "the end of the data"


class UlyssesSPAttentionHF:
    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str | None,
        sequence_parallel_size: int,
        micro_batch_size: int,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> script_groups.TransformersMpu | None:
        """Make the groups, and return the `mpu` for `initialize`. The model's own attention is used, at any size."""
        if sequence_parallel_size == 1:
            return None
        script_groups.initialize_sequence_parallel(sequence_parallel_size)
        around_attention(_refusing_slices)
        return script_groups.TransformersMpu(whole_in_eval=disable_in_eval)


def _refusing_slices(attention: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """On DeepSpeed, registering changes every model of the process, so a script may give slices to any."""
    positions = kwargs.get("position_ids")
    is_split = SPLIT in kwargs or not isinstance(module, torch.nn.Module)  # before the exchange, or after it
    has_no_cache = len(args) > 1 and args[0].shape[2] == args[1].shape[2]
    if not is_split and has_no_cache and positions is not None and positions[..., 0].min() > 0:
        raise UsageError(
            "this model was given a slice from the middle of a sequence, but is not split: pass the mpu from "
            "register_with_transformers to its initialize, and with disable_in_eval, evaluate on whole sequences"
        )
    return attention(module, *args, **kwargs)


class UlyssesSPDataLoaderAdapter:
    """Yields this rank's slice of a batch from each member's loader in turn, with `labels` as `shift_labels`.

    The batches may have any sizes, and the loaders any lengths.
    """

    def __init__(self, dl: Any, sp_rank: int, sp_group: dist.ProcessGroup, sp_world_size: int, device: Any) -> None:
        self.dl, self.device = dl, device
        self.sp_rank, self.sp_group, self.sp_world_size = sp_rank, sp_group, sp_world_size
        self._batches: Iterator[Any] | None = None
        self._slices: deque[dict[str, Any]] = deque()

    def __len__(self) -> int:
        return len(self.dl) * self.sp_world_size

    def __iter__(self) -> "UlyssesSPDataLoaderAdapter":
        return self

    def __next__(self) -> dict[str, Any]:
        if not self._slices:
            self._batches = self._batches or iter(self.dl)
            batch, batches = next(self._batches, _END), [_END] * self.sp_world_size
            if isinstance(batch, Mapping):
                batch = {key: value.cpu().clone() if torch.is_tensor(value) else value for key, value in batch.items()}
            dist.all_gather_object(batches, batch, group=self.sp_group)
            self._slices.extend(self._slice_of(batch) for batch in batches if not isinstance(batch, str))
        if not self._slices:
            self._batches = None
            raise StopIteration
        return self._slices.popleft()

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dl, "set_epoch"):
            self.dl.set_epoch(epoch)

    def _slice_of(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, dict) or "input_ids" not in batch:
            raise ValueError("sequence parallelism needs batches that are dicts with input_ids")
        rows, length = batch["input_ids"].shape
        if "labels" in batch:
            shifted = torch.nn.functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=_IGNORED)
            batch.setdefault("shift_labels", shifted)
        batch.setdefault("position_ids", torch.arange(length).expand(rows, -1))
        for key, value in batch.items():
            if torch.is_tensor(value) and value.ndim > 1:
                if value.shape[1] != length:
                    raise ValueError(f"{key} has shape {list(value.shape)}, and cannot be cut like {length} tokens")
                batch[key] = value.tensor_split(self.sp_world_size, 1)[self.sp_rank].contiguous()
        return batch


class DistributedAttention(SequenceParallelAttention):
    """Around an attention of tensors with the heads at `scatter_idx`, and the batch and sequence before them."""

    def __init__(
        self,
        local_attention: Callable[..., torch.Tensor],
        sequence_process_group: dist.ProcessGroup,
        scatter_idx: int = 2,
        gather_idx: int = 0,
        sp_stream: Any = None,
    ) -> None:
        super().__init__(local_attention, gather_idx, scatter_idx)
        self._size = dist.get_world_size(sequence_process_group)

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        batch_dim_idx: int,
        rotary_pos_emb: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if rotary_pos_emb is not None:
            raise UsageError("DistributedAttention takes no rotary_pos_emb here; rotate the query and key before it")
        if self._size != (self.split_among if isinstance(self.forward, WrappedMethod) else 1):
            raise UsageError(
                f"DistributedAttention has a group of {self._size} ranks; "
                "pass mpu or mesh_param with that size to its model's initialize"
            )
        self.dims = self.dims[0], 1 - batch_dim_idx
        return super().__call__(query, key, value, *args, **kwargs)
