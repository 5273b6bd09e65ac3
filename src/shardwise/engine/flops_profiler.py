"""DeepSpeed's FLOPs profiler, on torch's counter, which counts matrix products, convolutions and attention."""

import contextlib
import functools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from shardwise import torch_internals as internals
from shardwise.errors import UsageError
from shardwise.platforms.pytorch.methods import WrappedMethod
from shardwise.platforms.pytorch.platform import has_forward

_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3, "": 1, "m": 1e-3, "u": 1e-6}


class FlopsProfiler:
    """Counts what a model's forward passes do between `start_profile` and `stop_profile`.

    Args:
        model: A plain or a sharded module, or an engine.
        ds_engine: Accepted for DeepSpeed's sake.
        recompute_fwd_factor: The share of forward that backward runs again, for the printed cost of training.
    """

    def __init__(self, model: nn.Module, ds_engine: Any = None, recompute_fwd_factor: float = 0.0) -> None:
        self.model = model
        self.recompute_fwd_factor = recompute_fwd_factor
        self.counts_evaluation = True
        """Whether passes without gradients count."""
        self._wrapped: list[WrappedMethod] = []
        self._counter: FlopCounterMode | None = None
        self._running: list[nn.Module] = []
        self._ignored: tuple[type, ...] = ()
        self.reset_profile()

    def start_profile(self, ignore_list: Collection[type] | None = None) -> None:
        """Start from zero.

        Args:
            ignore_list: Classes of modules whose own operations do not count.
        """
        self.stop_profile()
        self.reset_profile()
        self._ignored = tuple(ignore_list or ())
        for module in filter(has_forward, self.model.modules()):
            self._wrapped.append(WrappedMethod(module, "forward", functools.partial(self._measure, module)))

    def stop_profile(self) -> None:
        """Stop counting, and keep the counts."""
        while self._wrapped:
            self._wrapped.pop().remove()

    def reset_profile(self) -> None:
        """Set the counts to zero."""
        self._own_flops = Counter[nn.Module]()
        self._seconds: dict[nn.Module, float] = defaultdict(float)
        self._total_seconds = 0.0

    def end_profile(self) -> None:
        """Stop counting, and drop the counts."""
        self.stop_profile()
        self.reset_profile()

    def get_total_flops(self, as_string: bool = False) -> int | str:
        """Floating-point operations, as a number or, with `as_string`, as text."""
        flops = self._flops(self.model)
        return number_to_string(flops) if as_string else flops

    def get_total_macs(self, as_string: bool = False) -> int | str:
        """Multiply-accumulate operations, as a number or, with `as_string`, as text."""
        macs = self._flops(self.model) // 2
        return macs_to_string(macs) if as_string else macs

    def get_total_duration(self, as_string: bool = False) -> float | str:
        """Seconds in forward, which counting slows down, as a number or, with `as_string`, as text."""
        return duration_to_string(self._total_seconds) if as_string else self._total_seconds

    def get_total_params(self, as_string: bool = False) -> int | str:
        """Elements of the whole model, as a number or, with `as_string`, as text."""
        return params_to_string(_size(self.model)) if as_string else _size(self.model)

    def print_model_profile(
        self,
        profile_step: int = 1,
        module_depth: int = -1,
        top_modules: int = 1,
        detailed: bool = True,
        output_file: str | os.PathLike[str] | None = None,
    ) -> None:
        """Print the totals, and the classes of module that cost most at each depth.

        Args:
            profile_step: For the heading.
            module_depth: How deep to go. -1 is no limit.
            top_modules: How many classes to name at each depth.
            detailed: Add a line for each module.
            output_file: Write there instead.
        """
        flops = self._flops(self.model)
        lines = [
            f"FLOPs profile at step {profile_step}, for this rank's forward passes",
            f"parameters: {self.get_total_params(True)}",
            f"forward: {macs_to_string(flops // 2)}, {flops_to_string(flops)}, {self.get_total_duration(True)}",
            f"forward and backward, estimated: {flops_to_string(flops * (3 + self.recompute_fwd_factor))}",
        ]
        depths = {name: name.count(".") + bool(name) for name, _ in self.model.named_modules()}
        shown = [(n, m) for n, m in self.model.named_modules() if module_depth < 0 or depths[n] <= module_depth]
        by_depth: dict[int, Counter[str]] = defaultdict(Counter)
        for name, module in shown:
            by_depth[depths[name]][type(module).__name__] += self._flops(module)
        for depth, classes in sorted(by_depth.items()):
            top = ", ".join(f"{kind} {flops_to_string(count)}" for kind, count in classes.most_common(top_modules))
            lines.append(f"depth {depth}: {top}")
        for name, module in shown if detailed else ():
            own = self._flops(module)
            seconds = f", {duration_to_string(self._seconds[module])}" if module in self._seconds else ""
            lines.append(
                f"{'  ' * depths[name]}{name or 'model'} ({type(module).__name__}): {params_to_string(_size(module))} "
                f"parameters, {flops_to_string(own)} ({own / (flops or 1):.1%}){seconds}"
            )
        if output_file:
            Path(output_file).absolute().parent.mkdir(parents=True, exist_ok=True)
            Path(output_file).write_text("\n".join(lines) + "\n")
        else:
            print("\n".join(lines), flush=True)

    def _flops(self, module: nn.Module) -> int:
        return sum(self._own_flops[inner] for inner in module.modules() if not isinstance(inner, self._ignored))

    def _measure(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not self._running and (internals.in_backward() or not (self.counts_evaluation or torch.is_grad_enabled())):
            return forward(*args, **kwargs)
        with self._counting() as counter:
            caller = self._running[-1] if self._running else None
            self._running.append(module)
            before, start = counter.get_total_flops(), _settled_clock()
            try:
                return forward(*args, **kwargs)
            finally:
                self._running.pop()
                flops, seconds = counter.get_total_flops() - before, _settled_clock() - start
                self._own_flops[module] += flops
                self._seconds[module] += seconds
                if caller is None:
                    self._total_seconds += seconds
                else:
                    self._own_flops[caller] -= flops

    @contextlib.contextmanager
    def _counting(self) -> Iterator[FlopCounterMode]:
        if self._counter:
            yield self._counter
            return
        cpu_attention = {internals.CPU_ATTENTION.overloadpacket: _attention_flops}  # torch counts only the GPU's
        try:
            with FlopCounterMode(display=False, custom_mapping=cpu_attention) as self._counter:
                yield self._counter
        finally:
            self._counter = None


def get_model_profile(
    model: nn.Module,
    input_shape: tuple[int, ...] | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    print_profile: bool = True,
    detailed: bool = True,
    module_depth: int = -1,
    top_modules: int = 1,
    warm_up: int = 1,
    as_string: bool = True,
    output_file: str | os.PathLike[str] | None = None,
    ignore_modules: Collection[type] | None = None,
    mode: str = "forward",
) -> tuple[int | str, int | str, int | str]:
    """Put a model in evaluation mode, run it once, and return its FLOPs, MACs and parameters.

    Args:
        model: A plain or a sharded module.
        input_shape: Call it on zeros of this shape, in place of `args`.
        args: Its positional arguments.
        kwargs: Its keywords.
        print_profile: Call `FlopsProfiler.print_model_profile`.
        detailed: For that call.
        module_depth: For that call.
        top_modules: For that call.
        warm_up: How often to run it first.
        as_string: Return text such as "1.5 G".
        output_file: For that call.
        ignore_modules: Classes of modules whose own operations do not count.
        mode: The method to run: "forward" or "generate".
    """
    if input_shape is not None:
        args = [next(model.parameters(), torch.empty(())).new_zeros(input_shape)]
    if mode not in ("forward", "generate") or not (args or kwargs):
        raise UsageError('get_model_profile needs input_shape, args or kwargs, and the mode "forward" or "generate"')
    model.eval()
    method: Any = model if mode == "forward" else model.generate
    for _ in range(warm_up):
        method(*args, **kwargs or {})
    profiler = FlopsProfiler(model)
    profiler.start_profile(ignore_modules)
    try:
        method(*args, **kwargs or {})
    finally:
        profiler.stop_profile()
    if print_profile:
        profiler.print_model_profile(warm_up, module_depth, top_modules, detailed, output_file)
    return profiler.get_total_flops(as_string), profiler.get_total_macs(as_string), profiler.get_total_params(as_string)


def number_to_string(num: float, units: str | None = None, precision: int = 2) -> str:
    if units is None:
        units = next((prefix for prefix, size in _PREFIXES.items() if num >= size), "u" if num else "")
    return f"{round(num / _PREFIXES.get(units, 1), precision):g} {units}"


def flops_to_string(flops: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(flops, units, precision) + "FLOPS"


def macs_to_string(macs: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(macs, units, precision) + "MACs"


def duration_to_string(duration: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(duration, units, precision) + "s"


def params_to_string(params_num: float, units: str | None = None, precision: int = 2) -> str:
    """With B for billions."""
    return number_to_string(params_num, "G" if units == "B" else units, precision).replace("G", "B").strip()


def _size(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters())


def _attention_flops(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
    """Keys and values may have fewer heads, each of which serves several queries."""
    return int(sdpa_flop_count(query, (*query[:2], *key[2:]), (*query[:2], *value[2:])))


def _settled_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
