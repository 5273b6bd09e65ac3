"""Give values to a model that was built on the meta device, by running its own initialisers on shards."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from shardwise.construction.init import InitContext
from shardwise.errors import ConfigError
from shardwise.platforms.pytorch.parameter import link_of


def replace_meta(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """In place, so that ties and the optimizer's references hold."""
    replacement = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
    vars(replacement).update(vars(tensor))
    torch.utils.swap_tensors(tensor, replacement)


def initialise(model: nn.Module, blank: Mapping[str, torch.Tensor], device: torch.device) -> None:
    """`blank` holds the meta tensors to fill. All others are left as they are."""
    context = InitContext(device)
    for name, tensor in blank.items():
        replace_meta(tensor, torch.full(tensor.shape, _unset(tensor.dtype), dtype=tensor.dtype, device=device))
        if isinstance(tensor, nn.Parameter):
            context.take(name, tensor)
    with _hiding_all_but(model, set(map(id, blank.values()))), torch.no_grad():
        _run_initialisers(model)
    context.scheduler.release_idle()
    context.groups.pool.clear()
    unset_here = [name for name, tensor in blank.items() if _is_unset(tensor)]
    unset = sorted({name for names in context.coordinator.share_json(unset_here) for name in names})
    if unset:
        raise ConfigError(
            f"{len(unset)} tensor(s) on the meta device get no value, such as {', '.join(unset[:3])}; give their "
            "modules a reset_parameters method, pass weights=, or build the model inside shardwise.zero.Init()"
        )


def _unset(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return float("nan")
    return False if dtype == torch.bool else torch.iinfo(dtype).max


def _is_unset(tensor: torch.Tensor) -> bool:
    link = link_of(tensor)
    values = link.owner.slots[link].master() if link else tensor
    if values.dtype == torch.bool:
        return link is None and tensor._version == 0
    if values.is_floating_point() or values.is_complex():
        return bool(values.isnan().any())
    return values.numel() > 0 and bool((values == _unset(values.dtype)).all())


def _run_initialisers(module: nn.Module) -> None:
    """Children first, as constructors run."""
    if callable(whole_model := getattr(module, "initialize_weights", None)):  # transformers
        whole_model()
        return
    for child in module.children():
        _run_initialisers(child)
    if callable(own := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)):
        own()


@contextlib.contextmanager
def _hiding_all_but(model: nn.Module, shown: set[int]) -> Iterator[None]:
    """Initialisers write to everything that they find, so tensors that have values get meta stand-ins meanwhile."""
    hidden = [
        (table, name, tensor)
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None and id(tensor) not in shown
    ]
    for table, name, tensor in hidden:
        table[name] = torch.empty_like(tensor, device="meta")  # type: ignore[assignment]
    try:
        yield
    finally:
        for table, name, tensor in hidden:
            table[name] = tensor  # type: ignore[assignment]
