"""NCCL over gloo. A collective's results are NaN until `wait`, and two communicators may not work at once."""

import functools
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from simulated_cuda import counts, loading, ordering
from simulated_cuda.kernels import on_host

_latest = {}
"""Each communicator's last operation: its stream, the time there, and its line."""
_unfinished = set()


class Work(dist.Work):
    def __init__(self, finish, event, operands):
        super().__init__()
        self._finish, self._event, self._operands = finish, event, operands
        _unfinished.add(self)  # torch keeps the operands alive until `wait`

    def wait(self, timeout=None):
        finish, self._finish = self._finish, None
        if finish:
            finish()
        self._event.wait()
        self._operands = None
        _unfinished.discard(self)
        return True


class ProcessGroupNCCL(dist.ProcessGroup):
    class Options:
        _timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self._store, self._device, self._stream, self._name = store, None, None, None
        self._backend = SimpleNamespace(options=options, supports_splitting=False, supports_coalescing=False)

    _device_types = (torch.device("cuda"),)
    group_name = property(lambda self: self._name)

    def _get_backend(self, device):
        return self._backend

    def _set_group_name(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    def getBackendName(self):
        return "nccl"

    def _set_group_desc(self, description):
        pass

    def _set_sequence_number_for_group(self):
        pass

    def shutdown(self):
        pass

    def _run(self, name, inputs, outputs, start, options=None):
        """`start` is given copies of the inputs and of the outputs, and returns gloo's work."""
        if not all(tensor.is_cuda and tensor.is_contiguous() for tensor in (*inputs, *outputs)):
            raise RuntimeError(f"NCCL's {name} needs contiguous CUDA tensors")
        self._bind((*inputs, *outputs)[0].get_device())
        asynchronous = getattr(options, "asyncOp", True)
        with ordering.lock, torch._C.DisableTorchFunction():
            current, line = ordering.current_stream(self._device), ordering.where()
            stream = self._stream if asynchronous else current
            stream.wait_stream(current)
            self._take_turn(stream, name, line)
            for tensors, writes in ((inputs, False), (outputs, True)):
                for tensor in tensors:
                    ordering.access(stream, tensor, writes, line)
            counts.traffic["network", current.name] += max(sum(t.nbytes for t in side) for side in (inputs, outputs))
            sent, received = ([on_host(tensor).clone() for tensor in side] for side in (inputs, outputs))
            for tensor in outputs:
                on_host(tensor).view(-1).view(torch.uint8).fill_(0xFF)
            event = stream.record_event()
        sending = start(sent, received)

        def finish():
            sending.wait()
            for tensor, value in zip(outputs, received, strict=True):
                on_host(tensor).copy_(value)

        work = Work(finish, event, (inputs, outputs))
        if not asynchronous:
            work.wait()
        return work

    def _bind(self, index):
        if self._device is None:
            self._device, self._stream = index, ordering.Stream(index, name="NCCL")
            if dist.get_world_size() <= loading.DEVICES and self._store.add(f"GPU {index}", 1) > 1:
                raise RuntimeError(f"Duplicate GPU detected: two ranks of a communicator use cuda:{index}")
        elif index != self._device:
            raise RuntimeError(f"this communicator is on cuda:{self._device}, and was given cuda:{index}")

    def _take_turn(self, stream, name, line):
        for group, (other, time, at, event) in _latest.items():
            if group is self:
                stream.wait_event(event)
            elif not stream.is_after(other, time):
                raise ordering.Race(f"{line} and {at} could run at once, on two NCCL communicators")
        stream.launch(f"NCCL {name}")
        _latest[self] = stream, stream.clock[stream], line, stream.record_event()

    def _reduce(self, tensor, operation):
        """In the tensor's own dtype, rank by rank, as a ring rounds."""
        terms = [torch.empty_like(tensor) for _ in range(self.size())]
        gathering = self._gloo.allgather([terms], [tensor])
        kinds = {dist.ReduceOp.MAX: torch.maximum, dist.ReduceOp.MIN: torch.minimum, dist.ReduceOp.PRODUCT: torch.mul}
        combine = next((function for kind, function in kinds.items() if operation == kind), torch.add)

        def result():
            gathering.wait()
            total = functools.reduce(combine, terms)
            return total / self.size() if operation == dist.ReduceOp.AVG else total

        return result

    def allreduce(self, tensors, options=None):
        def start(sent, received):
            result = self._reduce(sent[0], getattr(options, "reduceOp", dist.ReduceOp.SUM))
            return SimpleNamespace(wait=lambda: received[0].copy_(result()))

        return self._run("all_reduce", tensors, tensors, start, options)

    reduce = allreduce

    def reduce_scatter_single(self, output, input, options=None):
        def start(sent, received):
            result = self._reduce(sent[0], getattr(options, "reduceOp", dist.ReduceOp.SUM))
            own = received[0].view(-1)
            return SimpleNamespace(wait=lambda: own.copy_(result().view(self.size(), -1)[self.rank()]))

        return self._run("reduce_scatter", [input], [output], start, options)

    def allgather(self, outputs, inputs, options=None):
        def start(sent, received):
            return self._gloo.allgather([[_bytes(tensor) for tensor in received]], [_bytes(sent[0])])

        return self._run("all_gather", inputs, outputs[0], start, options)

    def all_gather_single(self, output, input, options=None):
        return self.allgather([list(output.view(self.size(), -1))], [input], options)

    def all_to_all_single(self, output, input, output_sizes, input_sizes, options=None):
        def start(sent, received):
            return self._gloo.alltoall_base(received[0], sent[0], output_sizes, input_sizes, c10d.AllToAllOptions())

        return self._run("all_to_all", [input], [output], start, options)

    def broadcast(self, tensors, options):
        def start(_, received):
            return self._gloo.broadcast(_bytes(received[0]), options.rootRank)

        return self._run("broadcast", tensors, tensors, start, options)

    def send(self, tensors, peer, tag):
        return self._run("send", tensors, [], lambda sent, _: self._gloo.send(sent, peer, 0))

    def recv(self, tensors, peer, tag):
        return self._run("recv", [], tensors, lambda _, received: self._gloo.recv(received, peer, 0))

    def barrier(self, opts=None):
        device = torch.device("cuda", ordering.index_of(self._device))
        (work := self.allreduce([torch.zeros(1, device=device)])).wait()
        ordering.current_stream(device).synchronize()
        return work

    # Their names before torch 2.13.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single


def _bytes(tensor):
    return tensor.view(-1).view(torch.uint8)


def install():
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = ProcessGroupNCCL.Options._timeout
