"""Trainer, on the lines of a text file. Nothing in it is Shardwise's:

shardwise run --nproc 2 --as-deepspeed examples/hf_trainer.py distilbert/distilgpt2 LICENSE \
    --deepspeed examples/auto_config.json --bf16 --output_dir build/trainer
"""

from pathlib import Path

import transformers

parser = transformers.HfArgumentParser(transformers.TrainingArguments)
parser.add_argument("model")
parser.add_argument("text", type=Path)
# The arguments come first, so that at stage 3 the model is loaded into shards.
args, given = parser.parse_args_into_dataclasses()
model = transformers.AutoModelForCausalLM.from_pretrained(given.model)
tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
tokenizer.pad_token = tokenizer.eos_token
lines = [tokenizer(line.strip(), truncation=True) for line in given.text.read_text().splitlines() if line.strip()]

collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = transformers.Trainer(model, args, collator, train_dataset=lines)
trainer.train()
trainer.save_model()
