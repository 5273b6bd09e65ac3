"""What each rank of `shardwise finetune` runs."""

import pickle
import signal
import sys
import threading
from pathlib import Path

import torch.distributed as dist
import transformers

from shardwise.distributed.startup import init_distributed
from shardwise.errors import RankLostError, ShardwiseError
from shardwise.finetune.job import Job
from shardwise.finetune.loop import Loop
from shardwise.finetune.model_io import start_engine, write_weights
from shardwise.finetune.output import Output
from shardwise.finetune.packing_check import check_packing
from shardwise.finetune.pretrained import padding_side
from shardwise.finetune.tasks import Classification, LanguageModelling


def work(job: Job) -> bool:
    """False if a signal stopped the run."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    init_distributed()
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model_files)
    engine, stop = start_engine(job), threading.Event()
    task = (
        Classification(tokenizer, job.max_length, job.classes, padding_side(engine.module.config))
        if job.classes
        else LanguageModelling(tokenizer, job.max_length, job.options.packing, job.aux_loss_weight)
    )
    if job.options.packing:
        check_packing(engine, tokenizer.vocab_size, job.max_length)
    loop = Loop(job, engine, task, stop)
    # Until here there was nothing to save. A handler only takes note, since it may run in the middle of a collective.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    metrics = loop.run()
    engine.destroy()
    if metrics is None:
        return False
    output = Output(job.options.output)
    if engine.global_rank == 0:
        output.start_draft(job.model_files)
    write_weights(engine, output.draft)
    if engine.global_rank == 0:
        output.publish(metrics)
        print(f"wrote the model and metrics.json to {output.folder}", flush=True)
    return True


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
