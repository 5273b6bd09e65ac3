"""Tiny chat models, dialogues for them, and their loss in plain transformers."""

import json

import torch
import transformers
from tiny_pretrained import VOCABULARY, save_pretrained, sentences

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <done> {% endfor %}"
    "{{ '<assistant> ' if add_generation_prompt }}"
)
_MARKERS = ["<system>", "<user>", "<assistant>", "<done>"]
_SIZES = {"vocab_size": len(VOCABULARY) + len(_MARKERS), "hidden_size": 32, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 96, "bos_token_id": 1, "eos_token_id": 1}
_SIZES |= {"pad_token_id": None, "initializer_range": 0.1}


def save_chat_model(folder, kind="llama", template=TEMPLATE, dtype=torch.float32, **settings):
    save_pretrained(folder, "gpt2")  # for its tokenizer
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(_MARKERS, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    if kind == "gpt2":
        settings |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        settings |= {"intermediate_size": 64, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, **_SIZES | settings)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    return folder


def dialogues(count, seed):
    """Of one or two exchanges. Every third has a system prompt."""
    texts = iter(sentences(5 * count, seed))
    roles = [["system"] * (number % 3 == 0) + ["user", "assistant"] * (1 + number % 2) for number in range(count)]
    return [[{"role": role, "content": next(texts)} for role in turns] for turns in roles]


def save_dialogues(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


def labelled(tokenizer, messages):
    def ids(turns, **options):
        return tokenizer.apply_chat_template(turns, **options)["input_ids"]

    tokens = torch.tensor(ids(messages))
    labels = torch.full_like(tokens, -100)
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight") != 0:
            answer = slice(len(ids(messages[:index], add_generation_prompt=True)), len(ids(messages[: index + 1])))
            labels[answer] = tokens[answer]
    return tokens, labels


def plain_loss(model, tokenizer, chats, **options):
    tokens, labels = zip(*(labelled(tokenizer, messages) for messages in chats), strict=True)

    def padded(rows, filler):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)

    mask = padded([torch.ones_like(row) for row in tokens], 0)
    return model(input_ids=padded(tokens, 0), attention_mask=mask, labels=padded(labels, -100), **options).loss


def train_plainly(model, tokenizer, chats, steps, **options):
    """Returns each step's loss."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for examples in steps:
        optimizer.zero_grad()
        loss = plain_loss(model, tokenizer, [chats[example] for example in examples], **options)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
