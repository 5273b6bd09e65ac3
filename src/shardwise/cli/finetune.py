import functools
import io
import pickle
import signal
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from shardwise.errors import ConfigError

if TYPE_CHECKING:
    from shardwise.finetune.job import Options

# Long enough to finish a step and write a checkpoint of a large model.
_GRACE_SECONDS = 600
_USUAL_LORA_RANK = 16

Precision = Literal["fp32", "bf16", "fp16"]


def _flag(panel: str, meaning: str, *spellings: str, **limits: Any) -> Any:
    return typer.Option(*spellings, help=meaning, rich_help_panel=panel, **limits)


def _torchrun(name: str, meaning: str, **limits: Any) -> Any:
    spellings = {f"--{name}": None, f"--{name.replace('-', '_')}": None}
    return _flag("Several machines, as in torchrun", meaning, *spellings, **limits)


_data, _training, _lora, _results = (functools.partial(_flag, name) for name in ("Data", "Training", "LoRA", "Output"))


def command(
    model: Annotated[str, typer.Option(help="A name on the Hugging Face Hub, or a folder.")],
    data: Annotated[list[str], typer.Option(help="A file, a pattern, a saved data set or one on the Hub. Repeatable.")],
    output: Annotated[Path | None, typer.Option(help="The folder for the model, metrics.json and checkpoints.")] = None,
    config: Annotated[str | None, typer.Option(help="A DeepSpeed config. Default: one that fits here.")] = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks here. Default: one a GPU, or 1.")] = None,
    eval_data: Annotated[list[str] | None, _data("Held-out examples of the same kind. Repeatable.")] = None,
    eval_share: Annotated[float | None, _data("Hold out this share of --data, such as 0.05.")] = None,
    text_column: Annotated[list[str] | None, _data("Default: text. Twice for sentence pairs.")] = None,
    label_column: Annotated[str | None, _data("Default: label. With none, it models language.")] = None,
    dialogue_format: Annotated[
        Literal["messages", "sharegpt", "alpaca", "prompt-completion"] | None,
        _data("Of the dialogues. Default: told from the columns.", "--format"),
    ] = None,
    chat_template: Annotated[str | None, _data("plain, chatml, a Jinja file or a model. Default: the model's.")] = None,
    max_length: Annotated[int | None, _data("Tokens kept. Default: up to 512, or 1024 of a dialogue.", min=1)] = None,
    preview: Annotated[bool, _data("Show what would be learnt, and train nothing.", "--preview")] = False,
    epochs: Annotated[int | None, _training("Default: 1, or as many as --max-steps needs.", min=1)] = None,
    max_steps: Annotated[int | None, _training("Stop after this many steps.", min=1)] = None,
    batch_size: Annotated[int | None, _training("Per rank. Default: the config's, or 8.", min=1)] = None,
    accumulation: Annotated[int | None, _training("Batches in a step. Default: the config's, or 1.", min=1)] = None,
    precision: Annotated[Precision | None, _training("Default: the config's, or the model's.")] = None,
    lr: Annotated[float | None, _training("Peak rate. Default: the config's, or 5e-5 (LoRA: 2e-4).", min=0)] = None,
    warmup_steps: Annotated[int | None, _training("Default: the config's, or 0.", min=0)] = None,
    packing: Annotated[bool, _training("Join a batch's examples to save padding.", "--packing")] = False,
    aux_loss_weight: Annotated[float | None, _training("Of a mixture of experts' load balancing.", min=0)] = None,
    seed: Annotated[int, _training("For shuffling, dropout and new weights.", min=0, max=2**63 - 1)] = 42,
    lora: Annotated[bool, _lora("Train adapters, and leave the model's weights frozen.", "--lora")] = False,
    qlora: Annotated[bool, _lora("As --lora, with the frozen weights in 4 bits.", "--qlora")] = False,
    lora_rank: Annotated[int | None, _lora(f"Default: {_USUAL_LORA_RANK}.", min=1)] = None,
    lora_alpha: Annotated[int | None, _lora("Default: twice the rank.", min=1)] = None,
    lora_targets: Annotated[str | None, _lora("Such as q_proj,v_proj. Default: every linear layer.")] = None,
    merge: Annotated[bool, _lora("Write a whole model in place of an adapter.", "--merge")] = False,
    eval_every: Annotated[int | None, _results("Steps between evaluations. Default: an epoch.", min=1)] = None,
    keep_best: Annotated[bool, _results("Write the model with the lowest held-out loss.", "--keep-best")] = False,
    save_dtype: Annotated[Precision | None, _results("Default: fp32; a chat or merged model's own.")] = None,
    save_every: Annotated[int | None, _results("Steps between checkpoints.", min=1)] = None,
    resume: Annotated[bool, _results("Go on from the output's last checkpoint.", "--resume")] = False,
    overwrite: Annotated[bool, _results("Replace an earlier run in the output.", "--overwrite")] = False,
    nnodes: Annotated[int, _torchrun("nnodes", "How many machines.", min=1)] = 1,
    node_rank: Annotated[int | None, _torchrun("node-rank", "This machine's number, from 0.", min=0)] = None,
    master_addr: Annotated[str | None, _torchrun("master-addr", "Where machine 0 is.")] = None,
    master_port: Annotated[int | None, _torchrun("master-port", "The port there.", min=1, max=65535)] = None,
    rdzv_backend: Annotated[str | None, _torchrun("rdzv-backend", "Another way to meet, such as c10d.")] = None,
    rdzv_endpoint: Annotated[str | None, _torchrun("rdzv-endpoint", "Its HOST:PORT.")] = None,
    rdzv_id: Annotated[str | None, _torchrun("rdzv-id", "A name for the job.")] = None,
    rdzv_conf: Annotated[str | None, _torchrun("rdzv-conf", "Its settings, as KEY=VALUE,...")] = None,
    local_addr: Annotated[str | None, _torchrun("local-addr", "Where this machine is.")] = None,
) -> None:
    """Fine-tune a transformers model on dialogues, on plain text, or as a classifier."""
    from shardwise.finetune.job import Lora, Options
    from shardwise.finetune.machines import Machines

    if output is None and not preview:
        raise typer.BadParameter("it is needed, except with --preview", param_hint="--output")
    if not (lora or qlora) and (lora_rank or lora_alpha or lora_targets or merge):
        raise ConfigError("--lora-rank, --lora-alpha, --lora-targets and --merge need --lora or --qlora")
    rank, targets = lora_rank or _USUAL_LORA_RANK, tuple((lora_targets or "").replace(",", " ").split())
    options = Options(
        model=model,
        data=tuple(data),
        output=output or Path(),
        config=config,
        eval_data=tuple(eval_data or []),
        eval_share=eval_share,
        text_columns=tuple(text_column or []),
        label_column=label_column,
        format=dialogue_format,
        chat_template=chat_template,
        packing=packing,
        aux_loss_weight=aux_loss_weight,
        lora=Lora(rank, lora_alpha or 2 * rank, targets, four_bit=qlora) if lora or qlora else None,
        merge=merge,
        nproc=nproc,
        machines=Machines(
            nnodes, node_rank, master_addr, master_port, rdzv_backend, rdzv_endpoint, rdzv_id, rdzv_conf, local_addr
        ),
        epochs=epochs,
        max_steps=max_steps,
        batch_size=batch_size,
        accumulation=accumulation,
        precision=precision,
        lr=lr,
        warmup_steps=warmup_steps,
        max_length=max_length,
        seed=seed,
        eval_every=eval_every,
        keep_best=keep_best,
        save_dtype=save_dtype,
        save_every=save_every,
        resume=resume,
        overwrite=overwrite,
    )
    if isinstance(sys.stdout, io.TextIOWrapper):  # a column's name may be beyond the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the scratch folder goes
    with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch:
        (_preview if preview else _train)(options, Path(scratch))


def _preview(options: "Options", scratch: Path) -> None:
    from shardwise.finetune.prepare import prepare_examples

    examples = prepare_examples(options, scratch)

    from shardwise.finetune.preview import preview

    print(*examples.notes, *preview(examples.train, examples.model.tokenizer, examples.max_length), sep="\n")


def _train(options: "Options", scratch: Path) -> None:
    from shardwise.finetune.prepare import prepare

    job, job_file = prepare(options, scratch), scratch / "job"
    job_file.write_bytes(pickle.dumps(job))

    from shardwise.launch.torchrun import launch

    worker, machines = ["-m", "shardwise.finetune.worker", str(job_file)], options.machines
    launch(worker, job.nproc, grace_seconds=_GRACE_SECONDS, port=machines.master_port, cluster=machines.cluster)
