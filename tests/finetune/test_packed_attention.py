"""Attention a document at a time gives the loss and gradients of unpacked documents."""

import torch
import transformers
from ranks import run_ranks

from shardwise.finetune.batches import packed, padded
from shardwise.finetune.data.tokens import Document
from shardwise.finetune.packed_attention import attend_by_document

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}


def _gradients(model, batch):
    logits = model(**batch.inputs, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def _compare():
    torch.manual_seed(0)
    documents = [Document(torch.randint(50, (n,)).tolist(), [True] * n) for n in (40, 3, 50, 33, 35, 9, 2)]
    kinds = {"llama": {}, "mistral": {"sliding_window": 7}}
    configs = [transformers.AutoConfig.for_model(kind, **SIZES, **settings) for kind, settings in kinds.items()]
    models = [transformers.AutoModelForCausalLM.from_config(config) for config in configs]
    expected = [_gradients(model, padded(documents, 0)) for model in models]
    lengths, attention = [], torch.nn.functional.scaled_dot_product_attention

    def watched(query, *args, **kwargs):
        lengths.append(query.shape[2])
        return attention(query, *args, **kwargs)

    torch.nn.functional.scaled_dot_product_attention = watched
    attend_by_document()
    for model, unpacked in zip(models, expected, strict=True):
        for rows in ([documents], [documents[:4], documents[4:]]):
            torch.testing.assert_close(_gradients(model, packed(rows, 0)), unpacked)
        model.activation_checkpointing_enable({"use_reentrant": False})
        torch.testing.assert_close(_gradients(model.train(), packed([documents], 0)), unpacked)
    assert max(lengths) == 53  # the document of 3 tokens joins the next


def test_packed_rows_match_documents_on_their_own():
    run_ranks(1, _compare)
