"""Everything that can be checked before a rank starts, quickest first."""

import json
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.config.reading import read_config
from shardwise.errors import ConfigError
from shardwise.finetune.data.columns import Columns
from shardwise.finetune.data.labels import class_names
from shardwise.finetune.data.reading import Data, hold_out, read_data
from shardwise.finetune.data.store import Store
from shardwise.finetune.data.tokens import TokenStore
from shardwise.finetune.job import EXAMPLES_PER_STEP, PRECISIONS, SCHEDULE, Job, Options
from shardwise.finetune.libraries import check_installed
from shardwise.finetune.output import PLANNED_CONFIG, Output

if TYPE_CHECKING:
    from shardwise.finetune.pretrained import Pretrained

logger = logging.getLogger(__name__)

_WITHOUT_CONFIG = {"zero_optimization": {"stage": 2}, "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}


@dataclass(frozen=True)
class Examples:
    """The data, fitted to the model."""

    model: "Pretrained"
    train: Store | TokenStore
    evaluation: Store | TokenStore | None
    max_length: int
    chat_template: str | None
    task: str
    notes: list[str]


def prepare_examples(options: Options, scratch: Path) -> Examples:
    """Needs neither the weights nor the output folder."""
    check_installed("transformers", "finetune")
    data = _read(options, scratch)
    columns = data.columns
    classes = class_names(data.train, data.evaluation) if columns.label else None

    from shardwise.finetune.chat.encoding import DialogueEncoder
    from shardwise.finetune.pretrained import Pretrained  # these take seconds to import

    model = Pretrained(os.path.expanduser(options.model), classes)
    if options.packing:
        model.check_can_pack()
    template = model.chat_template(options.chat_template) if columns.dialogue else None
    max_length = model.max_length(options.max_length, pair=len(columns.texts) > 1 and not template)
    if template is None:
        task = "causal language modelling"
        if classes:
            task = f"classifying {' + '.join(columns.texts)} by {columns.label} ({len(classes)} classes)"
        return Examples(model, data.train, data.evaluation, max_length, None, task, data.notes)
    notes = list(data.notes)

    def encode(dialogues: Store, purpose: str) -> TokenStore:
        encoder = DialogueEncoder(template, model.tokenizer, max_length)
        tokens = encoder.encode(dialogues, scratch / f"{purpose}_tokens")
        notes.extend(f"{purpose}: {note}" for note in encoder.notes())
        return tokens

    train, evaluation = encode(data.train, "training"), data.evaluation and encode(data.evaluation, "evaluation")
    return Examples(model, train, evaluation, max_length, template.source, "learning the assistant's turns", notes)


def _read(options: Options, scratch: Path) -> Data:
    wanted = Columns(options.text_columns, options.label_column, options.format)
    data = read_data(options.data, options.eval_data, wanted, scratch)
    if options.chat_template and not data.columns.dialogue:
        raise ConfigError(f"--chat-template is for dialogues, and these are texts: {data.notes[0]}")
    if options.packing and data.columns.label:
        raise ConfigError("--packing is for language models, and the data has labels to classify by")
    if options.writes_adapter and data.columns.label:
        raise ConfigError("an adapter has no place for the names of classes; to classify with --lora, add --merge")
    return hold_out(data, options.eval_share, options.seed, scratch) if options.eval_share else data


def prepare(options: Options, scratch: Path) -> Job:
    """Writes only to `scratch`."""
    output = Output(options.output)
    output.check(overwrite=options.overwrite, resume=options.resume)
    saved = output.saved_facts() if options.resume and output.has_checkpoint else {}
    given = read_config(options.config or _WITHOUT_CONFIG)
    check_installed("matplotlib", "finetune")
    examples = prepare_examples(options, scratch)

    from shardwise.finetune.config_completion import settle  # these import torch
    from shardwise.finetune.fitting import fit, longest_example
    from shardwise.launch.torchrun import rank_count

    model, nproc = examples.model, rank_count(options.nproc)
    ranks = nproc * options.machines.nnodes
    if options.lora:
        _check_lora(options, model)
    aux_loss_weight = model.aux_loss_weight(options.aux_loss_weight)
    config, plan = settle(
        given,
        options,
        nproc=ranks,
        examples=examples.train.count,
        hidden_size=model.hidden_size,
        stored_dtype=model.stored_dtype,
        examples_per_step=saved.get(EXAMPLES_PER_STEP),
    )
    (weights, weights_digest), model_files = model.fetch_weights(), scratch / "model"
    saved_dtype = _saved_dtype(options, examples)
    model.save_all_but_weights(model_files, saved_dtype)
    notes, planned = list(examples.notes), options.output / PLANNED_CONFIG
    if options.config is None:
        stores = [store for store in (examples.train, examples.evaluation) if store]
        length = max(longest_example(store, examples.max_length) for store in stores)
        config, chosen = fit(config, options, model.outline, nproc, length)
        (model_files / PLANNED_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        notes += [chosen, f"the output will hold this config as {PLANNED_CONFIG}"]
    elif os.path.realpath(options.config) == os.path.realpath(planned):  # it would go with the run that is replaced
        shutil.copy(planned, model_files)
    job = Job(
        options=options,
        nproc=nproc,
        plan=plan,
        config=config,
        train=examples.train,
        evaluation=examples.evaluation,
        classes=model.classes,
        new_head=model.new_head,
        max_length=examples.max_length,
        aux_loss_weight=aux_loss_weight,
        chat_template=examples.chat_template,
        vocabulary_digest=model.vocabulary_digest,
        weights=weights,
        weights_digest=weights_digest,
        model_files=model_files,
        saved_dtype=saved_dtype,
        resuming=bool(saved),
    )
    known = {SCHEDULE: job.facts[SCHEDULE]} | saved  # older checkpoints do not record it
    if changed := [name for name, value in job.facts.items() if saved and known.get(name) != value]:
        raise ConfigError(f"cannot resume {options.output}: {changed[0]} is not what that run had")

    if options.resume and not saved:
        logger.warning("%s has no checkpoint, so this run starts from the beginning", options.output)
    summary = f"{examples.task}: {plan.steps} steps of {plan.examples_per_step} examples on {ranks} rank(s)"
    print(*notes, summary, sep="\n", flush=True)
    return job


def _check_lora(options: Options, model: "Pretrained") -> None:
    from shardwise.finetune.lora.targets import choose_targets

    assert options.lora
    check_installed("peft", "--lora")
    if options.lora.four_bit:
        check_installed("bitsandbytes", "--qlora", extra="qlora")
    if options.writes_adapter and options.output.resolve() == Path(options.model).expanduser().resolve():
        raise ConfigError("the adapter would replace the model that it needs; choose another --output, or give --merge")
    choose_targets(model.outline, options.lora.targets)


def _saved_dtype(options: Options, examples: Examples) -> str:
    if options.save_dtype:
        return PRECISIONS[options.save_dtype]
    is_like_its_source = options.merge or (examples.chat_template and not options.lora)
    stored = examples.model.stored_dtype
    return stored if is_like_its_source and stored in PRECISIONS.values() else "float32"
