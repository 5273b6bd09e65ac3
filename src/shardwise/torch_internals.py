"""Every private name of torch that Shardwise uses. tests/test_torch_internals.py checks what we rely on of each."""

import contextlib
import ctypes
import functools
import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._compile import _disable_dynamo
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _foreach_supported_types,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)
from torch.utils import _foreach_utils, _python_dispatch, _pytree

_C: Any = torch._C

# Tensors

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
make_wrapper_subclass: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
without_subclass_functions: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
PARAMETER_MARK = "_is_param"
"""`nn.Parameter(t)` sets it on `t.detach()`, and returns that, if `t` is of a subclass."""
PRIVATE_METADATA_CALLS = ("_is_view", "_has_compatible_shallow_copy_type")
REBUILD_TENSOR = {f"torch._utils._rebuild_tensor_v{n}": getattr(torch._utils, f"_rebuild_tensor_v{n}") for n in (2, 3)}
REBUILD_PARAMETER = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
REBUILD_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
tree_map_only = _pytree.tree_map_only


def has_views(tensor: torch.Tensor, besides: int = 0) -> bool:
    """Whether other tensors share its memory, `besides` so many that are known."""
    storage = tensor.untyped_storage()
    owners = 2 + besides  # the tensor, and the storage object
    return bool(_C._storage_Use_Count(storage._cdata) > owners)


def take_gradient_hooks(tensor: Any) -> tuple[Any, Any]:
    """Unhook a leaf. Returns the dicts, or None, of `register_hook` and `register_post_accumulate_grad_hook`."""
    taken = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    if taken[0] is not None:
        tensor._backward_hooks = None
    if taken[1] is not None:
        tensor._post_accumulate_grad_hooks = OrderedDict()  # None would leave them in place
    return taken


def called_from(*modules: str, skipping: tuple[str, ...] = ("shardwise.", "torch.")) -> bool:
    """Whether code of one of these modules made this call, directly or through the packages in `skipping`."""
    frame: Any = sys._getframe(1)
    while frame and not (name := frame.f_globals.get("__name__", "")).startswith(modules):
        frame = frame.f_back if name.startswith(skipping) else None
    return frame is not None


# Operators

TorchDispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
without_dispatch_modes: Callable[[], AbstractContextManager[None]] = _C._DisableTorchDispatch
"""Hides our own bookkeeping from dispatch modes, which would slow it down or record it."""
never_compiled = _disable_dynamo
"""For what leads to the scheduler, which cannot be traced. The public decorator would import the compiler at once."""
set_compiler: Callable[[Any], Any] = _C._dynamo.eval_frame.set_eval_frame
"""Sets what compiles the Python frames that start from now on, or None, and returns what did before."""
foreach_norm, foreach_mul_, foreach_copy_ = torch._foreach_norm, torch._foreach_mul_, torch._foreach_copy_
fused_adam_ = torch._fused_adam_
FOREACH_NORM = torch.ops.aten._foreach_norm.Scalar
UNSCALE_GRADIENTS = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
CAST = torch.ops.aten._to_copy.default
CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")
_FUSED_STEPS = ("aten::_fused_adam_", "aten::_fused_adamw_", "aten::_fused_adagrad_", "aten::_fused_sgd_")
_FOREACH_REDUCTIONS = ("norm", "max", "powsum", "mm")


def leave_uncompiled(function: Callable[..., Any], *, with_callees: bool) -> None:
    """The compiler passes over its frame. Unlike `never_compiled`, this costs a call nothing."""
    frames = _C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))


def compile_from_forward(module: nn.Module) -> None:
    """Make an earlier `module.compile()` start at a `forward` that has been assigned since, as a later one would.

    For its own modules torch 2.14 starts in an extra frame around the call, and would trace through that `forward`.
    """
    for cell in getattr(vars(module).get("_compiled_call_impl"), "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # an empty cell
            if (
                isinstance(frame := cell.cell_contents, types.FunctionType)
                and getattr(frame, "__wrapped__", None) == module._call_impl
            ):
                cell.cell_contents = module._call_impl


class UntracedDispatchMode(TorchDispatchMode):
    """A mode whose handler torch does not guard from the compiler, which costs seconds to import."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_elementwise_on_lists(operation: Any) -> bool:
    """Whether it treats the tensors at each place of its lists together, element by element."""
    name: str = operation._schema.name
    is_foreach = name.startswith("aten::_foreach_") and name.removeprefix("aten::_foreach_") not in _FOREACH_REDUCTIONS
    return is_foreach or name in _FUSED_STEPS or operation is UNSCALE_GRADIENTS


def allow_in_foreach(kind: type) -> None:
    """Let optimizers and clipping choose their multi-tensor paths for this class."""
    lists: list[Any] = [_foreach_supported_types, _foreach_utils._foreach_supported_types]
    for supported in lists:
        supported.append(kind)


def cpu_has_instructions_for(dtype: torch.dtype, *, x86: bool) -> bool:
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    # On x86, oneDNN also accepts bf16 where it has to emulate it.
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and (not x86 or torch.cpu._is_avx512_bf16_supported())


# Autograd

_ANNOUNCEMENT = "shardwise"
current_node: Callable[[], Node] = _C._current_autograd_node
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
node_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
is_profiled: Callable[[], bool] = _C._autograd._profiler_enabled
in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def gradient_is_returned(leaf: torch.Tensor | Node) -> bool:
    """Inside backward: whether `torch.autograd.grad` asked for this leaf, or its node, so that none accumulates."""
    try:
        with torch.enable_grad():
            _C._will_engine_execute_node(leaf if isinstance(leaf, Node) else get_gradient_edge(leaf).node)
    except RuntimeError:
        return True
    return False


def call_when_backward_ends(callback: Callable[[], None]) -> None:
    """Not called if backward raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextlib.contextmanager
def announcing(value: object) -> Iterator[None]:
    """Make `value` known to the hooks of a backward that starts inside, on whichever thread autograd runs them."""
    before = announcement()
    _announce(value)
    try:
        yield
    finally:
        _announce(before)


def _announce(value: object) -> None:
    if _stashing_steals_a_reference():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _C._stash_obj_in_tls(_ANNOUNCEMENT, value)


@functools.cache
def _stashing_steals_a_reference() -> bool:
    """torch 2.11 later drops one that it never took, and so frees an object that is in use."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe := object()))
    count = sys.getrefcount(probe)
    _C._stash_obj_in_tls(_ANNOUNCEMENT, probe)
    return sys.getrefcount(probe) == count


def announcement() -> Any:
    return _C._get_obj_in_tls(_ANNOUNCEMENT) if _C._is_key_in_tls(_ANNOUNCEMENT) else None


saved_tensor_hooks_allowed: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled


def saved_tensor_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]] | None:
    """The pair that is in effect. Such hooks do not nest."""
    return _C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[no-any-return]


# Modules

NormBase = _NormBase
parameters_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
unsaved_buffers_of: Callable[[nn.Module], set[str]] = operator.attrgetter("_non_persistent_buffers_set")
SAVE_TO_STATE_DICT = "_save_to_state_dict"
RESET_PARAMETERS = ("reset_parameters", "_reset_parameters")
COMPILED_PREFIX = "_orig_mod."
MODULE_CALL = "_call_impl"
FSDP_STATE = "_get_fsdp_state"
"""The method of an `FSDPModule` through which torch's own functions reach FSDP2."""


def loads_its_own_way(module: nn.Module) -> bool:
    """Whether `load_state_dict` runs code of this module's, which may resize its buffers."""
    usual = (nn.Module._load_from_state_dict, _NormBase._load_from_state_dict)
    return type(module)._load_from_state_dict not in usual or bool(module._load_state_dict_pre_hooks)


def has_load_hooks(module: nn.Module) -> bool:
    """The same, or code that runs afterwards."""
    return loads_its_own_way(module) or bool(module._load_state_dict_post_hooks)


class ModuleWithOwnApply:
    """Ahead of `FSDPModule` among the bases, it keeps FSDP2's insides out of `to`, `cuda` and the like."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.fsdp import FSDPModule

        return super(FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]


# Optimizers

PRE_HOOKS, POST_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
GLOBAL_PRE_HOOKS, GLOBAL_POST_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
TRACKED_BY_SCHEDULER = "_wrapped_by_lr_sched"
"""On an optimizer's `step`, it tells a scheduler that `note_step` will be called."""
STEP_METHODS = ("step", "_init_group")


class OptimizerWithoutHookedStep(Optimizer):
    """torch does not fire the step hooks around this class's `step`."""

    def _patch_step_function(self) -> None:
        pass


def note_step(optimizer: Any) -> None:
    """torch's schedulers warn unless they see that their optimizer has stepped."""
    optimizer._opt_called = True


def leave_unscaling_to_grad_scaler(optimizer: Any) -> None:
    """After `fused=True`, GradScaler would leave unscaling to the step."""
    optimizer._step_supports_amp_scaling = False


# Process groups


def all_process_groups() -> list[dist.ProcessGroup]:
    """Those that this rank is in."""
    return list(dist.distributed_c10d._world.pg_map)


def collectives_so_far(group: dist.ProcessGroup) -> int:
    """A number that grows with each collective of the group, or 0 if its backend does not count."""
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:
        return 0


def default_timeout() -> timedelta:
    world: Any = dist.group.WORLD
    timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
    return timeout


def mesh_without_groups(device_type: str, ranks: torch.Tensor, names: Sequence[str]) -> DeviceMesh:
    """A mesh that connects nothing, and needs no process group."""
    return DeviceMesh(
        device_type, ranks, mesh_dim_names=tuple(names), _init_backend=False, _rank=int(ranks.flatten()[0])
    )


# Pipelines


def pipeline_order(schedule: str, ranks: int, chunks: int, micro_batches: int) -> list[list[tuple[int, str, int]]]:
    """For each rank, the chunk, kind and micro-batch of every action of one of torch's schedules."""
    from torch.distributed.pipelining import schedules

    kind: Any = schedules.get_schedule_class(schedule)
    stage = SimpleNamespace(num_stages=ranks * chunks, group_size=ranks, group_rank=0, submod=None)
    made = kind(stage if issubclass(kind, schedules.PipelineScheduleSingle) else [stage] * chunks, micro_batches)
    return [
        [
            (part.stage_index, part.computation_type.value, part.microbatch_index)
            for action in filter(None, made.pipeline_order[rank])
            for part in action.sub_actions or [action]
        ]
        for rank in range(ranks)
    ]
