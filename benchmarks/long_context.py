"""The longest sequence that fits a memory cap on each of 2 CPU ranks, and a step's time at one length.

All run stage 3 with recomputation, in fp32. `plain` gives each rank a sequence of its own. The other two split one
sequence between the ranks, and tile the loss and the MLPs alike.
"""

import argparse
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from measure import memory, on_ranks, report, reset_peak_memory
from torch import nn

import shardwise

Step = Callable[[torch.Tensor], float]
MIB = 1 << 20


def build(options: argparse.Namespace) -> transformers.LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": options.hidden, "intermediate_size": 4 * options.hidden, "vocab_size": options.vocabulary}
    sizes |= {"num_hidden_layers": options.layers, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=1 << 20, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    model.activation_checkpointing_enable({"use_reentrant": False})
    return model.train()


def start(library: Any, model: nn.Module, settings: dict[str, Any], **arguments: Any) -> Any:
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "zero_optimization": {"stage": 3}}
    config["zero_optimization"] |= settings.pop("zero_optimization", {})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    return library.initialize(model=model, optimizer=optimizer, config=config | settings, **arguments)[0]


def shardwise_step(options: argparse.Namespace, settings: dict[str, Any]) -> Step:
    engine = start(shardwise, build(options), settings)

    def step(tokens: torch.Tensor) -> float:
        engine.backward(loss := engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
        return loss.item()

    return step


def deepspeed_step(options: argparse.Namespace) -> Step:
    import deepspeed
    from deepspeed.runtime.sequence_parallel import ulysses_sp

    deepspeed.init_distributed("gloo")
    model = build(options)
    mpu = ulysses_sp.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, 1)

    def tiles(hidden: torch.Tensor) -> int:
        return math.ceil(hidden.shape[1] / options.tile)

    def tiled_mlp(mlp: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda x: ulysses_sp.TiledMLP.apply(type(mlp).forward, mlp, x, tiles(x), list(mlp.parameters()))

    def share_of_loss(tokens: torch.Tensor, positions: torch.Tensor, labels: torch.Tensor, count: int) -> torch.Tensor:
        def of_tile(model: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return nn.functional.cross_entropy(model.lm_head(x), y, reduction="sum") / count

        hidden, weights = model.model(tokens, position_ids=positions).last_hidden_state, [model.lm_head.weight]
        return ulysses_sp.TiledFusedLogitsLoss.apply(
            of_tile, model, hidden, labels, None, tiles(hidden), weights, "sum"
        )

    for layer in model.model.layers:
        layer.mlp.forward = tiled_mlp(layer.mlp)
    model.forward = share_of_loss
    # Its default buckets are far larger than this model, and would count against it.
    buckets = dict.fromkeys(["reduce_bucket_size", "stage3_prefetch_bucket_size"], options.hidden**2)
    engine = start(deepspeed, model, {"zero_optimization": buckets, "zero_allow_untested_optimizer": True}, mpu=mpu)

    def step(tokens: torch.Tensor) -> float:
        whole = tokens, torch.arange(tokens.shape[1])[None], nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
        engine.backward(loss := engine(*(part.chunk(2, 1)[dist.get_rank()] for part in whole), tokens.shape[1] - 1))
        engine.step()
        dist.all_reduce(total := loss.detach().clone())
        return total.item()

    return step


def longest(peak_at: Callable[[int], int], cap: int, ceiling: int) -> dict[int, int]:
    """The peaks at the lengths tried. The longest under the cap is within 5% of one over it, or is the ceiling."""
    peaks, length = {}, 256
    while True:
        peaks[length] = peak_at(length)
        fits = max((tried for tried, peak in peaks.items() if peak <= cap), default=0)
        fails = min((tried for tried, peak in peaks.items() if peak > cap), default=None)
        if fits >= ceiling or (fails and fails - fits <= max(32, fits // 20)):
            return peaks
        length = min(ceiling, 2 * fits) if fails is None else (fits + fails) // 32 * 16


def rank_main(engine: str, what: str, arguments: str) -> None:
    options = argparse.Namespace(**json.loads(arguments))
    tiled = {"tiled_loss": True, "tiled_mlp": True, "tile_size": options.tile}
    split = {"sequence_parallel_size": 2, "shardwise": tiled} if engine == "shardwise" else {}
    step = deepspeed_step(options) if engine == "deepspeed" else shardwise_step(options, split)

    def tokens(length: int) -> torch.Tensor:
        return torch.randint(options.vocabulary, (1, length), generator=torch.Generator().manual_seed(length))

    def peak_at(length: int) -> int:
        reset_peak_memory()
        step(tokens(length))
        dist.all_reduce(peak := torch.tensor(memory("VmHWM")), dist.ReduceOp.MAX)
        return int(peak)

    step(tokens(64))  # makes the optimizer's state
    if what == "memory":
        report(longest(peak_at, options.cap * MIB, options.ceiling))
        return
    seconds = []
    for _ in range(options.steps):
        dist.barrier()
        started = time.perf_counter()
        loss = step(tokens(options.length))
        seconds.append(time.perf_counter() - started)
    report([statistics.median(seconds), loss])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["plain", "deepspeed", "shardwise"])
    parser.add_argument("--only", choices=["memory", "time"])
    numbers = {
        "cap": (1150, "MiB of resident memory for each rank, libraries included"),
        "ceiling": (16384, "the longest sequence to try"),
        "length": (4096, "tokens in a timed step"),
        "steps": (3, "timed steps"),
        "vocabulary": (50257, "by default GPT-2's"),
        "hidden": (256, "the model's width"),
        "layers": (2, "its depth"),
        "tile": (512, "tokens in a tile"),
    }
    for name, (default, meaning) in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=meaning)
    options = parser.parse_args()
    arguments = json.dumps(vars(options))
    os.environ["DS_ACCELERATOR"] = "cpu"
    for engine in [name for name in options.engines if name != "plain" and options.only != "memory"]:
        seconds, loss = max(on_ranks(__file__, engine, "time", arguments))
        print(f"{engine:10}{seconds:7.2f} s a step of {options.length:,} tokens, last loss {loss:.5f}", flush=True)
    # glibc then returns every tensor to the system when it is freed, so that one length does not count for the next.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for engine in options.engines if options.only != "time" else ():
        tried = on_ranks(__file__, engine, "memory", arguments, timeout=7200)[0]
        peaks = dict(sorted((int(length), peak / MIB) for length, peak in tried.items()))
        fits = max((length for length, peak in peaks.items() if peak <= options.cap), default=0)
        bound = " or more" if fits == options.ceiling else ""
        print(f"{engine:10}{fits:7,}{bound} tokens fit {options.cap:,} MiB. Peaks:", end=" ")
        print(", ".join(f"{peak:.0f} at {length:,}" for length, peak in peaks.items()), flush=True)


if __name__ == "__main__":
    rank_main(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else main()
