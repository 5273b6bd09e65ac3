"""Train a small Llama whose layers two ranks split: shardwise run --nproc 2 examples/tensor_parallel.py"""

import torch
import transformers

import shardwise

config = {
    "train_micro_batch_size_per_gpu": 2,
    "tensor_parallel": {"autotp_size": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2}},
    "zero_optimization": {"stage": 1},
}
sizes = {"hidden_size": 48, "intermediate_size": 128, "num_hidden_layers": 2}
heads = {"num_attention_heads": 6, "num_key_value_heads": 3}  # one rank gets two key-value heads, and the other one
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes, **heads))
documents = [(torch.arange(32) + start) % 50 for start in range(40)]  # each token is the last one plus one

engine, _, loader, _ = shardwise.initialize(model=model, training_data=documents, config=config)
for tokens in loader:  # both ranks of a group get the same batch
    tokens = tokens.to(engine.device)
    loss = engine(input_ids=tokens, labels=tokens).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {engine.global_steps}: loss {loss.item():.3f}")

counted = model.generate(torch.tensor([[7, 8, 9]], device=engine.device), max_new_tokens=5)  # on all ranks
if engine.global_rank == 0:
    print(counted[0].tolist())
