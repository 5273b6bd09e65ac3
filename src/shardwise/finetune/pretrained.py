"""Find a transformers model and its tokenizer, and fit them to the task, without loading weights."""

import hashlib
import inspect
import json
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from shardwise.errors import ConfigError
from shardwise.finetune.chat.choice import CHOICES, template_named
from shardwise.finetune.chat.template import ChatTemplate
from shardwise.finetune.libraries import failing_as

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_USUAL_MAX_LENGTH = 512
_USUAL_DIALOGUE_LENGTH = 1024
_GENERATION_CONFIG = "generation_config.json"
_SAMPLES = 64


def model_class(classes: list[str] | None) -> Any:
    return transformers.AutoModelForSequenceClassification if classes else transformers.AutoModelForCausalLM


def empty_model(config: Any, classes: list[str] | None) -> Any:
    with torch.device("meta"):
        return model_class(classes).from_config(config, dtype=torch.float32)


def padding_side(config: Any) -> str:
    """XLNet classifies from the last position, even if it is padding. Most others count positions from the left."""
    return "left" if getattr(config, "summary_type", None) == "last" else "right"


def _sees_ahead(config: Any) -> bool:
    """transformers builds these as causal models, which then read the word that they are to predict."""
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.model_type == "bert-generation":
        return not getattr(config, "is_decoder", False)
    text = config.get_text_config()
    return (
        getattr(text, "attn_type", None) == "bi"
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or getattr(text, "is_causal", None) is False
    )


def _sample_digest(files: Iterable[str]) -> str:
    """Tells one model's weights from another's, and reads only a little of them."""
    digest = hashlib.sha256()
    for name in sorted(files):
        size = Path(name).stat().st_size
        with open(name, "rb") as file:
            for place in range(_SAMPLES):
                file.seek(size * place // _SAMPLES)
                digest.update(file.read(4096))
    return digest.hexdigest()


class Pretrained:
    def __init__(self, name: str, classes: list[str] | None) -> None:
        self._name = name
        self._template: ChatTemplate | None = None
        if Path(name).is_dir():
            if not (Path(name) / "config.json").is_file():
                is_adapter = (Path(name) / "adapter_config.json").is_file()
                advice = ": it holds an adapter, where --merge writes a whole model" if is_adapter else ""
                raise ConfigError(f"the model folder {name} has no config.json{advice}")
        elif Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise ConfigError(f"there is no model folder {name}")
        with self._loading("the model"):
            self._config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        self._check_task(classes)
        with self._loading("the tokenizer of"):
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._text_config = self._config.get_text_config()
        self._fit_tokenizer()
        stored_as = self._config.architectures or []
        self.new_head = bool(classes) and not any(name.endswith("SequenceClassification") for name in stored_as)
        self.classes = self._fit_head(classes) if classes else None
        self.vocabulary_digest = hashlib.sha256(repr(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()
        self.hidden_size: int = getattr(self._text_config, "hidden_size", 1024)
        self.stored_dtype = str(self._config.dtype).removeprefix("torch.")
        with self._loading("the model"):
            self.outline = empty_model(self._config, classes)

    def chat_template(self, asked: str | None) -> ChatTemplate:
        """The one asked for replaces the tokenizer's own, also in the output."""
        if asked:
            self.tokenizer.chat_template = template_named(asked)
        if not self.tokenizer.chat_template:
            raise ConfigError(
                f"{self._name} has no chat template to write dialogues with; give --chat-template {CHOICES}"
            )
        stops = self._generation_settings().get("eos_token_id", getattr(self._text_config, "eos_token_id", None))
        stops = [self.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
        self._template = ChatTemplate(self.tokenizer, [stop for stop in stops if stop is not None])
        return self._template

    def aux_loss_weight(self, asked: float | None) -> float:
        """By default the model's own for dialogues, and none for plain text."""
        config = self._text_config
        own = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", None))
        has_experts = any(
            getattr(config, name, None) for name in ("num_local_experts", "num_experts", "moe_num_experts")
        )
        can_balance = has_experts and own is not None and not self.classes
        if asked and not can_balance:
            raise ConfigError(
                "--aux-loss-weight is for language modelling with a mixture of experts that has such a loss"
            )
        if asked is not None:
            return asked
        return float(own or 0) if can_balance and self._template else 0.0

    def check_can_pack(self) -> None:
        """The ranks go on to try it, with the weights."""
        if "position_ids" not in inspect.signature(self.outline.forward).parameters:
            raise ConfigError(
                f"{self._name} takes no positions, so it cannot tell documents apart; leave out --packing"
            )

    def max_length(self, asked: int | None, *, pair: bool) -> int:
        positions = getattr(self._text_config, "max_position_embeddings", None) or -1
        limit = min(self.tokenizer.model_max_length, positions if positions > 0 else float("inf"))
        least = self.tokenizer.num_special_tokens_to_add(pair) + 2
        if asked and asked > limit:
            raise ConfigError(f"--max-length is {asked}, but {self._name} takes at most {limit} tokens")
        if asked and asked < least:
            raise ConfigError(f"--max-length is {asked}, which leaves no room for text; it must be {least} or more")
        return asked or int(min(limit, _USUAL_DIALOGUE_LENGTH if self._template else _USUAL_MAX_LENGTH))

    def fetch_weights(self) -> tuple[Path, str]:
        """The folder that holds them, and a digest. They are downloaded here, so that ranks need no network."""
        with self._loading("the weights of"):
            for name in _WEIGHT_FILES:
                if found := cached_file(self._name, name, _raise_exceptions_for_missing_entries=False):
                    files = get_checkpoint_shard_files(self._name, found)[0] if name.endswith(".json") else [found]
                    return Path(found).parent.absolute(), _sample_digest(files)
        raise ConfigError(f"{self._name} has no weights: neither model.safetensors nor pytorch_model.bin")

    def save_all_but_weights(self, folder: Path, dtype: str) -> None:
        self.outline.config.dtype = getattr(torch, dtype)
        self.outline.config.architectures = [type(self.outline).__name__]
        self.outline.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self._template:  # or generation would run on past the end of the turn that was learnt
            settings = self._generation_settings() | {
                "eos_token_id": self._template.stop_ids,
                "_from_model_config": False,
            }
            (folder / _GENERATION_CONFIG).write_text(json.dumps(settings, indent=2))
        elif self.outline.can_generate() and (found := self._generation_file()):
            (folder / _GENERATION_CONFIG).write_bytes(Path(found).read_bytes())

    def _generation_file(self) -> str | None:
        return cached_file(self._name, _GENERATION_CONFIG, _raise_exceptions_for_missing_entries=False)

    def _generation_settings(self) -> dict[str, Any]:
        with self._loading(f"the {_GENERATION_CONFIG} of"):
            return dict(json.loads(Path(found).read_bytes())) if (found := self._generation_file()) else {}

    def _check_task(self, classes: list[str] | None) -> None:
        config, kind = self._config, type(self._config)
        if getattr(config, "quantization_config", None):
            raise ConfigError(f"{self._name} is quantised; give the full-precision model, which --qlora can quantise")
        if classes and kind not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise ConfigError(f"transformers has no text classifier for {self._name}, a {config.model_type} model")
        if not classes and (
            _sees_ahead(config) or config.is_encoder_decoder or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            raise ConfigError(
                f"the data has no 'label' column, and {self._name} is not a causal language model; "
                "to classify, give --label-column"
            )

    def _fit_tokenizer(self) -> None:
        tokenizer = self.tokenizer
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what transformers makes of missing files
            raise ConfigError(f"{self._name} has no tokenizer files")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if tokenizer.pad_token is None:
            raise ConfigError(f"the tokenizer of {self._name} has no token to pad with")

    def _fit_head(self, classes: list[str]) -> list[str]:
        config = self._config
        own = [name for _, name in sorted(config.id2label.items())]
        if sorted(own) == sorted(classes):  # a head that already knows them keeps its order
            classes = own
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: number for number, name in enumerate(classes)}
        config.problem_type = "single_label_classification"
        # A decoder classifies from the last token that is not padding. RoBERTa counts positions from its own value.
        if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            self._text_config.pad_token_id = self.tokenizer.pad_token_id
        return classes

    def _loading(self, what: str) -> AbstractContextManager[None]:
        return failing_as(f"cannot load {what} {self._name}")
