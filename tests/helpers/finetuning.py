"""Run `shardwise finetune` on forked ranks, and read what it wrote."""

import json
import os
import signal
import tempfile
from pathlib import Path

import torch
import transformers
from ranks import run_ranks

from shardwise.finetune import worker
from shardwise.finetune.job import Options
from shardwise.finetune.prepare import prepare

SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}, "gradient_clipping": 0}


def stage(number):
    return {"zero_optimization": {"stage": number, "stage3_param_persistence_threshold": 0}}


def job_for(folder, model, data, config=None, output="out", **flags):
    scratch = Path(tempfile.mkdtemp(dir=folder))
    if config is not None:
        (scratch / "ds.json").write_text(json.dumps(config))
        flags["config"] = str(scratch / "ds.json")
    flags["eval_data"] = _paths(flags.get("eval_data", []))
    return prepare(Options(str(model), _paths(data), folder / output, **flags), scratch)


def _paths(given):
    return tuple(map(str, given if isinstance(given, list) else [given]))


def finetune(*args, signal_at=None, never_whole=False, **flags):
    """Returns the training examples of each step, over all ranks."""
    job = job_for(*args, **flags)
    steps = {}
    for seen in run_ranks(job.nproc, _work, job, signal_at, never_whole):
        for step, examples in seen:
            steps.setdefault(step, []).extend(examples)
    return [examples for _, examples in sorted(steps.items())]


def _work(job, signal_at, never_whole=False):
    """`signal_at` is a step, and whether the model is training. Only the last rank gets the signal."""
    seen, score = [], worker.Loop._score

    def watched(loop, store, share):
        engine = loop._engine
        if engine.training:
            seen.append((engine.global_steps, share))
        if (engine.global_steps, engine.training) == signal_at and engine.global_rank == job.nproc - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return score(loop, store, share)

    worker.Loop._score = watched
    if never_whole:
        transformers.PreTrainedModel.from_pretrained = None
    assert worker.work(job) == (signal_at is None)
    return seen


def load(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def assert_same_weights(model, expected, atol=1e-5):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=atol, rtol=0)


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())
