"""A Trainer script with Ulysses sequence parallelism on two ranks, for DeepSpeed and Shardwise alike."""

import json
import sys
from pathlib import Path

import deepspeed
import torch
import transformers
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig

model_folder, settings = sys.argv[1], json.loads(sys.argv[2])
deepspeed.init_distributed("gloo")
tokens, places = torch.randint(3, 32, (12, 8), generator=torch.Generator().manual_seed(0)), torch.arange(8)
data = [
    {"input_ids": row, "labels": row.masked_fill(places < n % 7, -100), "position_ids": places}
    for n, row in enumerate(tokens)
]
handler = DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
parallelism = ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)
args = transformers.TrainingArguments(**settings, parallelism_config=parallelism, report_to="none", disable_tqdm=True)
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(model_folder), args, train_dataset=data
)
trainer.train()
trainer.save_model()
if args.process_index == 0:
    facts = {"engine": type(trainer.model_wrapped).__module__, "updates": trainer.model_wrapped.global_steps}
    Path(args.output_dir, "facts.json").write_text(json.dumps(facts))
