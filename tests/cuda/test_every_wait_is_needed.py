"""Take each wait or event out of the source in turn. One of the cases must then fail."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest
from gpu_cases import CASES, RANKS
from gpus import THREAD_FAILED, needs_counts, on_gpus

import shardwise

pytestmark = [pytest.mark.gpu, needs_counts]

SOURCE = Path(shardwise.__file__).parent
CALLS = re.compile(
    r"wait_stream|wait_event|synchronize|host_waits_for_copies|wait_for_host_buffer|before_collective|_retire"
    r"|\w+loads_wait_for_compute|compute_waits_for_uploads|note_weights_changed|_?publication\.finish|self\.finish"
)
CORE = ("composable", "construction", "distributed", "offload", "optim", "sharding", "state")


def _waits():
    """Each as its module, the names of its class and function, and its line."""
    for path in sorted(path for folder in CORE for path in (SOURCE / folder).rglob("*.py")):
        tree, module = ast.parse(path.read_text()), ".".join(path.relative_to(SOURCE).with_suffix("").parts)
        for owner in (tree, *(node for node in tree.body if isinstance(node, ast.ClassDef))):
            for function in (node for node in owner.body if isinstance(node, ast.FunctionDef)):
                for node in ast.walk(function):
                    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
                    if is_call and re.search(rf"\b({CALLS.pattern})$", ast.unparse(node.value.func)):
                        yield module, getattr(owner, "name", ""), function.name, node.lineno


class _Remove(ast.NodeTransformer):
    def __init__(self, line):
        self.line = line

    def visit_Expr(self, node):
        return ast.copy_location(ast.Pass(), node) if node.lineno == self.line else node

    def visit_While(self, node):  # it would never end
        return ast.copy_location(ast.Pass(), node) if node.body[0].lineno == self.line else self.generic_visit(node)


def _code_named(code, name):
    return next(inner for inner in code.co_consts if getattr(inner, "co_name", None) == name)


def _without(module_name, class_name, function_name, line, cases):
    module = importlib.import_module(f"shardwise.{module_name}")
    code = compile(_Remove(line).visit(ast.parse(Path(module.__file__).read_text())), module.__file__, "exec")
    owner, code = (getattr(module, class_name), _code_named(code, class_name)) if class_name else (module, code)
    inspect.unwrap(vars(owner)[function_name]).__code__ = _code_named(code, function_name)
    for name in cases:
        CASES[name]()


# Which case to try first, by words in the wait's module, function or line. It only saves time.
LIKELY = {
    "flat_weights __init__": "one rank reads what was unfrozen",
    "state_offload": "published weights are offloaded",
    "weights_changed": "one rank reads alone",
    "_before_forward": "published weights are used past Python",
    "publication start self.finish": "published weights are held",
    "publication start": "offloaded weights are published",
    "__torch_function__": "published weights are held",
    "publication.finish": "published weights are edited",
    "before_collective": "beside another engine",
    "_retire": "memory is not pinned",
    "add_reduced": "offloaded gradients are hooked",
    "_upload.synchronize": "fully_shard with offload",
    "host_buffer": "offloaded gradients add up",
    "pipeline": "offloaded gradients add up",
    "": "all is offloaded",
}


@pytest.mark.parametrize("wait", list(_waits()), ids=lambda wait: f"{wait[0]}:{wait[2]}:{wait[3]}")
def test_a_case_fails_without(wait):
    """test_gpu_training.py shows that each passes with it."""
    module, _, function, line = wait
    text = (SOURCE / module.replace(".", "/")).with_suffix(".py").read_text().splitlines()[line - 1]
    first = next(case for words, case in LIKELY.items() if all(w in module + function + text for w in words.split()))
    with pytest.raises(AssertionError, match=rf"Race|not close|not equal|outgrown|Recursion|codes.*{THREAD_FAILED}"):
        cases = [name for name in sorted(CASES, key=first.__ne__) if RANKS[name] <= RANKS[first]]
        on_gpus(RANKS[first], _without, *wait, cases)
