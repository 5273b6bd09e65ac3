"""What agreement costs: on 8 real ranks, and for one rank of thousands on a simulated network."""

import itertools
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import simulated_network
import torch
import torch.distributed as dist
import transformers
from jobs import Deep
from measure import on_ranks, report

import shardwise
from shardwise.distributed.coordinator import Coordinator
from shardwise.sharding import partition

UNITS, WARM_UP, TIMED = 32, 4, 40
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}


def _engine(model: torch.nn.Module, zero: dict[str, Any], **config: Any) -> Any:
    config |= {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, **zero}}
    return shardwise.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def _step(engine: Any, ids: torch.Tensor, **inputs: torch.Tensor) -> None:
    engine.backward(engine(input_ids=ids, labels=ids, **inputs)["loss"])
    engine.step()


def real_rank(routes: str) -> None:
    """With and without agreement, in turns. Without it, all ranks must take the same route."""
    shardwise.init_distributed()
    ids, small = torch.zeros(2, 8, dtype=torch.int64), {"stage3_param_persistence_threshold": 0}
    settings = [True, False] if routes == "same" else [True]
    partition._MANY_UNITS = 2 * UNITS  # or they would be joined
    engines = {on: _engine(Deep(UNITS - 1), small, shardwise={"rank_agreement": on}) for on in settings}
    seconds: dict[bool, list[float]] = {on: [] for on in settings}
    for number, (on, engine) in itertools.product(range(WARM_UP + TIMED), engines.items()):
        if routes != "same":
            engine.module.route = random.Random(100 * number + dist.get_rank()).sample(range(UNITS - 1), 8)
        dist.barrier()
        start = time.perf_counter()
        _step(engine, ids)
        dist.barrier()
        seconds[on].append(time.perf_counter() - start)
    report([statistics.median(each[WARM_UP:]) for each in seconds.values()])


def simulated_rank(ranks: int) -> None:
    torch.set_num_threads(1)
    network = simulated_network.connect(ranks)
    with torch.device("meta"):
        config = transformers.LlamaConfig(**LLAMA_70B, num_key_value_heads=8, vocab_size=128256, use_cache=False)
        model, ids = transformers.LlamaForCausalLM(config), torch.zeros(1, 8, dtype=torch.int64)
        mask = torch.ones(1, 1, 8, 8, dtype=torch.bool)  # or transformers would look at values to make one
    start = time.thread_time()
    engine = _engine(model, {}, bf16={"enabled": True}, shardwise={"cpu_fp32_matmul": False})
    row = {"start-up, s": time.thread_time() - start}
    in_rounds: list[float] = []
    Coordinator._exchange = _timed(Coordinator._exchange, in_rounds)
    steps: list[float] = []
    for _ in range(8):
        network.reset(), in_rounds.clear()
        _timed(lambda: _step(engine, ids, attention_mask=mask), steps)()
    row |= {"host time a step, s": min(steps[3:]), "in rounds, ms": 1000 * sum(in_rounds), "rounds": len(in_rounds)}
    print(json.dumps(row | network.counts()))


def _timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        start = time.thread_time()
        result = function(*arguments)
        seconds.append(time.thread_time() - start)
        return result

    return timed


def main(parts: list[str]) -> None:
    if "real" in parts:
        agreeing, blind = on_ranks(__file__, "same", ranks=8)[0]
        print(f"8 ranks, {UNITS} units: {agreeing:.3f} s a step, {blind:.3f} s without agreement")
        print(f"each rank on a new route at every step: {on_ranks(__file__, 'new', ranks=8)[0][0]:.3f} s")
    for ranks in (8, 64, 512, 4096) if "simulated" in parts else ():
        command = [sys.executable, __file__, "--simulated", str(ranks)]
        row = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=900).stdout)
        print(f"{ranks} simulated ranks:", "; ".join(f"{name} {value:.4g}" for name, value in row.items()), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        real_rank(sys.argv[2])
    elif sys.argv[1:2] == ["--simulated"]:
        simulated_rank(int(sys.argv[2]))
    else:
        main(sys.argv[1:] or ["real", "simulated"])
