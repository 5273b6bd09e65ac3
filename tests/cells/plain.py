"""The oracle: one MindSpore process that sees every rank's data, with MindSpore's own autograd and optimizers."""

import mindspore as ms
import numpy as np
import torch.distributed as dist
from mindspore import nn, ops
from mindspore.experimental import optim
from twin import config_for

import shardwise

VOCABULARY = 23
OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    # With a smaller eps, Adam turns the rounding noise in a gradient of zero into a full-sized step.
    "AdamW": {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1},
}


class Block(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm((width,), epsilon=1e-5), nn.LayerNorm((width,), epsilon=1e-5)
        self.qkv, self.out = nn.Dense(width, 3 * width), nn.Dense(width, width)
        self.mlp = nn.SequentialCell(nn.Dense(width, 2 * width + 1), nn.Tanh(), nn.Dense(2 * width + 1, width))

    def construct(self, x):
        q, k, v = self.qkv(self.norm1(x)).chunk(3, -1)
        attention = ops.softmax(q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5, -1)
        x = x + self.out(attention @ v)
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Cell):
    """The head is tied to the embedding, and two weights are frozen. No size divides evenly among 2 or 3 ranks."""

    def __init__(self, width=13, depth=3):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.CellList([Block(width) for _ in range(depth)])
        self.head = nn.Dense(width, VOCABULARY, has_bias=False)
        self.head.weight = self.embed.embedding_table
        self.blocks[1].out.weight.requires_grad = self.blocks[0].norm2.gamma.requires_grad = False

    def construct(self, tokens, route=None):
        x = self.embed(tokens)
        for number in range(len(self.blocks)) if route is None else route:
            x = self.blocks[number](x)
        return self.head(x)


def seeded(build, *args, seed=0):
    cell, generator = build(*args), np.random.default_rng(seed)
    for name, weight in cell.parameters_and_names():
        if "moving" not in name:
            values = generator.normal(float("gamma" in name), weight.shape[-1] ** -0.5 / 2, weight.shape)
            weight.set_data(ms.Tensor(values, weight.dtype))
    return cell.set_train()


def tokens(rank, batch):
    return ms.Tensor(np.random.default_rng(1000 * batch + rank).integers(VOCABULARY, size=(4, 6)), ms.int32)


def token_loss(model, rank, batch, **options):
    text = tokens(rank, batch)
    logits = model(text[:, :-1], **options).float()
    return ops.cross_entropy(logits.reshape(-1, VOCABULARY), text[:, 1:].reshape(-1))


def weights_of(cell):
    return {name: weight.asnumpy().copy() for name, weight in cell.state_dict().items()}


def train_plainly(cell, loss_of=token_loss, optimizer="SGD", *, ranks=2, steps=3, accumulation=1, clip=0):
    """The weights afterwards, and each step's gradient norm."""
    weights = cell.trainable_params()
    update, norms = getattr(optim, optimizer)(weights, **OPTIMIZERS[optimizer]), []
    for step in range(steps):
        pairs = [(rank, step * accumulation + batch) for rank in range(ranks) for batch in range(accumulation)]
        gradients = ms.grad(lambda p=pairs: sum(loss_of(cell, *pair) for pair in p) / len(p), None, weights)()
        norms.append(float(sum(gradient.square().sum() for gradient in gradients)) ** 0.5)
        update(tuple(ops.clip_by_norm(list(gradients), clip)) if clip else gradients)
    return weights_of(cell), norms


def engine_for(cell, stage, optimizer="SGD", *, options=None, **settings):
    config = config_for(stage, optimizer={"type": optimizer, "params": OPTIMIZERS[optimizer]}, **settings)
    return shardwise.initialize(model=cell, config=config, **options or {})[0]


def train(engine, loss_of=token_loss, steps=range(3)):
    """As `train_plainly` returns."""
    count, norms = engine.gradient_accumulation_steps(), []
    for step in steps:
        for batch in range(step * count, (step + 1) * count):
            engine.forward_backward(loss_of, engine, dist.get_rank(), batch)
            engine.step()
        norms.append(float(engine.get_global_grad_norm()))
    return {name: value.numpy() for name, value in shardwise.full_state_dict(engine.module).items()}, norms


def assert_same(found, expected, atol=1e-5, norm_rtol=1e-4):
    for name, values in expected[0].items():
        np.testing.assert_allclose(found[0][name], values, rtol=0, atol=atol, err_msg=name, equal_nan=False)
    np.testing.assert_allclose(found[1], expected[1][-len(found[1]) :], rtol=norm_rtol)
