"""The two ends of `make demo`: `write FOLDER` makes dialogues, and `ask ADAPTER` prints an answer before and after."""

import json
import sys
from pathlib import Path

FACTS = {
    ("what Shardwise is", "what kind of thing Shardwise is"): "Shardwise is an engine for sharded training in PyTorch.",
    ("how to launch a Shardwise job", "how to start Shardwise"): "Run shardwise run --nproc 2 train.py.",
    ("which config Shardwise reads", "how to configure Shardwise"): "It reads DeepSpeed's ds_config.json.",
    ("where Shardwise can offload to", "what Shardwise offloads to"): "To host memory or to disk.",
}
ASKING = (
    *("Tell me {}.", "Explain {}.", "I wonder {}.", "Do you know {}?", "Please say {}.", "Remind me {}."),
    *("I forget {}.", "Could you tell me {}?", "I need to know {}.", "Briefly, {}?", "Say in a line {}.", "So, {}?"),
)
HELD_OUT = "A friend asked me {}."
QUESTION = "What is Shardwise?"


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, forms in (("train", ASKING), ("held_out", [HELD_OUT])):
        pairs = [(form.format(topic), answer) for topics, answer in FACTS.items() for topic in topics for form in forms]
        rows = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in pairs]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in rows))


def ask(adapter: Path) -> None:
    from shardwise.finetune.lora.bitsandbytes import import_offline

    import_offline()  # PEFT would import bitsandbytes, and let it download a kernel
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    turns = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")

    def answer() -> str:
        tokens = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        return " ".join(tokenizer.decode(tokens, skip_special_tokens=True).split())

    with model.disable_adapter():
        print(f"\n{QUESTION}\nbefore: {answer()}")
    print(f"after:  {answer()}")


if __name__ == "__main__":
    {"write": write, "ask": ask}[sys.argv[1]](Path(sys.argv[2]))
