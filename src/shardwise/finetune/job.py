"""What the user asked for, and what the ranks are told."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.finetune.data.store import Store

EXAMPLES_PER_STEP = "examples per step"


@dataclass(frozen=True)
class Options:
    """The command's flags. None leaves a value to the config or the model."""

    model: str
    data: Path
    output: Path
    config: str | None = None
    eval_data: Path | None = None
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    nproc: int | None = None
    epochs: int | None = None
    max_steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    warmup_steps: int | None = None
    max_length: int | None = None
    seed: int = 42
    save_every: int | None = None
    resume: bool = False
    overwrite: bool = False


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
    plan: Plan
    config: dict[str, Any]
    train: Store
    evaluation: Store | None
    classes: list[str] | None
    """None for language modelling."""
    new_head: bool
    """The weights are not those of a classifier, and one is to be trained."""
    max_length: int
    vocabulary_digest: str
    weights: Path
    weights_digest: str
    model_files: Path
    """A folder with all of the output but its weights and metrics: the model's config and the tokenizer."""
    resuming: bool

    @property
    def facts(self) -> dict[str, Any]:
        """What must stay the same for a checkpoint to mean the same place in the same run."""
        return {
            "the training data": self.train.digest,
            "the tokenizer": self.vocabulary_digest,
            "the model": self.weights_digest,
            "the optimizer or its rate": self.config["optimizer"],  # the checkpoint's settings would win in silence
            "--seed": self.options.seed,
            "--max-length": self.max_length,
            "the order of the classes": self.classes,
            EXAMPLES_PER_STEP: self.plan.examples_per_step,
        }
