"""Give values to a model that was built on the meta device, by running its own initialisers on shards."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

import torch
from torch import nn

from shardwise import torch_internals as internals
from shardwise.construction.init import InitContext
from shardwise.distributed.groups import ProcessGroups
from shardwise.errors import ConfigError
from shardwise.offload.stores import Store
from shardwise.sharding.parameter import sharded_parameter


@dataclass
class Initialisation:
    """What became of a model's meta tensors."""

    model: nn.Module
    device: torch.device
    unset: list[str] = field(default_factory=list)
    """Those that no initialiser has filled."""
    generators: tuple[list[torch.Tensor], list[torch.Tensor]] | None = None
    """The random state from before the initialisers ran, and from after."""

    def require_complete(self) -> None:
        """Raise unless the script has written to all of `unset` since."""
        if self.unset:
            tensors = dict((*self.model.named_parameters(), *self.model.named_buffers()))
            self.unset = [name for name in self.unset if name in tensors and _is_untouched(tensors[name])]
            self.refuse_unset()

    def refuse_unset(self) -> None:
        if self.unset:
            raise ConfigError(
                f"{len(self.unset)} tensor(s) on the meta device get no value, such as {', '.join(self.unset[:3])}; "
                "give their modules a reset_parameters method, load weights, or build the model in zero.Init()"
            )


def rewind_generators(initialisations: Sequence[Initialisation]) -> None:
    """For a script that goes on to initialise the model itself: it then draws the numbers that it would without us."""
    by_end = {_key(each.generators[1]): each for each in initialisations if each.generators}
    while by_end and (latest := by_end.pop(_key(_random_state(next(iter(by_end.values())).device)), None)):
        assert latest.generators
        on_cpu, *on_gpu = latest.generators[0]
        torch.set_rng_state(on_cpu)
        for state in on_gpu:
            torch.cuda.set_rng_state(state, latest.device)


def _random_state(device: torch.device) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _key(states: list[torch.Tensor]) -> bytes:
    return b"".join(state.numpy().tobytes() for state in states)


def replace_meta(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """In place, so that ties and the optimizer's references hold."""
    replacement = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
    vars(replacement).update(vars(tensor))
    torch.utils.swap_tensors(tensor, replacement)


def initialise(
    model: nn.Module, blank: Mapping[str, torch.Tensor], groups: ProcessGroups, store: Store, boxes: Set[torch.Tensor]
) -> Initialisation:
    """Fill the meta tensors in `blank`, and leave all others as they are. Initialisers cannot fill `boxes`."""
    context, device, before = InitContext(groups, store), groups.device, _random_state(groups.device)
    for name, tensor in blank.items():
        replace_meta(tensor, torch.full(tensor.shape, _unset(tensor.dtype), dtype=tensor.dtype, device=device))
        if isinstance(tensor, nn.Parameter) and tensor not in boxes:
            context.take(name, tensor)
    with _hiding_all_but(model, {id(tensor) for tensor in blank.values() if tensor not in boxes}), torch.no_grad():
        _run_initialisers(model)
    context.finish()
    context.barrier("the end of initialising meta tensors")
    unset_here = [name for name, tensor in blank.items() if _is_unset(tensor)]
    unset = sorted({name for names in context.coordinator.share_json(unset_here) for name in names})
    drew = _key(before) != _key(after := _random_state(device))
    return Initialisation(model, device, unset, (before, after) if drew else None)


def _unset(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return float("nan")
    return False if dtype == torch.bool else torch.iinfo(dtype).max


def _is_unset(tensor: torch.Tensor) -> bool:
    parameter = sharded_parameter(tensor)
    values = parameter.master() if parameter else tensor
    if values.dtype == torch.bool:
        return parameter is None and internals.version_of(tensor) == 0
    if values.is_floating_point() or values.is_complex():
        return bool(values.isnan().any())
    return values.numel() > 0 and bool((values == _unset(values.dtype)).all())


def _is_untouched(tensor: torch.Tensor) -> bool:
    parameter = sharded_parameter(tensor)
    return parameter.edit_count == 0 if parameter else _is_unset(tensor)


def _run_initialisers(module: nn.Module) -> None:
    """Children first, as constructors run."""
    if callable(whole_model := getattr(module, "initialize_weights", None)):  # transformers
        whole_model()
        return
    for child in module.children():
        _run_initialisers(child)
    if own := [getattr(module, name) for name in internals.RESET_PARAMETERS if callable(getattr(module, name, None))]:
        own[0]()


@contextlib.contextmanager
def _hiding_all_but(model: nn.Module, shown: set[int]) -> Iterator[None]:
    """Initialisers write to everything that they find, so tensors that have values get meta stand-ins meanwhile."""
    hidden = [
        (table, name, tensor)
        for module in model.modules()
        for table in (internals.parameters_of(module), internals.buffers_of(module))
        for name, tensor in table.items()
        if tensor is not None and id(tensor) not in shown
    ]
    for table, name, tensor in hidden:
        table[name] = torch.empty_like(tensor, device="meta")
    try:
        yield
    finally:
        for table, name, tensor in hidden:
            table[name] = tensor
