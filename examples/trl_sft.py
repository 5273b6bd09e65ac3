"""TRL's SFTTrainer with LoRA, on the lines of a text file. Nothing in it is Shardwise's:

shardwise run --nproc 2 --as-deepspeed examples/trl_sft.py distilbert/distilgpt2 LICENSE \
    --deepspeed examples/auto_config.json --output_dir build/sft
"""

from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

parser = HfArgumentParser(SFTConfig)
parser.add_argument("model")
parser.add_argument("text", type=Path)
args, given = parser.parse_args_into_dataclasses()
lines = Dataset.from_dict({"text": [line.strip() for line in given.text.read_text().splitlines() if line.strip()]})

lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
trainer = SFTTrainer(given.model, args, train_dataset=lines, peft_config=lora)
trainer.train()
trainer.save_model()
