"""What each rank of `shardwise finetune` runs."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from shardwise.distributed.startup import init_distributed
from shardwise.engine.engine import Engine
from shardwise.errors import ConfigError, RankLostError, ShardwiseError
from shardwise.finetune.job import Job
from shardwise.finetune.loop import Loop
from shardwise.finetune.lora.loading import start_adapted_engine
from shardwise.finetune.lora.saving import write_adapter, write_merged
from shardwise.finetune.model_io import start_engine, write_weights
from shardwise.finetune.output import replace_folder
from shardwise.finetune.packed_attention import attend_by_document
from shardwise.finetune.packing_check import check_packing
from shardwise.finetune.pretrained import empty_model, padding_side
from shardwise.finetune.tasks import Classification, LanguageModelling
from shardwise.parallel.pretrained_head import has_tileable_head


def work(job: Job) -> bool:
    """False if a signal stopped the run."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    init_distributed()
    _require_one_job(job)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model_files)
    (engine, write), stop = _start(job), threading.Event()
    task = (
        Classification(tokenizer, job.max_length, job.classes, padding_side(engine.module.config))
        if job.classes
        else LanguageModelling(
            tokenizer, job.max_length, job.options.packing, job.aux_loss_weight, has_tileable_head(engine.module)
        )
    )
    if job.options.packing:
        check_packing(engine, tokenizer.vocab_size, job.max_length)
        if engine.device.type == "cpu" and engine.sequence_group.size == 1:
            attend_by_document()
    loop = Loop(job, engine, task, stop, partial(_write_model, job, write))
    # Until here there was nothing to save. A handler only takes note, since it may run in the middle of a collective.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    metrics = loop.run()
    engine.destroy()
    if metrics is None:
        return False
    loop.publish(metrics)
    if engine.global_rank == 0:
        written = "adapter" if job.options.writes_adapter else "model"
        print(f"wrote the {written} and metrics.json to {job.options.output}", flush=True)
    return True


def _require_one_job(job: Job) -> None:
    """Each machine has read its own files and flags."""
    options = job.options
    if options.machines.nnodes == 1:
        return
    own = job.facts | {
        "the number of ranks": job.nproc,
        "the number of steps": job.plan,
        "the planned config (give --config)": options.config is None and job.config,
        "the held-out data": job.evaluation and job.evaluation.digest,
        "when to evaluate or save": (options.eval_every, options.save_every),
        "--packing or --merge": (options.packing, options.merge, job.saved_dtype),
        "the checkpoint to resume from (all must share --output)": job.resuming,
    }
    everyone = [own] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    if differing := [name for name, value in own.items() if any(other[name] != value for other in everyone)]:
        raise ConfigError(f"the machines differ in {differing[0].rstrip(',')}; give each the same command and files")


def _start(job: Job) -> tuple[Engine, Callable[[Path, torch.dtype], None]]:
    """The engine, and what writes its weights."""
    if job.options.lora is None:
        engine = start_engine(job)
        return engine, partial(write_weights, engine)
    engine, adapted = start_adapted_engine(job, job.options.lora)
    if job.options.merge:
        outline = empty_model(transformers.AutoConfig.from_pretrained(job.model_files), job.classes)
        return engine, partial(write_merged, engine, outline)
    base = Path(job.options.model).expanduser()
    return engine, partial(
        write_adapter, engine, adapted, os.path.abspath(base) if base.is_dir() else job.options.model
    )


def _write_model(job: Job, write: Callable[[Path, torch.dtype], None], folder: Path) -> None:
    if dist.get_rank() == 0:
        replace_folder(folder, job.model_files)
        if job.options.writes_adapter:  # with it, transformers would take the folder for a whole model
            (folder / "config.json").unlink()
    write(folder, getattr(torch, job.saved_dtype))


def main(job_file: str) -> None:
    try:
        finished = work(pickle.loads(Path(job_file).read_bytes()))  # the launcher wrote it, in a private folder
    except RankLostError:
        raise  # the launcher knows it for the result of another rank's failure
    except (ShardwiseError, OSError) as error:
        sys.exit(f"error: {error}")
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(0 if finished else 128 + signal.SIGTERM)


if __name__ == "__main__":
    main(sys.argv[1])
