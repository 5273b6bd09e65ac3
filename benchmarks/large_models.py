"""Peak memory of the fullest rank, as a share of the fp32 model: while building it, and while training from disk."""

import sys
import tempfile
from pathlib import Path

import torch
from measure import memory, on_ranks, report, reset_peak_memory
from safetensors.torch import save_file
from torch import nn

import shardwise

WIDTH = 2048
LAYER_BYTES = 4 * WIDTH**2


def build(depth: int, width: int = WIDTH) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))


def train(model: nn.Module, width: int, zero: dict[str, object], steps: int, weights: str | None = None) -> None:
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}, "zero_optimization": zero}
    engine = shardwise.initialize(model=model, config=config, weights=weights)[0]
    for _ in range(steps):
        engine.backward(engine(torch.ones(width)).square().mean())
        engine.step()


def rank_main(way: str, depth: str, folder: str) -> None:
    disk = {"device": "nvme", "nvme_path": folder}
    zero = {"stage": 3, **({"offload_optimizer": disk, "offload_param": disk} if way == "disk" else {})}
    train(build(2, 8), 8, zero, steps=1)  # loads the code and the kernels
    reset_peak_memory()
    baseline = memory("VmRSS")
    with shardwise.zero.Init() if way == "zero.Init" else torch.device("cpu" if way == "plain" else "meta"):
        model = build(int(depth))
    weights = None if way in ("plain", "zero.Init", "meta") else f"{folder}/model.safetensors"
    train(model, WIDTH, zero, steps=3 if way in ("memory", "disk") else 0, weights=weights)
    report(memory("VmHWM") - baseline)


def main() -> None:
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as folder:  # /tmp may be memory
        save_file(build(96).state_dict(), f"{folder}/model.safetensors")
        print(f"Building {64 * LAYER_BYTES / 2**20:.0f} MiB at stage 3 on 4 ranks")
        for way in ("plain", "zero.Init", "meta", "safetensors"):
            print(
                f"{way:14}{max(on_ranks(__file__, way, '64', folder, ranks=4)) / (64 * LAYER_BYTES):6.2f} of the model"
            )
        print("Training with AdamW at stage 3 on 2 ranks")
        for depth in (24, 96):
            for way in ("memory", "disk"):
                peak = max(on_ranks(__file__, way, str(depth), folder))
                print(f"{depth * LAYER_BYTES / 2**20:5.0f} MiB of weights, state in {way:7}{peak / 2**20:6.0f} MiB")


if __name__ == "__main__":
    rank_main(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else main()
