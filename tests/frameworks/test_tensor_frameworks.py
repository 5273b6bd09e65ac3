"""Trainer and Accelerate need only the config's key for tensor parallelism."""

import json
from pathlib import Path

import pytest
import torch
from jobs import run_job
from long_sequences import decoder
from safetensors.torch import load_file

SCRIPT = Path(__file__).with_name("tensor_script.py")
AUTO = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]


def _train(folder, front_end, stage, nproc):
    (model := decoder("Qwen3", 6, 3)).save_pretrained(folder / "model")
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    config = {**dict.fromkeys(AUTO, "auto"), "gradient_clipping": 0, "zero_optimization": zero}
    config["tensor_parallel"] = {"autotp_size": 2}
    # One update from all the data, so that its order does not matter. SGD without clipping shows the gradients' scale.
    settings = {"output_dir": "out", "deepspeed": config, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8 // nproc, "num_train_epochs": 1}
    run_job(folder, SCRIPT, front_end, "model", json.dumps(settings), nproc=nproc)
    tokens, places = torch.randint(3, 32, (16, 8), generator=torch.Generator().manual_seed(0)), torch.arange(8)
    labels = tokens.masked_fill(places < torch.arange(16)[:, None] % 7, -100)
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.1), 16 if front_end == "trainer" else 2
    for batch, targets in zip(tokens.split(rows), labels.split(rows), strict=True):
        model(batch, labels=targets).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(("front_end", "stage", "nproc"), [("trainer", 2, 4), ("trainer", 3, 2), ("accelerate", 1, 2)])
def test_it_gives_the_weights_of_one_process(tmp_path, front_end, stage, nproc):
    expected = _train(tmp_path, front_end, stage, nproc).state_dict()
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), dict(expected), rtol=0, atol=2e-5)
