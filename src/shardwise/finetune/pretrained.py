"""Find a transformers model and its tokenizer, and fit them to the task, without loading weights."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from shardwise.errors import ConfigError

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_USUAL_MAX_LENGTH = 512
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
        if Path(name).is_dir():
            if not (Path(name) / "config.json").is_file():
                raise ConfigError(f"the model folder {name} has no config.json")
        elif Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise ConfigError(f"there is no model folder {name}")
        with self._loading("the model"):
            self._config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        self._check_task(classes)
        with self._loading("the tokenizer of"):
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._text_config = self._config.get_text_config()
        self._fit_tokenizer()
        stored_as = self._config.architectures or []
        self.new_head = bool(classes) and not any(name.endswith("SequenceClassification") for name in stored_as)
        self.classes = self._fit_head(classes) if classes else None
        self.vocabulary_digest = hashlib.sha256(repr(sorted(self._tokenizer.get_vocab().items())).encode()).hexdigest()
        self.hidden_size: int = getattr(self._text_config, "hidden_size", 1024)
        self.stored_dtype = str(self._config.dtype).removeprefix("torch.")
        with self._loading("the model"):
            self._model = empty_model(self._config, classes)

    def max_length(self, asked: int | None, *, pair: bool) -> int:
        positions = getattr(self._text_config, "max_position_embeddings", None) or -1
        limit = min(self._tokenizer.model_max_length, positions if positions > 0 else float("inf"))
        least = self._tokenizer.num_special_tokens_to_add(pair) + 2
        if asked and asked > limit:
            raise ConfigError(f"--max-length is {asked}, but {self._name} takes at most {limit} tokens")
        if asked and asked < least:
            raise ConfigError(f"--max-length is {asked}, which leaves no room for text; it must be {least} or more")
        return asked or int(min(limit, _USUAL_MAX_LENGTH))

    def fetch_weights(self) -> tuple[Path, str]:
        """The folder that holds them, and a digest. They are downloaded here, so that ranks need no network."""
        with self._loading("the weights of"):
            for name in _WEIGHT_FILES:
                if found := cached_file(self._name, name, _raise_exceptions_for_missing_entries=False):
                    files = get_checkpoint_shard_files(self._name, found)[0] if name.endswith(".json") else [found]
                    return Path(found).parent.absolute(), _sample_digest(files)
        raise ConfigError(f"{self._name} has no weights: neither model.safetensors nor pytorch_model.bin")

    def save_all_but_weights(self, folder: Path) -> None:
        self._model.config.architectures = [type(self._model).__name__]
        self._model.config.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
        name = "generation_config.json"
        if self._model.can_generate() and (
            found := cached_file(self._name, name, _raise_exceptions_for_missing_entries=False)
        ):
            (folder / name).write_bytes(Path(found).read_bytes())

    def _check_task(self, classes: list[str] | None) -> None:
        config, kind = self._config, type(self._config)
        if getattr(config, "quantization_config", None):
            raise ConfigError(f"{self._name} is quantised, and cannot be trained; use the full-precision model")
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
        tokenizer = self._tokenizer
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
            self._text_config.pad_token_id = self._tokenizer.pad_token_id
        return classes

    @contextlib.contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers, tokenizers and the hub client share no base class
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise ConfigError(f"cannot load {what} {self._name}: {cause}") from None
