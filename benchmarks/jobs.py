"""The models and batches that are timed. Weights are seeded and dropout is off, so that losses can be compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import transformers
from torch import nn


@dataclass(frozen=True)
class Job:
    build: Callable[[], nn.Module]
    blocks: Callable[[nn.Module], nn.ModuleList]
    """What FSDP2 is told to shard. The other engines need no such list."""
    sequences: int
    tokens: int
    classify: bool = False
    shard_small_parameters: bool = False
    """As FSDP2 always does. By default, stage 3 would leave every one of a small model's parameters whole."""

    def batch(self, step: int, rank: int, device: torch.device) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(1000 * step + rank)
        ids = torch.randint(3, 1000, (self.sequences, self.tokens), generator=generator).to(device)
        return {"input_ids": ids, "labels": ids[:, 0] % 2 if self.classify else ids}


def _roberta() -> nn.Module:
    sizes = {"vocab_size": 50265, "max_position_embeddings": 514, "type_vocab_size": 1}
    config = transformers.RobertaConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
    return transformers.RobertaForSequenceClassification(config)


def _llama(width: int, inner: int, depth: int, heads: int, vocabulary: int) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "num_attention_heads": heads}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes))


def _llama_job(sizes: tuple[int, ...], sequences: int, tokens: int, **options: bool) -> Job:
    return Job(lambda: _llama(*sizes), lambda model: model.model.layers, sequences, tokens, **options)


def _smol(*, lora: bool) -> nn.Module:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()
    if lora:
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), model)
    return model


class Deep(nn.Module):
    """At the default width, layers are so small that only the engine's own overhead is left."""

    def __init__(self, depth: int, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1000, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.route: Sequence[int] = range(depth)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        x = self.embedding(input_ids)
        for number in self.route:
            x = x + self.layers[number](x).tanh() / len(self.layers)
        return {"loss": x.float().square().mean()}


JOBS = {
    "roberta": Job(_roberta, lambda model: model.roberta.encoder.layer, 2, 64, classify=True),
    "roberta-heavy": Job(_roberta, lambda model: model.roberta.encoder.layer, 8, 128, classify=True),
    "llama": _llama_job((768, 2048, 12, 12, 16000), 2, 64),
    "smol": Job(lambda: _smol(lora=False), lambda model: model.model.layers, 1, 512),
    "smol-lora": Job(lambda: _smol(lora=True), lambda model: model.model.layers, 1, 512),
    "llama-1b": _llama_job((2048, 5632, 18, 16, 32000), 2, 1024),
    "llama-tiny": _llama_job((32, 64, 32, 2, 1000), 1, 8, shard_small_parameters=True),
    "llama-toy": _llama_job((16, 32, 2, 2, 1000), 1, 8, shard_small_parameters=True),
    "100-layers": Job(lambda: Deep(100), lambda model: model.layers, 2, 8, shard_small_parameters=True),
    "1000-layers": Job(lambda: Deep(1000), lambda model: model.layers, 2, 8, shard_small_parameters=True),
    "20-million": Job(lambda: Deep(18, 1024), lambda model: model.layers, 2, 32),
    "200-million": Job(lambda: Deep(189, 1024), lambda model: model.layers, 2, 32),
    "small": Job(lambda: Deep(4, 128), lambda model: model.layers, 2, 8, shard_small_parameters=True),
}
