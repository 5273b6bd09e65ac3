"""Tell whether an optimizer gives the same result on slices of a parameter as on the whole."""

import copy
import warnings
from collections import defaultdict

import torch
from torch import optim

_ELEMENTWISE = {
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
}
# Above the sizes at which optimizers are known to start factoring or quantising their state.
_SHAPE = (160, 144)
_CUT = 7001


def is_elementwise(optimizer: optim.Optimizer, device: torch.device) -> bool:
    """A class that we do not know is tried both ways, on a matrix of our own, with each group's settings."""
    if type(optimizer) in _ELEMENTWISE:
        return True
    generator = torch.Generator().manual_seed(0)
    uneven = torch.logspace(-1, 1, _SHAPE[0]).unsqueeze(1)  # so that a slice's norm is unlike the whole's
    weights, *gradients = ((torch.randn(_SHAPE, generator=generator) * uneven).to(device) for _ in range(4))
    for group in optimizer.param_groups:
        settings = {**group, "lr": 1e-2} if group.get("lr") is not None else group  # a warm-up may have zeroed it
        try:
            whole, sliced = (_change(optimizer, settings, weights, gradients, cut=cut) for cut in (False, True))
        except Exception:  # whatever it needs, flat slices do not offer it
            return False
        if not (whole - sliced).norm() < 1e-4 * whole.norm():
            return False
    return True


def _change(
    optimizer: optim.Optimizer,
    settings: dict[str, object],
    weights: torch.Tensor,
    gradients: list[torch.Tensor],
    *,
    cut: bool,
) -> torch.Tensor:
    def pieces(tensor: torch.Tensor) -> list[torch.Tensor]:
        return [piece.clone() for piece in (tensor.flatten().tensor_split([_CUT]) if cut else [tensor])]

    parameters = [torch.nn.Parameter(piece) for piece in pieces(weights)]
    trial = object.__new__(type(optimizer))
    vars(trial).update({name: copy.copy(value) for name, value in vars(optimizer).items() if name != "step"})
    trial.state = defaultdict(dict)
    trial.param_groups = [{**settings, "params": parameters}]
    with torch.random.fork_rng([weights.device] if weights.is_cuda else []), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for gradient in gradients:
            for parameter, piece in zip(parameters, pieces(gradient), strict=True):
                parameter.grad = piece
            trial.step()
    return torch.cat([parameter.detach().flatten() for parameter in parameters]) - weights.flatten()
