"""Train a small Mixtral whose experts two ranks share: shardwise run --nproc 2 examples/expert_parallel.py"""

import torch
import transformers

import shardwise

config = {
    "train_micro_batch_size_per_gpu": 2,
    "expert_parallel": {"enabled": True, "autoep_size": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2}},
    "zero_optimization": {"stage": 2},
}
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8}
torch.manual_seed(0)
model = transformers.MixtralForCausalLM(
    transformers.MixtralConfig(vocab_size=100, num_local_experts=8, output_router_logits=True, **sizes)
)
documents = [(torch.arange(32) + start) % 50 for start in range(64)]  # each token is the last one plus one

engine, _, loader, _ = shardwise.initialize(model=model, training_data=documents, config=config)
for tokens in loader:  # each rank has its own batch, and four of each layer's eight experts
    tokens = tokens.to(engine.device)
    loss = engine(input_ids=tokens, labels=tokens).loss  # with the loss that balances the experts
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {engine.global_steps}: loss {loss.item():.3f}")
