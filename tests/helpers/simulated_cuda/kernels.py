"""A CUDA kernel for each of torch's CPU kernels, which runs that one on the same memory."""

import contextlib
import ctypes
import warnings

import torch

from simulated_cuda import counts, loading, ordering

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_HOST = torch.device("cpu")
_ONLY_GEOMETRY = {"set_", "is_set_to", "resize_", "resize_as_"}
_TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
_SYNC = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "bincount"}
_library = torch.library.Library("aten", "IMPL")
_generators = {}


def _pointer(value):
    return ctypes.c_void_p(value._cdata)


def on_host(tensor):
    """The same memory as a CPU tensor, unchecked."""
    view = torch.empty(0, dtype=tensor.dtype, device=_HOST)
    loading.shim.view_on_host(_pointer(view), _pointer(tensor))
    return view


def generator(device=None):
    """Each device draws other numbers from a seed than the CPU does."""
    index = ordering.index_of(device)
    return _generators.get(index) or _generators.setdefault(index, torch.Generator().manual_seed(index))


@contextlib.contextmanager
def _drawing_on(index):
    own, before = generator(index), torch.default_generator.get_state()
    torch.default_generator.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(before)


def resize_storage(storage, size):
    index = storage.device.index
    loading.shim.label_storage(_pointer(storage), -1)
    kept = min(storage.nbytes(), size)
    torch._C.StorageBase.resize_(storage, size)
    storage[kept:].fill_(0xFF)
    loading.shim.label_storage(_pointer(storage), index)
    ordering.allocate(storage, index)
    return storage


def _change_geometry(operation, args, kwargs):
    tensor = args[0]
    if operation is torch.ops.aten.set_.default:
        return tensor.set_(tensor.new_empty(0))
    result = operation.redispatch(_CPU, *args, **kwargs)
    if (storage := tensor.untyped_storage()).device.type == "cpu":  # it has grown
        loading.shim.label_storage(_pointer(storage), tensor.get_device())
        ordering.allocate(storage, tensor.get_device())
    return result


class _Launch:
    """One operation's operands on their way to the CPU kernel, and its results on their way back."""

    def __init__(self, name):
        self.name, self.index = name, None
        self.operands, self.originals, self.outputs = [], {}, []

    def lower(self, value, writes, is_output=False):
        if isinstance(value, list | tuple):
            return [self.lower(item, writes, is_output) for item in value]
        if isinstance(value, torch.device):
            self._use(ordering.index_of(value))
            return _HOST
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cuda:
            if self.name not in _TAKE_HOST_INDICES and (value.dim() or writes):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but found cuda and cpu: {self.name}"
                )
            return value
        self._use(value.get_device())
        if is_output and not value.numel():
            self.outputs.append((view := torch.empty(0, dtype=value.dtype, device=_HOST), value))
        else:
            view = on_host(value)
            self.operands.append((value, writes, not is_output))
        self.originals[id(view)] = value, view
        return view

    def _use(self, index):
        if self.index not in (None, index):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:{self.index}, {index}")
        self.index = index

    def lift(self, result):
        if isinstance(result, list | tuple):
            return type(result)([self.lift(item) for item in result])
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) in self.originals:
            return self.originals[id(result)][0]
        if not result.untyped_storage().resizable() or torch._C._storage_Use_Count(result.untyped_storage()._cdata) > 2:
            result = result.clone()
        loading.shim.label_tensor(_pointer(result), self.index)
        ordering.allocate(result.untyped_storage(), self.index)
        self.operands.append((result, True, False))
        return result

    def report(self):
        stream, line = ordering.current_stream(self.index), ordering.where()
        stream.launch(self.name)
        for tensor, writes, reads in self.operands:
            ordering.access(stream, tensor, writes, line)
            counts.traffic["device", stream.name] += tensor.nbytes * (writes + reads)
        if self.name in _SYNC:
            stream.synchronize()


def _kernel(operation):
    name, arguments = operation._schema.name.removeprefix("aten::"), operation._schema.arguments
    written = {argument.name: bool(argument.alias_info and argument.alias_info.is_write) for argument in arguments}
    outputs = {argument.name for argument in arguments if argument.is_out}
    outputs |= {"self"} if name in ("fill_", "zero_", "_foreach_copy_") else set()
    draws = torch.Tag.nondeterministic_seeded in operation.tags

    def run(*args, **kwargs):
        with ordering.lock, torch._C.DisableTorchFunction():
            if operation.is_view:
                return operation.redispatch(_CPU, *args, **kwargs)
            if name in _ONLY_GEOMETRY:
                return _change_geometry(operation, args, kwargs)
            launch = _Launch(name)
            args = [launch.lower(v, written[key], key in outputs) for v, key in zip(args, written, strict=False)]
            kwargs = {key: launch.lower(value, written[key], key in outputs) for key, value in kwargs.items()}
            for tensor, *_ in launch.operands:
                if tensor.numel() and not tensor.untyped_storage().nbytes():
                    raise ordering.Race(f"{ordering.where()} uses a tensor whose memory has been freed")
            with _drawing_on(launch.index) if draws else contextlib.nullcontext():
                result = operation(*args, **kwargs)
            if name.startswith("empty"):
                result.untyped_storage().fill_(0xFF)
                return launch.lift(result)
            for grown, tensor in launch.outputs:
                on_host(tensor.resize_(grown.shape)).copy_(grown)
                launch.operands.append((tensor, True, False))
            result = launch.lift(result)
            launch.report()
            return result

    return run


def _copy(target, source, non_blocking=False):
    with ordering.lock, torch._C.DisableTorchFunction():
        source = torch.as_tensor(source, device=None if torch.is_tensor(source) else _HOST)
        if not target.numel():
            return target
        device, host = (target, source) if target.is_cuda else (source, target)
        stream, line = ordering.current_stream(device.get_device()), ordering.where()
        stream.launch("copy_" if host.is_cuda else "copy between host and device")
        ordering.access(stream, device, device is target, line)
        if host.is_cuda:
            if source.device == target.device:  # torch orders a copy between two devices with both their streams
                ordering.access(stream, source, False, line)
            else:
                stream.wait_stream(other := ordering.current_stream(source.device))
                other.wait_stream(stream)
            counts.traffic["device", stream.name] += target.nbytes + source.nbytes
            on_host(target).copy_(on_host(source))
            return target
        counts.traffic["to device" if device is target else "to host", stream.name] += host.nbytes
        # torch converts on the host, through a temporary that is not pinned.
        direct = host.is_pinned() and host.is_contiguous() and (host.dtype, host.shape) == (device.dtype, device.shape)
        counts.pageable[line] += 0 if direct else host.nbytes
        if non_blocking and direct and device is target:
            on_host(target).copy_(ordering.queue_copy(stream, source.detach()))
        elif non_blocking and direct:
            ordering.queue_copy(stream, target.data, on_host(source))
        else:
            stream.synchronize()
            on_host(target).copy_(source) if device is target else target.copy_(on_host(source))
        return target


def _record_stream(tensor, stream):
    ordering.block_of(tensor)[0].recorded.add(stream)


def install():
    names = set(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
    multi_tensor = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::_foreach_")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for full in names | (multi_tensor - {"aten::_foreach_copy_"}):
            if full.startswith("aten::") and full != "aten::copy_":
                name, _, overload = full.removeprefix("aten::").partition(".")
                operation = getattr(getattr(torch.ops.aten, name), overload or "default")
                _library.impl(operation, _kernel(operation), "CUDA")
        _library.impl("copy_", _copy, "CUDA")
        on_one_device = _kernel(torch.ops.aten._foreach_copy_.default)

        def copy_all(targets, sources, non_blocking=False):
            if len({tensor.device for tensor in (*targets, *sources)}) == 1:
                return on_one_device(targets, sources)
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking)
            return None

        _library.impl("_foreach_copy_", copy_all, "CUDA")
    torch.Tensor.record_stream = _record_stream
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda self, size: (resize_storage if self.is_cuda else resize)(self, size)
