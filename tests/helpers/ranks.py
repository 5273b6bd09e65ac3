"""Run a function on several real ranks over gloo."""

import multiprocessing.util
import os
import pickle
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks fork from a server that has imported torch but never run it: no start-up cost, and no inherited threads.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preloaded"])


def run_ranks(world_size, function, *args, timeout=120, may_die=(), backend="gloo", **kwargs):
    """Return each rank's result of `function(*args, **kwargs)`. The first failure, or a hang, fails the test."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _CONTEXT.Process(target=_rank_main, args=(rank, world_size, folder, backend, function, args, kwargs))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        try:
            _wait([process for rank, process in enumerate(processes) if rank not in may_die], folder, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
        results = [folder / f"result{rank}" for rank in range(world_size)]
        return [None if rank in may_die else pickle.loads(path.read_bytes()) for rank, path in enumerate(results)]


def _wait(processes, folder, timeout):
    deadline = time.monotonic() + timeout
    while True:
        codes = [process.exitcode for process in processes]
        if any(codes):
            reports = sorted(folder.glob("error*"), key=lambda path: path.stat().st_mtime_ns)
            raise AssertionError(f"exit codes {codes}\n" + "\n".join(path.read_text() for path in reports))
        if None not in codes:
            return
        assert time.monotonic() < deadline, f"ranks still running after {timeout} s: a hang"
        time.sleep(0.005)


def _rank_main(rank, world_size, folder, backend, function, args, kwargs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "The .grad attribute")  # torch.compile causes it, and then hides it
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            if world_size > torch.cuda.device_count():  # NCCL lets ranks share a GPU if it takes them for hosts
                os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
        store = dist.FileStore(str(folder / "store"), world_size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=90))
        # A rank that ended its group at once would make another's connecting fail.
        store.set(f"connected {rank}", "")
        store.wait([f"connected {other}" for other in range(world_size)])
        (folder / f"result{rank}").write_bytes(pickle.dumps(function(*args, **kwargs)))
    except BaseException:
        (folder / f"error{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    multiprocessing.util._run_finalizers(0)  # a rank stays for as long as others may read from it
    os._exit(0)
