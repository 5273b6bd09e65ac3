"""The job that slurm.sh runs under the alias: a Trainer script that knows nothing of its launcher."""

import os

import torch
import transformers

config = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 2}}
args = transformers.TrainingArguments(
    "out", deepspeed=config, per_device_train_batch_size=2, num_train_epochs=1, save_strategy="no", disable_tqdm=True
)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
data = [{"input_ids": row, "labels": row} for row in torch.arange(16).view(8, 2)]
trainer = transformers.Trainer(model, args, train_dataset=data)
trainer.train()
os.write(1, f"rank {args.process_index} of {args.world_size} made {trainer.state.global_step} updates\n".encode())
