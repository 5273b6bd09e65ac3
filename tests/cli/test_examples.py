import json
import os
import runpy
import sys
from pathlib import Path

import torch
from ranks import run_ranks
from torch import nn

EXAMPLES = Path(__file__).parents[2] / "examples"


def _run_in(folder):
    os.chdir(folder)
    runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")


def test_the_example_learns_the_circle(tmp_path):
    run_ranks(2, _run_in, tmp_path)
    model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2))
    model.load_state_dict(torch.load(tmp_path / "circle.pt"))
    points = torch.randn(1000, 2, generator=torch.Generator().manual_seed(1))
    assert (model(points).argmax(1) == (points.norm(dim=1) > 1)).float().mean() > 0.95


def _long_context():
    sys.argv = ["long_context.py", "51"]
    return runpy.run_path(str(EXAMPLES / "long_context.py"), run_name="__main__")["loss"].item()


def test_the_long_context_example_learns_to_count():
    first, second = run_ranks(2, _long_context)
    assert first == second < 5  # it starts near 9


def test_the_demo_holds_out_text_that_it_does_not_train_on(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["demo_data.py", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "demo_data.py"))
    train, held_out = (
        {json.loads(line)["text"] for line in (tmp_path / name).read_text().splitlines()}
        for name in ("train.jsonl", "held_out.jsonl")
    )
    assert (len(train), len(held_out), train & held_out) == (128, 32, set())
