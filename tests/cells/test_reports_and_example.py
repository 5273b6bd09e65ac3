import contextlib
import io
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from ranks import run_ranks

from cells.plain import Transformer, engine_for, train
from shardwise.platforms.mindspore import runtime


def _trace(folder):
    opened = []

    class Watched(runtime.RecordFunction):
        def __init__(self, name):
            super().__init__(name)
            opened.append(name)

    runtime.RecordFunction = Watched  # MindSpore's profiler leaves these ranges out of a CPU trace
    trace = {"path": str(folder), "first_step": 2, "steps": 1}
    engine = engine_for(Transformer(), 3, wall_clock_breakdown=True, shardwise={"trace": trace})
    train(engine, steps=range(1))
    opened.clear()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        train(engine, steps=range(1))
    return opened.copy(), printed.getvalue()


def test_ranges_reach_mindspore_our_trace_and_the_breakdown(tmp_path):
    opened, printed = run_ranks(2, _trace, tmp_path)[0]
    assert {"pre_forward prefetch:blocks.1", "pre_backward unshard:blocks.0", "reduce:blocks.2", "update"} <= {*opened}
    events = json.loads((tmp_path / "rank0.json").read_text())["traceEvents"]
    ranges = sorted((event for event in events if event.get("cat") == "user_annotation"), key=lambda event: event["ts"])
    assert [event["name"] for event in ranges if not event["name"].startswith("gloo:")] == opened
    spent = re.search(r"forward ([\d.]+), backward ([\d.]+), update ([\d.]+),.*communication ([\d.]+)", printed)
    assert all(float(milliseconds) > 0 for milliseconds in spent.groups())


def _run_example(folder):
    os.chdir(folder)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_mindspore.py"), run_name="__main__")


def test_the_example_learns_the_circle(tmp_path):
    run_ranks(2, _run_example, tmp_path)
    nn = ms.nn
    model = nn.SequentialCell(nn.Dense(2, 64), nn.GELU(), nn.Dense(64, 64), nn.GELU(), nn.Dense(64, 2))
    assert ms.load_param_into_net(model, ms.load_checkpoint(str(tmp_path / "circle.ckpt"))) == ([], [])
    points = np.random.default_rng(1).normal(size=(1000, 2)).astype(np.float32)
    assert (model(ms.Tensor(points)).asnumpy().argmax(1) == (np.linalg.norm(points, axis=1) > 1)).mean() > 0.95


def test_a_torch_user_never_imports_mindspore(tmp_path):
    script = """
import sys, torch, shardwise
config = {"train_batch_size": 1, "optimizer": {"type": "SGD", "params": {"lr": 1}}, "zero_optimization": {"stage": 3}}
engine = shardwise.initialize(model=torch.nn.Linear(2, 1), config=config)[0]
engine.forward_backward(engine, torch.ones(2))
engine.step()
engine.save_checkpoint(sys.argv[1])
for name in shardwise.__all__:
    getattr(shardwise, name)
assert not [name for name in sys.modules if "mindspore" in name]
"""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=200, env=environment)
