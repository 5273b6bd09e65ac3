"""An estimate of what a decoder's activations take on one rank, and of what moving them costs."""

from collections import Counter

import torch

from shardwise.config.batch import BatchSizes
from shardwise.config.schema import Config
from shardwise.distributed.dims import Dim, ParallelDims
from shardwise.parallel.cross_entropy import loss_tile_size
from shardwise.parallel.pretrained_mlp import mlp_tile_size
from shardwise.planning.models import Outline
from shardwise.precision.policy import Precision

_BYTES_A_LOGIT = 12
_BYTES_A_TILED_LOGIT = 8


def activation_bytes(
    outline: Outline,
    length: int,
    ranks_per_node: int,
    config: Config,
    precision: Precision,
    batch: BatchSizes,
    ranks: int,
) -> Counter[str]:
    """On the device as "activations", on the "host", and for one update "traffic", "between nodes" and "offload".

    Of the activations, "kept" last from forward to backward. The "head" and a "running" layer never meet.
    """
    if not outline.layers:
        return Counter()
    own, members = config.shardwise, config.sequence_parallel_size
    itemsize = (precision.autocast or precision.compute or torch.float32).itemsize
    tokens, in_mlp, in_head = _tokens(outline, length, config, batch.micro)
    dims = ParallelDims.of(config, ranks)
    inputs, mlp = tokens * outline.hidden * itemsize, in_mlp * 4 * outline.inner * itemsize // mlp_parts(config)
    attention = tokens * outline.attention_width * itemsize // dims.tensor
    # A norm keeps its input in fp32, its output, and what its weight's gradient needs.
    norm = tokens * outline.hidden * (4 + itemsize * (2 if outline.method == "full" else 1))
    layer = 2 * norm + attention + (0 if own.tiled_mlp else mlp)
    kept = outline.layers * (inputs if own.recompute_activations else layer)
    kept *= _in_flight(outline, config, batch)
    offloads_inputs = own.recompute_activations and config.activation_checkpointing.cpu_checkpointing
    offloaded = kept if own.offload_activations or offloads_inputs else 0
    running = layer if own.recompute_activations else layer // 2 if offloaded else 0
    running += (mlp if own.tiled_mlp else 0) + mlp // 2 + inputs  # with the gradients that pass through it
    head = 0 if own.offload_activations else norm
    head += in_head * outline.vocabulary * (_BYTES_A_TILED_LOGIT if tiles_loss(config) else _BYTES_A_LOGIT)
    if tiles_loss(config) and outline.method == "full":
        head += 4 * outline.vocabulary * outline.hidden  # its gradient adds up in fp32
    on_device = kept - offloaded + members * inputs * (members > 1)  # each rank embeds the whole sequence

    passes = (3 if own.recompute_activations else 2) * outline.layers * batch.accumulation
    logits = batch.accumulation * tokens * outline.vocabulary * itemsize * (not tiles_loss(config))
    # A tensor group sums twice in a layer, which sends twice the values. Tokens go to their experts and come back.
    traded = {
        Dim.SEQUENCE: passes * attention,
        Dim.TENSOR: passes * 4 * inputs + logits,
        Dim.EXPERT: passes * 2 * outline.experts_per_token * inputs,
    }
    traffic = 2 * batch.accumulation * inputs * (dims.pipeline > 1)
    between_nodes = traffic * (ranks > ranks_per_node)
    for dim, size in traded.items():
        group = dims.group(dim, 0)
        traffic += size * (len(group) - 1) // len(group)
        between_nodes += size * sum(rank >= ranks_per_node for rank in group) // len(group)
    return Counter(
        {
            "activations": on_device + max(running, head),
            "kept": on_device,
            "running": running,
            "head": head,
            "host": offloaded,
            "offload": 2 * offloaded * batch.accumulation,
            "traffic": traffic,
            "between nodes": between_nodes,
        }
    )


def activation_assumptions(outline: Outline, length: int, config: Config, micro: int) -> str:
    if not (outline.hidden and outline.layers):
        return "Activations are left out: the model's config gives no hidden size or number of layers."
    own, (tokens, in_mlp, in_head) = config.shardwise, _tokens(outline, length, config, micro)
    kept = "one layer at a time, and each layer's input" if own.recompute_activations else "every layer"
    logits = f", and {outline.vocabulary:,} logits" if outline.vocabulary else ""
    remarks = {
        f"Each of {config.sequence_parallel_size} ranks has {tokens:,} of them.": config.sequence_parallel_size > 1,
        f"An MLP holds {in_mlp:,} at a time.": own.tiled_mlp,
        f"The head holds {in_head:,} at a time.": tiles_loss(config) and outline.vocabulary,
    }
    return (
        f"Activations are estimated for a micro-batch of {micro} x {length:,} tokens through "
        f"{outline.layers} layers, {outline.hidden:,} wide, with MLPs of {outline.inner:,}. They count {kept}"
        f"{logits}. {''.join(f'{text} ' for text, applies in remarks.items() if applies)}"
        "Attention is assumed to keep no score matrix."
    )


def mlp_parts(config: Config) -> int:
    """Experts that are dealt out to the ranks are not split besides."""
    return config.tensor_parallel.size if config.expert_parallel.size == 1 else 1


def _in_flight(outline: Outline, config: Config, batch: BatchSizes) -> int:
    """The micro-batches that await their backward at once. Only a pipeline's last stage has a vocabulary."""
    if config.pipeline.size > 1 and config.pipeline.schedule in ("GPipe", "LoopedBFS"):
        return batch.accumulation
    return 1 if outline.vocabulary else min(config.pipeline.size, batch.accumulation)


def tiles_loss(config: Config) -> bool:
    return config.shardwise.tiled_loss or (config.sequence_parallel_size > 1 and not config.script_cuts_sequences)


def _tokens(outline: Outline, length: int, config: Config, micro: int) -> tuple[int, int, int]:
    """A rank's, and those that an MLP and the head work on at once."""
    own, tokens = config.shardwise, micro * -(-length // config.sequence_parallel_size)
    in_mlp = (own.tile_size or mlp_tile_size("cuda")) if own.tiled_mlp else tokens
    in_head = (own.tile_size or loss_tile_size(outline.vocabulary or 1, "cuda")) if tiles_loss(config) else tokens
    return tokens, min(tokens, in_mlp), min(tokens, in_head)
