"""An ordinary Trainer script, for DeepSpeed and Shardwise alike. It makes one run for each entry of a JSON file."""

import json
import sys
from pathlib import Path

import torch
import transformers

model_folder, runs = sys.argv[1:]
tokens = torch.randint(3, 32, (24, 8), generator=torch.Generator().manual_seed(0))
data = [{"input_ids": row, "labels": row} for row in tokens]
for settings in json.loads(Path(runs).read_text()):
    args = transformers.TrainingArguments(**settings, report_to="none", disable_tqdm=True, dataloader_pin_memory=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    trainer = transformers.Trainer(model, args, train_dataset=data)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    if args.process_index == 0:
        facts = {"engine": type(trainer.model_wrapped).__module__, "updates": trainer.model_wrapped.global_steps}
        Path(args.output_dir, "facts.json").write_text(json.dumps(facts))
