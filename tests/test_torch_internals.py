"""The behaviour that we rely on behind each private name of torch, and that no other file uses one."""

import ast
import io
import pickletools
import re
import sys
import warnings
import zipfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from ranks import run_ranks
from torch import nn, optim
from torch.distributed.fsdp import FSDPModule
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise import torch_internals as internals

SOURCE = Path(internals.__file__)
aten = torch.ops.aten


def test_no_other_file_uses_a_private_name_of_torch():
    module = nn.Linear(1, 1)
    known = [torch, torch.Tensor, torch.autograd.graph.Node, aten, torch.ops.aten.add.Tensor, module]
    private = {name for each in (*known, optim.SGD(module.parameters())) for name in dir(each)}
    private = {name for name in private if re.fullmatch(r"_[A-Za-z]\w*[a-zA-Z0-9]_?", name)}
    uses = []
    for path in set(SOURCE.parent.rglob("*.py")) - {SOURCE}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr in private:
                # Our own attributes, and those of MindSpore's cells and tensors, may have the same names.
                is_ours = ast.unparse(node.value) == "self" or (
                    "mindspore" in path.parts and ast.unparse(node.value) in ("cell", "tensor")
                )
                uses += [] if is_ours else [f"{path.name}: {ast.unparse(node)}"]
            elif isinstance(node, ast.Constant) and node.value in private:
                uses.append(f"{path.name}: {node.value!r}")
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = [f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".") for alias in node.names]
                uses += [f"{path.name}: {name}" for name in names if name.startswith("torch.") and "._" in name]
    assert uses == []


def test_every_name_is_tested_here():
    tree = ast.parse(SOURCE.read_text())
    targets = [t for node in tree.body for t in getattr(node, "targets", [getattr(node, "target", None)]) if t]
    names = {name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)}
    names |= {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    tested = set(re.findall(r"internals\.(\w+)", Path(__file__).read_text()))
    assert {name for name in names if not name.startswith("_")} - tested == set()


def test_versions_bases_and_views():
    tensor = torch.zeros(4)
    assert not internals.has_views(tensor)
    view, probe = tensor[1:], tensor.detach()
    probe.data = torch.empty(0)
    assert internals.has_views(tensor)
    assert internals.base_of(view) is tensor
    tensor.data.add_(1)
    assert internals.version_of(tensor) == 0
    view.add_(1)
    assert internals.version_of(tensor) == internals.version_of(probe) == 1


class Watched(torch.Tensor):
    calls = ()

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        Watched.calls += (func.__name__,)
        return super().__torch_function__(func, types, args, kwargs)


class Hollow(torch.Tensor):
    __torch_function__ = internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise LookupError(func)


def _operator_behind(call):
    with pytest.raises(LookupError) as caught:
        call(internals.make_wrapper_subclass(Hollow, (1, 1, 2, 2), dtype=torch.float32))
    return caught.value.args[0]


def test_subclasses():
    tensor = torch.ones(2).as_subclass(Watched)
    Watched.calls = ()
    with internals.without_subclass_functions():
        assert type(tensor + 1) is torch.Tensor
    assert Watched.calls == ()
    tensor._is_view(), torch._has_compatible_shallow_copy_type(tensor, tensor)
    assert Watched.calls == internals.PRIVATE_METADATA_CALLS
    assert vars(nn.Parameter(tensor)) == {internals.PARAMETER_MARK: True}


def test_operators_that_calls_arrive_as():
    one = torch.ones(())
    assert _operator_behind(torch.Tensor.double) is internals.CAST
    assert _operator_behind(lambda t: nn.functional.scaled_dot_product_attention(t, t, t)) is internals.CPU_ATTENTION
    assert "grad_out" in [argument.name for argument in internals.schema_of(internals.CPU_ATTENTION_BACKWARD).arguments]
    assert (
        _operator_behind(lambda t: torch._amp_foreach_non_finite_check_and_unscale_([t], one, one))
        is internals.UNSCALE_GRADIENTS
    )
    assert _operator_behind(lambda t: nn.utils.get_total_norm([t])) is aten.linalg_vector_norm.default
    internals.allow_in_foreach(Hollow)
    assert _operator_behind(lambda t: nn.utils.get_total_norm([t])) is internals.FOREACH_NORM
    assert internals.schema_of(aten.add_.Tensor).arguments[0].alias_info.is_write


def test_list_operators_that_count_as_elementwise_keep_the_shape():
    checked = 0
    for name in {name.split("::")[1].split(".")[0] for name in torch._C._dispatch_get_all_op_names()}:
        if name.startswith("_foreach_") and not name.endswith("_") and hasattr(torch, name):
            for arguments in ([], [2], [[torch.ones(3, 2)]], [[torch.ones(2, 3)]] * 2, [[torch.ones(2, 3)]]):
                try:
                    (result,) = getattr(torch, name)([torch.ones(2, 3)], *arguments)
                except (TypeError, RuntimeError):
                    continue
                operator = getattr(getattr(aten, name), getattr(aten, name).overloads()[0])
                assert internals.is_elementwise_on_lists(operator) == (result.shape == (2, 3)), name
                checked += 1
    assert checked > 40


def test_multi_tensor_operations():
    weight, twin, moments = torch.ones(3), nn.Parameter(torch.ones(3)), torch.zeros(2, 3)
    internals.foreach_copy_([moments[0]], [torch.full((3,), 2).half()])
    internals.foreach_mul_([moments[0]], 0.5)
    assert internals.foreach_norm([moments[0]], 1) == (3,)
    twin.grad, options = torch.arange(3.0), {"weight_decay": 0, "eps": 1e-8, "amsgrad": False, "maximize": False}
    state = [[moment] for moment in moments.zero_()]
    internals.fused_adam_(
        [weight], [twin.grad], *state, [], [torch.ones(())], lr=0.1, beta1=0.9, beta2=0.999, **options
    )
    optim.Adam([twin], 0.1).step()
    torch.testing.assert_close(weight, twin.detach())


def test_dispatch_modes():
    seen = []

    class Mode(internals.UntracedDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    tensor = torch.ones(2)
    with Mode() as mode:
        assert internals.dispatch_modes() == [mode]
        tensor.neg()
        with internals.without_dispatch_modes():
            tensor.abs()
    assert seen == [aten.neg.default]
    assert issubclass(Mode, internals.TorchDispatchMode)
    assert not hasattr(Mode.__torch_dispatch__, "__wrapped__")


def test_what_is_never_compiled_runs_eagerly():
    inner = internals.never_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: (x + 1, torch.compiler.is_compiling(), inner()), backend="eager")(torch.ones(1))[
        1:
    ] == (True, False)


def test_cpu_instructions_are_known_for_both_half_dtypes():
    for dtype in (torch.float16, torch.bfloat16):
        assert internals.cpu_has_instructions_for(dtype, x86=True) <= internals.cpu_has_instructions_for(
            dtype, x86=False
        )


def test_backward_is_seen_from_inside():
    leaf, events = torch.ones(2, requires_grad=True), []
    first = internals.next_node_number()
    loss = (leaf * 2).sum()
    assert internals.node_number(loss.grad_fn) == first + 1

    def hook(_):
        internals.call_when_backward_ends(lambda: events.append("ended"))
        events.append((internals.in_backward(), internals.announcement(), internals.gradient_is_returned(leaf)))

    leaf.register_hook(hook)
    loss.grad_fn.register_prehook(lambda _: events.append(internals.current_node().name()))
    with internals.announcing("this"):
        loss.backward(retain_graph=True)
    torch.autograd.grad(loss, leaf)
    assert events == ["SumBackward0", (True, "this", False), "ended", "SumBackward0", (True, None, True), "ended"]
    assert not internals.in_backward()


def test_a_module_that_was_compiled_earlier_starts_at_an_assigned_forward():
    traced, module = [], torch.nn.Sequential(torch.nn.Tanh())
    module.compile(backend="eager")

    def forward(x):
        traced.append(torch.compiler.is_compiling())
        return x + 1

    internals.leave_uncompiled(forward, with_callees=False)
    module.forward = forward
    internals.compile_from_forward(module)
    assert module(torch.ones(())) == 2 and traced == [False]


def test_an_announcement_leaves_the_references_to_its_value_as_they_were():
    values = [object()] * 10
    count = sys.getrefcount(values[0])
    with internals.announcing(values[0]), internals.announcing("inner"):
        pass
    after = sys.getrefcount(values[0])
    assert after == count


def test_hooks_can_be_taken_off_a_leaf_and_their_handles_still_work():
    leaf = torch.ones(2, requires_grad=True)
    handle = leaf.register_hook(lambda gradient: gradient * 0)
    leaf.register_post_accumulate_grad_hook(lambda tensor: 1 / 0)
    hooks, post_hooks = internals.take_gradient_hooks(leaf)
    leaf.sum().backward()
    handle.remove()
    assert (leaf.grad.tolist(), len(hooks), len(post_hooks)) == ([1, 1], 0, 1)


def test_what_surrounds_a_call():
    assert (internals.saved_tensor_hooks_allowed(), internals.is_profiled(), internals.in_func_transform()) == (
        True,
        False,
        False,
    )
    with torch.autograd.graph.save_on_cpu(), torch.profiler.profile(acc_events=True):
        assert len(internals.saved_tensor_hooks()) == 2 and internals.is_profiled()
    assert internals.saved_tensor_hooks() is None
    assert torch.func.grad(lambda x: x * internals.in_func_transform())(torch.ones(())) == 1
    callers = []
    nn.Identity().apply(
        lambda _: callers.append(
            [internals.called_from(name, skipping=(__name__, "shardwise.")) for name in ("torch.nn", "torch.optim")]
        )
    )
    assert callers == [[True, False]]


def test_modules():
    module = nn.Sequential(nn.BatchNorm1d(1))
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert isinstance(module[0], internals.NormBase)
    assert internals.children_of(module) == {"0": module[0]}
    assert list(internals.parameters_of(module[0])) == ["weight", "bias"]
    assert set(internals.buffers_of(module)) == internals.unsaved_buffers_of(module) == {"scratch"}
    setattr(module[0], internals.SAVE_TO_STATE_DICT, lambda state, prefix, keep_vars: state.update(own=prefix))
    assert module.state_dict() == {"own": "0."}
    assert not any(map(internals.loads_its_own_way, module.modules()))
    module.register_load_state_dict_pre_hook(print)
    assert internals.loads_its_own_way(module)
    assert internals.loads_its_own_way(nn.InstanceNorm1d(1))
    plain = nn.PReLU()
    assert not internals.has_load_hooks(plain)
    plain.register_load_state_dict_post_hook(print)
    assert internals.has_load_hooks(plain)
    assert all(map(hasattr, (nn.Linear, nn.MultiheadAttention), internals.RESET_PARAMETERS))
    assert list(torch.compile(nn.PReLU()).state_dict()) == [f"{internals.COMPILED_PREFIX}weight"]
    setattr(module, internals.MODULE_CALL, lambda: "hooked")
    assert module() == "hooked"


def test_frames_can_be_kept_from_the_compiler():
    graphs = []

    def inner(x):
        return x.sin()

    def passed_over(x):
        return inner(x.cos())

    def hidden(x):
        return inner(x.cos())

    def switching(x):
        compiler = internals.set_compiler(None)
        x = inner(x)
        internals.set_compiler(compiler)
        return x

    for function in (passed_over, hidden, switching):
        internals.leave_uncompiled(function, with_callees=function is hidden)
        torch.compiler.reset()
        torch.compile(function, backend=lambda graph, _: graphs.append(graph.code) or graph)(torch.ones(1))
    assert len(graphs) == 1 and "sin" in graphs[0] and "cos" not in graphs[0]


def test_an_fsdp_module_can_do_without_fsdps_state():
    class Module(internals.ModuleWithOwnApply, FSDPModule, nn.PReLU):
        pass

    module = nn.PReLU()
    module.__class__ = Module
    assert module.double().weight.dtype == torch.float64
    setattr(module, internals.FSDP_STATE, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        module.reshard()


def test_optimizers():
    optimizer = optim.Adam(nn.PReLU().parameters(), fused=True)
    hooks = [
        (optimizer.register_step_pre_hook, vars(optimizer)[internals.PRE_HOOKS]),
        (optimizer.register_step_post_hook, vars(optimizer)[internals.POST_HOOKS]),
        (register_optimizer_step_pre_hook, internals.GLOBAL_PRE_HOOKS),
        (register_optimizer_step_post_hook, internals.GLOBAL_POST_HOOKS),
    ]
    for register, table in hooks:
        with register(print):
            assert print in table.values()
    assert all(hasattr(optim.Adam, name) for name in internals.STEP_METHODS)
    assert optimizer._step_supports_amp_scaling
    internals.leave_unscaling_to_grad_scaler(optimizer)
    assert not optimizer._step_supports_amp_scaling
    schedule = optim.lr_scheduler.StepLR(optimizer, 1)
    assert hasattr(optimizer.step, internals.TRACKED_BY_SCHEDULER)
    internals.note_step(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        schedule.step()

    class Quiet(internals.OptimizerWithoutHookedStep):
        def step(self):
            return "stepped"

    quiet = Quiet(nn.PReLU().parameters(), {})
    quiet.register_step_pre_hook(lambda *_: 1 / 0)
    assert quiet.step() == "stepped"


def test_pickles_name_these_functions():
    marked, tagged, file = nn.Parameter(torch.ones(1)), torch.ones(1), io.BytesIO()
    marked.note = tagged.note = 1
    torch.save([nn.Parameter(torch.ones(1)), marked, tagged, torch.ones(1).to(torch.float8_e5m2)], file)
    program = zipfile.ZipFile(file).read("archive/data.pkl")
    named = {argument.replace(" ", ".") for code, argument, _ in pickletools.genops(program) if code.name == "GLOBAL"}
    assert named >= {*internals.REBUILD_TENSOR, *internals.REBUILD_PARAMETER, internals.REBUILD_SUBCLASS}
    assert internals.tree_map_only(int, str, {"a": [1, 2.0]}) == {"a": ["1", 2.0]}


def _default_timeout():
    return internals.default_timeout()


def _count_collectives():
    group = torch.distributed.new_group([0])
    assert internals.all_process_groups() == [torch.distributed.group.WORLD, group]
    before = internals.collectives_so_far(group)
    torch.distributed.all_reduce(torch.ones(1))
    assert internals.collectives_so_far(group) == before
    torch.distributed.all_reduce(torch.ones(1), group=group)
    assert internals.collectives_so_far(group) > before


def test_each_group_counts_its_collectives():
    run_ranks(1, _count_collectives)


def test_the_orders_of_pipeline_schedules():
    first, last = internals.pipeline_order("1F1B", 2, 1, 2)
    assert first[:4] == [(0, "F", 0), (0, "F", 1), (0, "B", 0), (0, "B", 1)]
    assert [kind for _, kind, _ in last[:4]] == ["F", "B", "F", "B"]
    for order, chunks in zip(internals.pipeline_order("DualPipeV", 2, 2, 4), ({0, 3}, {1, 2}), strict=True):
        assert {chunk for chunk, _, _ in order} == chunks and {kind for _, kind, _ in order} <= set("FBIW")


def test_process_groups():
    assert run_ranks(1, _default_timeout) == [timedelta(seconds=90)]
    mesh = internals.mesh_without_groups("cpu", torch.arange(4, 10).view(2, 3), ["a", "b"])
    assert (mesh.shape, mesh.mesh_dim_names, mesh.mesh.tolist()) == ((2, 3), ("a", "b"), [[4, 5, 6], [7, 8, 9]])
