"""One training loop for the engine, `fully_shard` and the plain twin, so that a test can do the same to each."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from twin import Mlp, config_for, plain_loss, seeded, sgd

import shardwise

LAYOUTS = (0, 1, 2, 3, "fully_shard")


def shard_blocks(model, **options):
    for block in getattr(model, "blocks", ()):
        shardwise.fully_shard(block, **options)
    return shardwise.fully_shard(model, **options)


class Loop:
    """`layout` is a stage, a config, "fully_shard", a mesh's shape for that, or None for the twin."""

    def __init__(self, layout, build=Mlp, make_optimizer=sgd, loss_of=plain_loss, device="cpu", **options):
        self.model, self.engine, self.loss_of, self.is_twin = seeded(build), None, loss_of, layout is None
        if layout == "fully_shard" or isinstance(layout, tuple):
            mesh = init_device_mesh(device, layout) if isinstance(layout, tuple) else None
            shard_blocks(self.model, mesh=mesh, **options)
        self.optimizer = make_optimizer(self.model.parameters())
        if isinstance(layout, int | dict):
            config = layout if isinstance(layout, dict) else config_for(layout)
            self.engine = shardwise.initialize(model=self.model, optimizer=self.optimizer, config=config)[0]

    def loss(self, batch):
        ranks = range(dist.get_world_size()) if self.is_twin else [dist.get_rank()]
        return sum(self.loss_of(self.engine or self.model, rank, batch) for rank in ranks) / len(ranks)

    def backward(self, batch=0, loss=None):
        loss = self.loss(batch) if loss is None else loss
        self.engine.backward(loss) if self.engine else loss.backward()

    def step(self):
        (self.engine or self.optimizer).step()
        self.optimizer.zero_grad()

    def train(self, batches=range(3), *, after_backward=None, after_step=None):
        for batch in batches:
            self.backward(batch)
            if after_backward:
                after_backward(self.model)
            self.step()
            if after_step:
                after_step(self.model)


def plain(value):
    """With every sharded tensor in it gathered."""
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().clone()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def assert_like_twin(script, layouts=LAYOUTS, atol=1e-5, **options):
    """Run `script(loop)` on the twin and under each layout. Its results, and the weights afterwards, must agree."""

    def outcome(layout):
        loop = Loop(layout, **options)
        return plain(script(loop)), shardwise.full_state_dict(loop.model)

    expected = outcome(None)
    for layout in layouts:
        try:
            torch.testing.assert_close(outcome(layout), expected, rtol=atol, atol=atol)
        except Exception as error:
            raise AssertionError(f"{getattr(script, '__name__', script)} under {layout}") from error
