"""The chat template that --chat-template names."""

import os
from pathlib import Path

import transformers

from shardwise.errors import ConfigError
from shardwise.finetune.libraries import failing_as

_BUILT_IN = {
    "plain": (
        "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
        "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
        "{{ 'Assistant:\n' if add_generation_prompt }}"
    ),
    "chatml": (
        "{{ bos_token or '' }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    ),
}
CHOICES = f"{', '.join(_BUILT_IN)}, a Jinja file, or a chat model to take it from"


def template_named(name: str) -> str | dict[str, str]:
    """A model may have several, by name."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    path = Path(os.path.expanduser(name))
    if path.is_file():
        with failing_as(f"cannot read {path}"):
            return path.read_text(encoding="utf-8-sig")
    if not path.is_dir() and (name.count("/") != 1 or path.suffix in (".jinja", ".j2", ".txt")):
        raise ConfigError(f"there is no chat template {name}; --chat-template takes {CHOICES}")
    with failing_as(f"cannot load the tokenizer of {name}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(str(path), trust_remote_code=False)
    if not tokenizer.chat_template:
        raise ConfigError(f"{name} has no chat template")
    template: str | dict[str, str] = tokenizer.chat_template
    return template
