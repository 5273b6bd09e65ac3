"""`engine.scale`, for scripts that call `backward` on the loss themselves."""

import torch

from shardwise.errors import UsageError
from shardwise.optim.sharded import ShardedOptimizer
from shardwise.sharding.model import ShardedModel
from shardwise.torch_internals import announcement, call_when_backward_ends


def scaled_loss(
    loss: torch.Tensor, model: ShardedModel, optimizer: ShardedOptimizer, accumulation: int
) -> torch.Tensor:
    """The loss times the loss scale. A backward through it tells the engine that its gradients carry that scale."""
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise UsageError("scale needs the loss as a tensor that has one element and requires a gradient")
    scale, value = optimizer.cur_scale, loss.detach()

    def on_backward(gradient: torch.Tensor) -> torch.Tensor:
        if announcement() is not None and scale != 1:
            raise UsageError("engine.backward scales the loss itself; call backward() on what engine.scale returned")
        if announcement() is None:
            model.platform.backward_is_running()  # first, so that the engine's own ending runs before the one below
            window, was_unscaled = optimizer.window, optimizer.window.unscaled
            window.add_loss(value * gradient, 1 / accumulation)
            call_when_backward_ends(lambda: setattr(window, "unscaled", was_unscaled))
        return gradient * (optimizer.cur_scale / scale)  # an update may have come between

    scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale
    scaled.register_hook(on_backward)
    return scaled
