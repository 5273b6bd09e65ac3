"""What the user asked for, and what the ranks are told."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError
from shardwise.finetune.data.store import Store
from shardwise.finetune.data.tokens import TokenStore
from shardwise.finetune.machines import Machines

EXAMPLES_PER_STEP = "examples per step"
SCHEDULE = "the learning rate's schedule, or the number of steps that it spans,"
PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: int
    targets: tuple[str, ...] = ()
    """With none, every linear layer of the model's body."""
    four_bit: bool = False


@dataclass(frozen=True)
class Options:
    """The command's flags. None leaves a value to the config or the model."""

    model: str
    data: tuple[str, ...]
    output: Path
    config: str | None = None
    eval_data: tuple[str, ...] = ()
    eval_share: float | None = None
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    format: str | None = None
    chat_template: str | None = None
    packing: bool = False
    aux_loss_weight: float | None = None
    lora: Lora | None = None
    merge: bool = False
    nproc: int | None = None
    machines: Machines = field(default_factory=Machines)
    epochs: int | None = None
    max_steps: int | None = None
    batch_size: int | None = None
    accumulation: int | None = None
    precision: str | None = None
    lr: float | None = None
    warmup_steps: int | None = None
    max_length: int | None = None
    seed: int = 42
    eval_every: int | None = None
    keep_best: bool = False
    save_dtype: str | None = None
    save_every: int | None = None
    resume: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if len(self.text_columns) > 2:
            raise ConfigError("--text-column can be given once, or twice for sentence pairs")
        for flag, number in (("--lr", self.lr), ("--aux-loss-weight", self.aux_loss_weight)):
            if number is not None and not math.isfinite(number):
                raise ConfigError(f"{flag} must be a finite number, not {number}")
        if self.format and (self.text_columns or self.label_column):
            raise ConfigError(
                "--format is for dialogues, and --text-column and --label-column for texts; give one kind"
            )
        if self.eval_share is not None and not 0 < self.eval_share < 1:
            raise ConfigError(f"--eval-share must lie between 0 and 1, such as 0.05, not {self.eval_share:g}")
        if self.eval_share and self.eval_data:
            raise ConfigError("--eval-share and --eval-data each say what to evaluate on; give one")
        for flag, is_given in (("--eval-every", self.eval_every), ("--keep-best", self.keep_best)):
            if is_given and not (self.eval_data or self.eval_share):
                raise ConfigError(f"{flag} needs --eval-data or --eval-share")

    @property
    def writes_adapter(self) -> bool:
        return self.lora is not None and not self.merge


@dataclass(frozen=True)
class Plan:
    examples_per_step: int
    """Over all ranks and micro-batches. An epoch's last step may have fewer."""
    steps_per_epoch: int
    steps: int
    cut_short: bool
    """It is --max-steps that ends the run."""


@dataclass(frozen=True)
class Job:
    options: Options
    nproc: int
    """On this machine."""
    plan: Plan
    config: dict[str, Any]
    train: Store | TokenStore
    evaluation: Store | TokenStore | None
    classes: list[str] | None
    """None for language modelling."""
    new_head: bool
    """The weights are not those of a classifier, and one is to be trained."""
    max_length: int
    aux_loss_weight: float
    chat_template: str | None
    """None unless the examples are dialogues."""
    vocabulary_digest: str
    weights: Path
    weights_digest: str
    model_files: Path
    """A folder with all of the output but its weights and metrics: the model's config and the tokenizer."""
    saved_dtype: str
    resuming: bool

    @property
    def facts(self) -> dict[str, Any]:
        """What must stay the same for a checkpoint to mean the same place in the same run."""
        lora, held_out = self.options.lora, self.evaluation if self.options.keep_best else None
        return {
            "the chat template": self.chat_template,
            "the training data": self.train.digest,
            "the tokenizer": self.vocabulary_digest,
            "the model": self.weights_digest,
            "the optimizer or its rate": self.config["optimizer"],  # the checkpoint's settings would win in silence
            SCHEDULE: self.config.get("scheduler"),
            "--lora or one of its settings": lora and asdict(lora) | {"targets": sorted(lora.targets)},
            "--keep-best or the held-out data": held_out and held_out.digest,
            "the form of the best model (--merge, --save-dtype)": held_out and [self.options.merge, self.saved_dtype],
            "--seed": self.options.seed,
            "--max-length": self.max_length,
            "--aux-loss-weight": self.aux_loss_weight or None,
            "the order of the classes": self.classes,
            EXAMPLES_PER_STEP: self.plan.examples_per_step,
        }
