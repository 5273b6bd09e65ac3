"""What it costs one rank to open the checkpoint of a very large job, and to find its own pieces in it.

The ranks are simulated and no tensor is written. Their shards come from the code that lays out a real run, and their
reports and the manifest from the code that saves one. The model has the shape of Llama 70B, at stage 3 with AdamW.

    python benchmarks/large_checkpoint.py --ranks 4096 --tensor 1
"""

import argparse
import functools
import math
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch

from shardwise.checkpoint.finding import open_checkpoint
from shardwise.checkpoint.manifest import (
    FILE_KINDS,
    MANIFEST,
    PER_ELEMENT,
    FileEntry,
    Manifest,
    OptimizerEntry,
    state_key,
    weight_key,
)
from shardwise.checkpoint.regions import Box, Region, shape_of
from shardwise.checkpoint.reports import enter_reports, make_report
from shardwise.distributed.mesh import Placement
from shardwise.sharding.layout import lay_out

HIDDEN, INNER, KEYS, VOCABULARY = 8192, 28672, 1024, 128256
# Each with the dimension that tensor parallelism splits.
LAYER = {
    "self_attn.q_proj": ((HIDDEN, HIDDEN), 0),
    "self_attn.k_proj": ((KEYS, HIDDEN), 0),
    "self_attn.v_proj": ((KEYS, HIDDEN), 0),
    "self_attn.o_proj": ((HIDDEN, HIDDEN), 1),
    "mlp.gate_proj": ((INNER, HIDDEN), 0),
    "mlp.up_proj": ((INNER, HIDDEN), 0),
    "mlp.down_proj": ((HIDDEN, INNER), 1),
    "input_layernorm": ((HIDDEN,), None),
    "post_attention_layernorm": ((HIDDEN,), None),
}
ROOT = {
    "model.embed_tokens": ((VOCABULARY, HIDDEN), 0),
    "model.norm": ((HIDDEN,), None),
    "lm_head": ((VOCABULARY, HIDDEN), 0),
}
MOMENTS = ("exp_avg", "exp_avg_sq")
STATE = {"step": {"scalar": ["float32", 1000.0]}, **dict.fromkeys(MOMENTS, PER_ELEMENT)}
SAME_ON_ALL_RANKS = ("counters", "updates", "optimizer_options", "scheduler", "data_position", "client_state")
OWN_TO_EACH_RANK = ("window", "random_python", "random_numpy", "random_torch", "random_cuda")


def regions_in(unit, rank, ranks, tensor):
    """As in a real unit, the split parameters share one flat buffer and the others another."""
    for is_split in (True, False):
        members = {name: how for name, how in unit.items() if (how[1] is not None) == is_split}
        ways = tensor if is_split else 1
        boxes = [box_of(*how, rank % ways, ways) for how in members.values()]
        shapes = [shape_of(box, shape) for box, (shape, _) in zip(boxes, members.values(), strict=True)]
        layout = lay_out(shapes, placement_for(ranks, ways), rank)
        for (name, (shape, _)), box, slot in zip(members.items(), boxes, layout.slots, strict=True):
            if (own := layout.state.within(slot)).stop > own.start:
                yield f"{name}.weight", Region(shape, own.start, own.stop, box)


def box_of(shape, dim, number, ways):
    return Box(dim, (range(number * shape[dim] // ways, (number + 1) * shape[dim] // ways),)) if ways > 1 else None


@functools.cache
def placement_for(ranks, ways):
    return Placement(tuple(range(ranks)), ranks, reshards=True).boxed([range(box, ranks, ways) for box in range(ways)])


def regions_of(rank, ranks, tensor, layers):
    in_layer = list(regions_in(LAYER, rank, ranks, tensor))
    regions = {f"model.layers.{number}.{name}": region for number in range(layers) for name, region in in_layer}
    return regions | dict(regions_in(ROOT, rank, ranks, tensor))


def keys_of(name):
    return [weight_key(name), *(state_key(name, key) for key in MOMENTS)]


def reports_of(ranks, tensor, layers):
    names = [f"{name}.weight" for name in (*ROOT, *(f"model.layers.{n}.{m}" for n in range(layers) for m in LAYER))]
    outline = {"weights": dict.fromkeys(names, "trained"), "ties": {}, "excluded": [], "groups": [names]}
    for rank in range(ranks):
        regions = regions_of(rank, ranks, tensor, layers)
        pieces = [(key, torch.float32, region) for name, region in regions.items() for key in keys_of(name)]
        size = 4 * sum(region.stop - region.start for region in regions.values())
        files = dict.fromkeys(FILE_KINDS, FileEntry(size, 2**32 - 1 - rank, 2**31 + rank))
        yield make_report(files, pieces, dict.fromkeys(regions, STATE), None if rank else outline, "now")


def write_manifest(folder, reports):
    ranks = len(reports)
    records = {key: [0] * ranks for key in SAME_ON_ALL_RANKS} | {key: list(range(ranks)) for key in OWN_TO_EACH_RANK}
    optimizer = OptimizerEntry(classes=["AdamW"], groups=[[]], state={})
    facts = {"id": "0" * 12, "saved_at": "", "writer": "a simulation", "ranks": ranks, "stage": 3, "step": 1000}
    manifest = Manifest(**facts, weights={}, ties={}, excluded=[], records=records, optimizer=optimizer)
    enter_reports(manifest, reports)
    (folder / MANIFEST).write_bytes(manifest.to_bytes())
    (folder / f"{manifest.id}-rank00000-weights.safetensors").touch()  # by which a folder is known for a checkpoint


def open_and_locate(folder, regions):
    checkpoint = open_checkpoint(folder)
    wanted = [(key, region) for name, region in regions.items() for key in keys_of(name)]
    return checkpoint, [piece for key, region in wanted for piece in checkpoint.tensor(key).locate(region)]


def seconds_and_megabytes(action):
    """Twice, since tracing is slow. Only Python's own objects are made, so it sees all of the memory."""
    start = time.process_time()
    action()
    seconds = time.process_time() - start
    tracemalloc.start()
    result = action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, f"{seconds:.2f} s of CPU, {peak / 1e6:.0f} MB at the peak"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=4096)
    parser.add_argument("--tensor", type=int, default=1, help="the tensor-parallel size that saves")
    parser.add_argument("--layers", type=int, default=80)
    options = parser.parse_args()
    ranks, layers = options.ranks, options.layers
    reports = list(reports_of(ranks, options.tensor, layers))
    print(f"every rank receives {ranks * max(map(len, reports)) / 1e6:.0f} MB of reports, and does not parse them")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        start = time.process_time()
        write_manifest(folder, reports)
        size = (folder / MANIFEST).stat().st_size
        print(f"rank 0 makes a manifest of {size / 1e6:.2f} MB in {time.process_time() - start:.1f} s of CPU")
        for tensor in dict.fromkeys([options.tensor, 1, math.gcd(8, ranks)]):
            regions = regions_of(ranks // 5, ranks, tensor, layers)
            (checkpoint, pieces), cost = seconds_and_megabytes(functools.partial(open_and_locate, folder, regions))
            parameters = sum(stored.numel for stored in checkpoint.weights.values())
            print(
                f"{parameters:,} parameters, read with tensor size {tensor}: a rank opens the checkpoint and finds "
                f"{len(pieces):,} pieces in {len({piece.file for piece in pieces})} files in {cost}"
            )


if __name__ == "__main__":
    main()
