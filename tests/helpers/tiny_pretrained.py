"""Tiny transformers models, with a tokenizer, saved as a user would find them."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{number}" for number in range(29)]
VOCABULARY = {word: number for number, word in enumerate(["<unk>", "<end>", "<pad>", *WORDS])}
_SMALL = {"vocab_size": len(VOCABULARY), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_SMALL |= {"max_position_embeddings": 24, "bos_token_id": 1, "eos_token_id": 1}


def save_pretrained(folder, kind, dropout=0.0, **settings):
    torch.manual_seed(0)
    settings = _SMALL | settings
    if kind == "gpt2":
        config = transformers.GPT2Config(**settings, resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout)
        model = transformers.GPT2LMHeadModel(config)
    elif kind == "mixtral":
        settings |= {"intermediate_size": 8, "num_key_value_heads": 1, "num_local_experts": 3}
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings))
    elif kind == "neox":  # its head is stored under another name
        model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**settings, intermediate_size=8))
    else:
        settings |= {"intermediate_size": 19, "hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        build = transformers.BertForSequenceClassification if "id2label" in settings else transformers.BertModel
        model = build(transformers.BertConfig(**settings, pad_token_id=2))
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel(VOCABULARY, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    padding = {"pad_token": "<pad>"} if kind == "bert" else {}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", eos_token="<end>", **padding
    )
    tokenizer.save_pretrained(folder)
    return folder


def sentences(count, seed):
    """Of 1 to 9 words."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, 9))) for _ in range(count)]
