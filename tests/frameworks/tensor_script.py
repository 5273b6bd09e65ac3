"""A Trainer script and an Accelerate loop, with whatever tensor parallelism the config asks for."""

import json
import sys

import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin

front_end, model_folder, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
tokens, places = torch.randint(3, 32, (16, 8), generator=torch.Generator().manual_seed(0)), torch.arange(8)
data = [{"input_ids": row, "labels": row.masked_fill(places < n % 7, -100)} for n, row in enumerate(tokens)]

if front_end == "trainer":
    args = transformers.TrainingArguments(**settings, report_to="none", disable_tqdm=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    trainer = transformers.Trainer(model, args, train_dataset=data)
    trainer.train()
    trainer.save_model()
else:
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=settings["deepspeed"]))
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.1), torch.utils.data.DataLoader(data, batch_size=2)
    engine, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        accelerator.backward(engine(**batch).loss)
        optimizer.step()
    state = accelerator.get_state_dict(engine)
    if accelerator.is_main_process:
        model.save_pretrained(settings["output_dir"], state_dict=state)
