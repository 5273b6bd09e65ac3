"""Trainer under the alias, `finetune` and `gpu-check`, on GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from commands import shardwise
from finetuning import SGD, job_for, stage
from gpus import IS_SIMULATED, on_gpus
from tiny_chat import dialogues, plain_loss, save_chat_model, save_dialogues

from shardwise.finetune import worker

pytestmark = pytest.mark.gpu


def _assert_one_step_of_sgd(folder, start, loss_of):
    twin = transformers.AutoModelForCausalLM.from_pretrained(start)
    loss_of(twin).backward()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), twin.state_dict()
    )


def _tokens():
    return torch.randint(3, 30, (4, 8), generator=torch.Generator().manual_seed(0))


TRAINER = """
import sys, torch, transformers

zero = {"stage": int(sys.argv[1]), "stage3_param_persistence_threshold": 0}
zero["stage3_gather_16bit_weights_on_model_save"] = True
config = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": 0, "zero_optimization": zero}
settings = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1, "save_strategy": "no"}
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=int(sys.argv[2]), deepspeed=config, report_to="none", **settings
)
model = transformers.AutoModelForCausalLM.from_pretrained("start")
data = [{"input_ids": row, "labels": row} for row in torch.load("tokens.pt")]
trainer = transformers.Trainer(model, arguments, train_dataset=data)
trainer.train()
assert trainer.model_wrapped.device.type == "cuda"
trainer.save_model()
"""


def test_trainer_under_the_alias(tmp_path):
    start, ranks = save_chat_model(tmp_path / "start"), min(2, torch.cuda.device_count())
    torch.save(_tokens(), tmp_path / "tokens.pt")
    (tmp_path / "train.py").write_text(TRAINER)
    status, output = shardwise(tmp_path, "run", "--nproc", ranks, "--as-deepspeed", "train.py", 3, 4 // ranks)
    assert status == 0, output
    _assert_one_step_of_sgd(tmp_path / "out", start, lambda model: model(_tokens(), labels=_tokens()).loss)


def test_finetune(tmp_path):
    start, chats, ranks = save_chat_model(tmp_path / "start"), dialogues(4, seed=0), min(2, torch.cuda.device_count())
    data = save_dialogues(tmp_path / "chats.jsonl", chats)
    on_gpus(ranks, worker.work, job_for(tmp_path, start, data, SGD | stage(3), nproc=ranks, batch_size=4 // ranks))
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    _assert_one_step_of_sgd(tmp_path / "out", start, lambda model: plain_loss(model, tokenizer, chats))


@pytest.mark.skipif(not IS_SIMULATED, reason="on a real GPU it is what runs these tests")
@pytest.mark.timeout(900)
def test_gpu_check_at_toy_size():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    done = subprocess.run([sys.executable, script, "--toy"], capture_output=True, text=True, timeout=880, env=env)
    assert done.returncode == 0 and "(goal 0.5)" in done.stdout, done.stdout + done.stderr
