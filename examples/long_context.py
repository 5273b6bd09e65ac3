"""Train a small Llama on sequences that two ranks share: shardwise run --nproc 2 examples/long_context.py [LENGTH]"""

import sys

import torch
import transformers

import shardwise

config = {
    "train_micro_batch_size_per_gpu": 1,
    "sequence_parallel_size": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2}},
    "zero_optimization": {"stage": 3},
    "shardwise": {"recompute_activations": True, "tiled_loss": True, "tiled_mlp": True, "offload_activations": True},
}
length = int(sys.argv[1]) if sys.argv[1:] else 4095
sizes = {"hidden_size": 48, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 3}
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(vocab_size=8000, max_position_embeddings=length, **sizes)
)
documents = [(torch.arange(length) + start) % 50 for start in range(12)]  # each token is the last one plus one

engine, _, loader, _ = shardwise.initialize(model=model, training_data=documents, config=config)
for tokens in loader:  # both ranks get the whole batch, and the engine cuts it
    tokens = tokens.to(engine.device)
    loss = engine(input_ids=tokens, labels=tokens).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {engine.global_steps}: loss {loss.item():.3f}")
