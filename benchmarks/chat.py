"""`shardwise finetune --lora --packing` beside TRL's SFTTrainer on DeepSpeed, on 2 CPU ranks.

Both get the same tokens and labels in the same steps, the same first adapters, and AdamW at a constant rate. TRL runs
without recomputation, padded and padding-free, and the faster counts. Its own packing would change the steps, and needs
flash attention. Only training steps are timed, and one plain process scores every adapter. It needs TRL and DeepSpeed.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import peft
import torch
import transformers
from measure import on_ranks, report

from shardwise.finetune.lora.bitsandbytes import import_offline

RANKS, SEED, RATE, LORA_RANK, HELD_OUT = 2, 42, 5e-4, 16, 16
LEAST_SPEED_UP, LARGEST_LOSS_GAP = 1.3, 0.02

Dialogue = list[dict[str, str]]


def dialogues(options: argparse.Namespace) -> tuple[list[Dialogue], list[Dialogue]]:
    """To train on, and held out. The user begins a paragraph of Python's manual, and the assistant ends it."""
    paragraphs = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
    prose = sorted(text for text in paragraphs if 80 < len(text) < 500 and text[0].isupper() and text.endswith("."))
    chats = []
    for text in random.Random(0).sample(prose, HELD_OUT + options.steps * RANKS * options.batch_size):
        words = text.split()
        asked, said = " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
        chats.append([{"role": "user", "content": f"Go on: {asked}"}, {"role": "assistant", "content": said}])
    return chats[HELD_OUT:], chats[:HELD_OUT]


def labelled(tokenizer: Any, chat: Dialogue) -> dict[str, list[int]]:
    """The answer is learnt, up to the token that ends it."""
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    start = len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"])
    ids = ids[: ids.index(tokenizer.eos_token_id, start) + 1]
    return {"input_ids": ids, "labels": [-100] * start + ids[start:]}


def on_shardwise(options: argparse.Namespace, output: Path) -> float:
    """Returns the seconds of training."""
    data = output.with_suffix(".jsonl")
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in dialogues(options)[0]))
    flags = {"model": options.model, "data": data, "output": output, "nproc": RANKS, "seed": SEED, "lr": RATE}
    flags |= {"batch-size": options.batch_size, "precision": options.precision, "lora-rank": LORA_RANK}
    command = [sys.executable, "-m", "shardwise", "finetune", "--lora", "--packing"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.DEVNULL)
    return float(json.loads((output / "metrics.json").read_text())["train_seconds"])


class Timer(transformers.TrainerCallback):
    seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.seconds -= time.monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds += time.monotonic()


def on_trl(options: argparse.Namespace) -> float:
    import datasets
    import trl

    tokenizer, (chats, _) = transformers.AutoTokenizer.from_pretrained(options.model), dialogues(options)
    order = np.random.default_rng([SEED, 0]).permutation(len(chats))  # finetune's first epoch
    engine = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto", "bf16": {"enabled": "auto"}}
    settings = trl.SFTConfig(
        output_dir=options.output,
        deepspeed={**engine, "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 10**7}},
        use_cpu=True,
        bf16=options.precision == "bf16",
        gradient_checkpointing=False,
        padding_free=options.rank == "padding-free",
        max_length=None,
        per_device_train_batch_size=options.batch_size,
        train_sampling_strategy="sequential",
        max_steps=options.steps,
        optim="adamw_torch_fused",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        save_strategy="no",
        report_to="none",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    torch.manual_seed(SEED)
    lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(
        peft.get_peft_model(model, lora),
        settings,
        train_dataset=datasets.Dataset.from_list([labelled(tokenizer, chats[number]) for number in order]),
        processing_class=tokenizer,
        callbacks=[timer := Timer()],
    )
    trainer.train()
    if not type(trainer.model_wrapped).__module__.startswith("deepspeed."):
        sys.exit(f"TRL did not run on DeepSpeed, but on {type(trainer.model_wrapped)}")
    trainer.save_model()
    return timer.seconds


@torch.no_grad()
def held_out_loss(model: Any, examples: list[dict[str, list[int]]]) -> float:
    counts = [sum(label != -100 for label in example["labels"]) for example in examples]
    losses = [model(**{key: torch.tensor([row]) for key, row in example.items()}).loss for example in examples]
    return float(np.average(losses, weights=counts))


def compare(options: argparse.Namespace, folder: Path) -> bool:
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja
    seconds = {"shardwise": on_shardwise(options, folder / "shardwise")}
    for way in options.trl:
        seconds[way] = on_ranks(__file__, way, f"--output={folder / way}", *sys.argv[1:], ranks=RANKS)[0]

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    train, held_out = ([labelled(tokenizer, chat) for chat in chats] for chats in dialogues(options))
    tokens = sum(len(example["input_ids"]) for example in train)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    print(f"{options.steps} steps, {tokens:,} tokens; held-out loss before: {held_out_loss(model, held_out):.4f}")
    losses = {}
    for name, taken in seconds.items():
        adapted = peft.PeftModel.from_pretrained(model, folder / name)
        losses[name], model = held_out_loss(adapted, held_out), adapted.unload()
        label = name if name == "shardwise" else f"TRL, {name}"
        print(f"{label:18} {tokens / taken:7.0f} tokens/s  held-out loss {losses[name]:.4f}")
    best = min(options.trl, key=seconds.__getitem__)
    speed_up, gap = seconds[best] / seconds["shardwise"], losses["shardwise"] / losses[best] - 1
    print(f"{speed_up:.2f} times the tokens a second (goal: {LEAST_SPEED_UP}); loss {gap:+.2%} (goal: within 2%)")
    return speed_up >= LEAST_SPEED_UP and abs(gap) <= LARGEST_LOSS_GAP


def main() -> None:
    ways = ["padded", "padding-free"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--stage", type=int, default=1, help="DeepSpeed's")
    parser.add_argument("--trl", nargs="+", choices=ways, default=ways)
    parser.add_argument("--rank", choices=ways, help=argparse.SUPPRESS)
    parser.add_argument("--output", help=argparse.SUPPRESS)
    options = parser.parse_args()
    import_offline()  # PEFT would import it later, and let it download a kernel
    transformers.logging.disable_progress_bar()
    if options.rank:
        report(on_trl(options))
        return
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if compare(options, Path(folder)) else 1)


if __name__ == "__main__":
    main()
