"""This rank's box of a split parameter, for the module that computes with it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardwise import torch_internals as internals
from shardwise.errors import UsageError
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter
from shardwise.sharding.tensors.parameters import HANDLE


@internals.never_compiled
def own_box(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor in the compute dtype, whose gradient flows to the parameter. Any other tensor is returned."""
    parameter = sharded_parameter(tensor)
    if parameter is None or parameter.spec.boxes is None or tensor is not parameter.tensor:
        return tensor
    if parameter.held_whole:  # the script may have edited it
        view = parameter.spec.box_of(tensor.detach())
        return _Box.apply(tensor, parameter, [view])  # type: ignore[no-any-return, no-untyped-call]
    view = parameter.model.borrow([parameter], writable=False)[0] if parameter.unit.reshards else parameter.view()
    box: torch.Tensor = _Box.apply(tensor, parameter, [view])  # type: ignore[no-untyped-call]
    setattr(box, HANDLE, parameter)  # so that backward saves it by reference
    return box


@contextlib.contextmanager
def showing_boxes(module: nn.Module) -> Iterator[None]:
    """Let a module's own code find boxes in place of its own split parameters."""
    boxes = {name: box for name, p in module.named_parameters(recurse=False) if (box := own_box(p)) is not p}
    vars(module).update(boxes)
    try:
        yield
    finally:
        for name in boxes:
            vars(module).pop(name, None)


class _Box(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: nn.Parameter, parameter: ShardedParameter, view: list[torch.Tensor]) -> torch.Tensor:
        ctx.parameter, ctx.version = parameter, internals.version_of(tensor)
        return view[0].data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, None]:
        parameter = ctx.parameter
        if internals.version_of(parameter.tensor) != ctx.version:
            raise RuntimeError(f"{parameter.name} has been modified by an inplace operation since this forward")
        with internals.without_subclass_functions():
            is_returned = parameter.tensor.requires_grad and internals.gradient_is_returned(parameter.tensor)
        if is_returned:
            raise UsageError(
                f"torch.autograd.grad cannot return the gradient of {parameter.name}, which is split among ranks; "
                "call backward, and read its grad"
            )
        parameter.receive_gradient(gradient)  # autograd would insist on the whole shape
        return None, None, None
