"""A script for MMEngine's own DeepSpeedStrategy. `test_mmengine.py` runs it under the alias."""

import torch
from regression import SHARD_ALL
from runners import LIMIT, PRECISIONS, runner_for


def train(name, stage, precision="fp32", **options):
    strategy = {"type": "DeepSpeedStrategy", "gradient_accumulation_steps": 2, "gradient_clipping": LIMIT}
    strategy |= {"zero_optimization": {"stage": stage, **SHARD_ALL}, **PRECISIONS[precision]}
    strategy["inputs_to_half"] = ["x"]
    saving = {"save_best": "mean/error", "rule": "less"}
    runner = runner_for(name, strategy, wrapper={"type": "DeepSpeedOptimWrapper"}, saving=saving, **options)
    runner.train()
    torch.save(runner.message_hub.get_scalar("val/mean/error").data[0].tolist(), f"{name}/errors{runner.rank}.pt")


train("stage1", 1)
train("stage3", 3)
train("resumed", 2, resume="stage3/epoch_1.pth")
train("fp16", 2, "fp16")
