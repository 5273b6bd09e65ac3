"""Streams and events, and the check that no two accesses to one piece of memory could run at once.

Each stream has a vector clock: how much of every stream's work must have ended before its next operation starts.
Device memory remembers its accesses, and its end is one too, since torch's allocator reuses it at once on the stream
that allocated it. The host's own accesses to pinned memory cannot be seen, so they are caught by value: the target of
a queued copy holds NaN until the host has waited for it, and neither end may change meanwhile.
"""

import ctypes
import os
import sys
import threading
import warnings
import weakref
from dataclasses import dataclass

import numpy as np
import torch

from simulated_cuda import counts, loading

lock = threading.RLock()
checks_pinned_memory = True
"""Benchmarks of large models switch it off, since it copies what is in flight."""
warns_of_syncs = False
_host = {}
_unraised = []
_streams = weakref.WeakSet()
_defaults = {}
_local = threading.local()
_SKIPPED = (os.path.dirname(__file__), os.path.dirname(torch.__file__), os.path.dirname(os.__file__) + "/contextlib")


class Race(BaseException):
    """No `except Exception` may hide it."""


def where():
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_SKIPPED):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/shardwise/')[2]}:{frame.f_lineno}"


def index_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return loading.shim.get_device() if index is None or index < 0 else index


def _merge(clock, other):
    for stream, time in other.items():
        if clock.get(stream, 0) < time:
            clock[stream] = time


class Stream:
    def __init__(self, device=None, priority=0, *, name=None):
        self.device_index = index_of(device)
        self.device = torch.device("cuda", self.device_index)
        self.name = name or sys._getframe(1).f_code.co_name.strip("_")
        self.clock = {}
        self.owed = []
        """Work of other streams on memory that has been freed, which this one's next operation may be given."""
        self.cuda_stream = self.stream_id = 0 if name == "compute" else id(self)
        _streams.add(self)

    def launch(self, name):
        with lock:
            raise_late_faults()
            _merge(self.clock, _host)
            owed, self.owed = self.owed, []
            for other, time, message in owed:
                if not self.is_after(other, time):
                    raise Race(message)
            self.clock[self] = self.clock.get(self, 0) + 1
            counts.launches[self.name, name] += 1

    def is_after(self, other, time):
        return max(self.clock.get(other, 0), _host.get(other, 0)) >= time

    def wait_stream(self, other):
        with lock:
            _merge(self.clock, other.clock)

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        if warns_of_syncs:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        host_waits_for(self.clock)

    def query(self):
        return all(_host.get(stream, 0) >= time for stream, time in self.clock.items())

    def is_capturing(self):
        return False

    def __enter__(self):
        self._before = current_stream(self.device_index)
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(self._before)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock = {}

    def record(self, stream=None):
        with lock:
            self.clock = dict((stream or current_stream()).clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        host_waits_for(self.clock)

    query = Stream.query  # as late as CUDA allows


def default_stream(device=None):
    index = index_of(device)
    return _defaults.get(index) or _defaults.setdefault(index, Stream(index, name="compute"))


def current_stream(device=None):
    index = index_of(device)
    return vars(_local).get(index) or default_stream(index)


def set_stream(stream):
    vars(_local)[stream.device_index] = stream


def synchronize(device=None):
    everything = Event()
    with lock:
        for stream in list(_streams):
            _merge(everything.clock, stream.clock)
    everything.synchronize()


def raise_late_faults():
    if _unraised:
        message = "\n".join(_unraised)
        _unraised.clear()
        raise Race(message)


# Device memory


def extent(tensor):
    """The first byte of its storage that it touches, and the one after the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.element_size()
    return start, start + (last + 1) * tensor.element_size()


class Block:
    """One allocation on a device."""

    def __init__(self, storage, index):
        self.index, self.address, self.size = index, storage.data_ptr(), storage.nbytes()
        self.stream, self.made_at = current_stream(index), where()
        self.recorded = {self.stream}
        # Its last owner's work may still be running.
        self.latest = {self.stream: self.stream.clock.get(self.stream, 0)}
        self.accesses = {self.stream: {(0, self.size, True): (self.latest[self.stream], self.made_at)}}
        counts.allocated[index] += self.size
        counts.peak[index] = max(counts.peak[index], counts.allocated[index])

    def access(self, stream, start, stop, writes, line):
        for other, latest in self.latest.items():
            if other is not stream and not stream.is_after(other, latest):
                for (first, last, wrote), (time, at) in self.accesses[other].items():
                    if (wrote or writes) and first < stop and start < last and not stream.is_after(other, time):
                        raise Race(
                            f"{line} {'writes' if writes else 'reads'} on the {stream.name} stream, with no wait for "
                            f"the {'write' if wrote else 'read'} of {at} on the {other.name} stream"
                        )
        self.latest[stream] = stream.clock[stream]
        self.accesses.setdefault(stream, {})[start, stop, writes] = stream.clock[stream], line

    def free(self):
        counts.allocated[self.index] -= self.size
        for other, latest in self.latest.items():
            if self.size and other not in self.recorded and not self.stream.is_after(other, latest):
                line = max(self.accesses[other].values())[1]
                message = (
                    f"memory from {self.made_at} is freed for reuse on the {self.stream.name} stream, "
                    f"with no wait for {line} on the {other.name} stream"
                )
                self.stream.owed.append((other, latest, message))


blocks = {}


def allocate(storage, index):
    """It may have been resized, which frees its former memory."""
    with lock:
        if former := blocks.get(storage._cdata):
            former.free()
        else:
            weakref.finalize(storage, _free, storage._cdata).atexit = False
        blocks[storage._cdata] = Block(storage, index)


def _free(key):
    with lock:
        blocks.pop(key).free()


def block_of(tensor):
    """With the tensor's storage's place in it: a storage may be a slice of another."""
    storage = tensor.untyped_storage()
    if block := blocks.get(storage._cdata):
        return block, 0
    block = block_at(storage.data_ptr())
    vars(storage)["simulated"] = block, storage.data_ptr() - block.address
    return storage.simulated


def block_at(address):
    return next(block for block in list(blocks.values()) if 0 <= address - block.address < block.size)


def access(stream, tensor, writes, line):
    if tensor.numel():
        block, offset = getattr(tensor.untyped_storage(), "simulated", None) or block_of(tensor)
        start, stop = extent(tensor)
        if stop > tensor.untyped_storage().nbytes():
            raise Race(f"{line} uses a tensor whose memory has been freed")
        block.access(stream, offset + start, offset + stop, writes, line)


# Pinned memory


@dataclass(eq=False)
class _Flight:
    stream: Stream
    time: int
    line: str
    start: int
    memory: np.ndarray
    seen: np.ndarray
    """What the host must still find there when the copy ends."""
    arriving: np.ndarray | None
    keeps_alive: torch.Tensor

    def shared_with(self, other):
        start, stop = max(self.start, other.start), min(self.start + len(self.memory), other.start + len(other.memory))
        return start < stop and tuple(slice(start - each.start, stop - each.start) for each in (self, other))

    def check(self):
        if not np.array_equal(self.memory, self.seen):
            _unraised.append(f"the host wrote to pinned memory under the queued copy of {self.line}")
            self.seen = self.memory.copy()


_flights = []


def queue_copy(stream, pinned, arriving=None):
    """Note a copy of contiguous host memory. Returns its values as the device finds them."""
    if not checks_pinned_memory:
        return pinned if arriving is None else pinned.copy_(arriving)
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * pinned.nbytes).from_address(pinned.data_ptr()))
    values = None if arriving is None else arriving.contiguous().view(-1).view(torch.uint8).numpy().copy()
    new = _Flight(stream, stream.clock[stream], where(), pinned.data_ptr(), memory, memory.copy(), values, pinned)
    found = memory.copy()
    overlapping = [(flight, parts) for flight in _flights if (parts := new.shared_with(flight))]
    for flight, (own, theirs) in overlapping:
        flight.check()
        if (flight.arriving is not None or values is not None) and not stream.is_after(flight.stream, flight.time):
            raise Race(f"the copies of {new.line} and {flight.line} use the same pinned memory with no wait between")
        if flight.arriving is not None:
            found[own] = flight.arriving[theirs]
    _flights.append(new)
    if values is not None:
        memory[:] = 0xFF
        for flight in (new, *(flight for flight, _ in overlapping)):
            flight.seen = flight.memory.copy()
    return torch.from_numpy(found).view(pinned.dtype).view(pinned.shape)


def host_waits_for(clock):
    with lock:
        counts.syncs[where()] += 1
        _merge(_host, clock)
        ended = [flight for flight in _flights if _host.get(flight.stream, 0) >= flight.time]
        for flight in ended:
            flight.check()
        for flight in ended:
            _flights.remove(flight)
            if flight.arriving is not None:
                flight.memory[:] = flight.arriving
                for later, (own, _) in ((f, parts) for f in _flights if (parts := flight.shared_with(f))):
                    if later.arriving is not None and later not in ended:
                        flight.memory[own] = 0xFF
                    later.seen = later.memory.copy()
        raise_late_faults()
