"""Everything that can be checked before a rank starts, quickest first."""

import importlib.util
import logging
import os
from pathlib import Path

from shardwise.config.reading import read_config
from shardwise.errors import ConfigError
from shardwise.finetune.data.columns import Columns
from shardwise.finetune.data.files import DataFile
from shardwise.finetune.data.labels import class_names
from shardwise.finetune.data.store import Store
from shardwise.finetune.job import EXAMPLES_PER_STEP, Job, Options
from shardwise.finetune.output import Output

logger = logging.getLogger(__name__)

_WITHOUT_CONFIG = {"zero_optimization": {"stage": 2}, "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}


def prepare(options: Options, scratch: Path) -> Job:
    """Writes only to `scratch`."""
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError('finetune needs transformers: pip install "shardwise[hf]"')
    output = Output(options.output)
    output.check(overwrite=options.overwrite, resume=options.resume)
    saved = output.saved_facts() if options.resume and output.has_checkpoint else {}
    given = read_config(options.config or _WITHOUT_CONFIG)
    files = [DataFile(options.data, Columns(options.text_columns, options.label_column))]
    columns = files[0].columns
    if len(columns.texts) > 1 and not columns.label:
        raise ConfigError("two text columns make a pair to classify, which needs --label-column")
    if options.eval_data:
        files.append(DataFile(options.eval_data, columns, labelled=bool(columns.label)))
    stores = [Store.write(scratch / f"examples{number}", file) for number, file in enumerate(files)]
    train, evaluation = stores[0], stores[1] if options.eval_data else None
    classes = class_names(train, evaluation) if columns.label else None

    from shardwise.finetune.config_completion import settle
    from shardwise.finetune.pretrained import Pretrained  # these take seconds to import
    from shardwise.launch.torchrun import rank_count

    nproc = rank_count(options.nproc)
    model = Pretrained(os.path.expanduser(options.model), classes)
    max_length = model.max_length(options.max_length, pair=len(columns.texts) > 1)
    config, plan = settle(
        given,
        options,
        nproc=nproc,
        examples=train.count,
        hidden_size=model.hidden_size,
        stored_dtype=model.stored_dtype,
        examples_per_step=saved.get(EXAMPLES_PER_STEP),
    )
    (weights, weights_digest), model_files = model.fetch_weights(), scratch / "model"
    model.save_all_but_weights(model_files)
    job = Job(
        options=options,
        nproc=nproc,
        plan=plan,
        config=config,
        train=train,
        evaluation=evaluation,
        classes=model.classes,
        new_head=model.new_head,
        max_length=max_length,
        vocabulary_digest=model.vocabulary_digest,
        weights=weights,
        weights_digest=weights_digest,
        model_files=model_files,
        resuming=bool(saved),
    )
    if changed := [name for name, value in job.facts.items() if saved and saved.get(name) != value]:
        raise ConfigError(f"cannot resume {options.output}: {changed[0]} is not what that run had")

    if options.resume and not saved:
        logger.warning("%s has no checkpoint, so this run starts from the beginning", options.output)
    for file, store in zip(files, stores, strict=True):
        print("; ".join([f"{file.path}: {store.count} examples", *file.notes()]))
    task = f"classifying {' + '.join(columns.texts)} by {columns.label} ({len(classes)} classes)" if classes else ""
    print(
        f"{task or 'causal language modelling'}: {plan.steps} steps of {plan.examples_per_step} examples "
        f"on {nproc} rank(s)",
        flush=True,
    )
    return job
