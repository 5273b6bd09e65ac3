"""A Llama of 52M parameters, whose layers two ranks split.

torchrun --nproc-per-node 2 benchmarks/axes/tensor.py --engine shardwise
"""

import argparse
import importlib
import json
import resource
import statistics
import time

import torch
import torch.distributed as dist
import transformers

WARM_UP = 2


def build(*, tiny: bool) -> transformers.LlamaForCausalLM:
    width, inner, depth, vocabulary = (32, 64, 2, 1000) if tiny else (512, 1792, 10, 16000)
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "vocab_size": vocabulary}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes, **heads))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["shardwise", "deepspeed"], required=True)
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--steps", type=int, default=6, help="timed steps")
    parser.add_argument("--tokens", type=int, default=64, help="in each of the two sequences")
    parser.add_argument("--tiny", action="store_true", help="a smoke run")
    options = parser.parse_args()

    library = importlib.import_module(options.engine)
    library.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
    # DeepSpeed's default buckets are far larger than this model, and would count against it. Both split the embedding.
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 5_000_000)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "zero_optimization": {"stage": options.stage, **buckets},
        "tensor_parallel": {"autotp_size": 2, "vocab_parallel_embedding": True},
        "steps_per_print": 1000,
    }
    engine = library.initialize(model=build(tiny=options.tiny), config=config)[0]

    seconds = []
    for step in range(WARM_UP + options.steps):
        generator = torch.Generator().manual_seed(1000 * step + dist.get_rank() // 2)
        tokens = torch.randint(3, 1000, (2, options.tokens), generator=generator).to(engine.device)
        dist.barrier()
        start = time.perf_counter()
        engine.backward(loss := engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
        last = loss.item()
        dist.barrier()
        seconds.append(time.perf_counter() - start)

    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, device=engine.device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps({"step_seconds": statistics.median(seconds[WARM_UP:]), "peak_mib": peak.item(), "loss": last}))
    dist.barrier()


if __name__ == "__main__":
    main()
