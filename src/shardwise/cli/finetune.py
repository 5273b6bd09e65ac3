import io
import math
import pickle
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from shardwise.errors import ConfigError

# Long enough to finish a step and write a checkpoint of a large model.
_GRACE_SECONDS = 600


def command(
    model: Annotated[str, typer.Option(help="A name on the Hugging Face Hub, or a folder.")],
    data: Annotated[Path, typer.Option(help="Examples to train on: CSV, TSV, JSON Lines or text.")],
    output: Annotated[Path, typer.Option(help="The folder for the model, metrics.json and checkpoints.")],
    config: Annotated[str | None, typer.Option(help="A DeepSpeed config. Default: stage 2 with AdamW.")] = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks. Default: one a GPU, or 1.")] = None,
    eval_data: Annotated[Path | None, typer.Option(help="Held-out examples, with the same columns.")] = None,
    text_column: Annotated[list[str] | None, typer.Option(help="Default: text. Twice for sentence pairs.")] = None,
    label_column: Annotated[str | None, typer.Option(help="Default: label. With none, it models language.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="Default: 1, or as many as --max-steps needs.")] = None,
    max_steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many steps.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Per rank. Default: the config's, or 8.")] = None,
    lr: Annotated[float | None, typer.Option(min=0, help="Peak learning rate. Default: the config's, or 5e-5.")] = None,
    warmup_steps: Annotated[int | None, typer.Option(min=0, help="Default: the config's, or 0.")] = None,
    max_length: Annotated[int | None, typer.Option(min=1, help="Tokens kept of a text. Default: up to 512.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For shuffling, dropout and a new head.")] = 42,
    save_every: Annotated[int | None, typer.Option(min=1, help="Steps between checkpoints.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the output's last checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run in the output.")] = False,
) -> None:
    """Fine-tune a transformers model as a classifier or a causal language model."""
    from shardwise.finetune.job import Options
    from shardwise.finetune.prepare import prepare

    if len(text_column or []) > 2:
        raise ConfigError("--text-column can be given once, or twice for sentence pairs")
    if lr is not None and not math.isfinite(lr):
        raise ConfigError(f"--lr must be a finite number, not {lr}")
    options = Options(
        model=model,
        data=data,
        output=output,
        config=config,
        eval_data=eval_data,
        text_columns=tuple(text_column or []),
        label_column=label_column,
        nproc=nproc,
        epochs=epochs,
        max_steps=max_steps,
        batch_size=batch_size,
        lr=lr,
        warmup_steps=warmup_steps,
        max_length=max_length,
        seed=seed,
        save_every=save_every,
        resume=resume,
        overwrite=overwrite,
    )
    if isinstance(sys.stdout, io.TextIOWrapper):  # a column's name may be beyond the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the scratch folder goes
    with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch:
        job, job_file = prepare(options, Path(scratch)), Path(scratch) / "job"
        job_file.write_bytes(pickle.dumps(job))

        from shardwise.launch.torchrun import launch

        launch(["-m", "shardwise.finetune.worker", str(job_file)], job.nproc, grace_seconds=_GRACE_SECONDS)
