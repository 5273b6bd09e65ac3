"""A parameter is what it is in one plain process, whoever reads it, writes to it or replaces it."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from loops import LAYOUTS, Loop, assert_like_twin, plain
from ranks import run_ranks
from torch import nn
from twin import Mlp, config_for, engine_for, inputs, plain_loss, seeded

import shardwise


def _penalties_and_statistics(loop):
    parameters = list(loop.model.parameters())
    for batch in range(2):
        loop.backward(loss=loop.loss(batch) + 0.1 * sum(p.norm() + p.square().sum() for p in parameters))
        loop.step()
    weight, other = loop.model.first.weight, loop.model.last.weight
    assert weight.data_ptr() == weight.data.data_ptr() != other.data_ptr()  # by which PEFT finds ties
    return sum(p.numel() for p in parameters), weight.std(), weight.max(), (weight > 0).sum(), weight.tolist()


def _edits_in_place(loop):
    def edit(model):
        with torch.no_grad():
            model.first.weight *= 0.9
            model.first.bias[3:] = 0.2
            model.last.weight.T[1].zero_()
            torch.mul(model.blocks[0][0].weight, 0.5, out=model.blocks[1][0].weight)
        model.blocks[2][0].weight.data.clamp_(-0.1, 0.1)
        model.blocks[2][0].bias.data += 0.1
        seeded(nn.init.normal_, model.blocks[0][0].bias)
        dist.broadcast(model.last.bias.data, 0)

    loop.train(after_step=edit)
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        loop.model.first.weight.add_(1)


def _state_dicts_stay_live(loop):
    state, average = loop.model.state_dict(), copy.deepcopy(loop.model)
    averages = average.state_dict()

    def follow(model):
        for name, value in state.items():
            averages[name].lerp_(value, 0.3)
        state["first.weight"][0] += 1
        model.state_dict()["last.weight"].mul_(0.5)

    loop.train(after_step=follow)
    return average(inputs(0, 0))


def _other_weights(loop):
    other = dict(seeded(Mlp, seed=3).named_parameters())
    output = torch.func.functional_call(loop.model, other, inputs(0, 0))
    gradients = torch.autograd.grad(output.sum(), list(other.values()))
    loop.train([0])
    return output, gradients, nn.Parameter(loop.model.first.weight) + 1


def _scripts(*scripts):
    for script in scripts:
        assert_like_twin(script)


@pytest.mark.parametrize("world_size", [1, 3])
def test_weights_can_be_penalised_counted_edited_and_followed(world_size):
    run_ranks(world_size, _scripts, _penalties_and_statistics, _edits_in_place, _state_dicts_stay_live, _other_weights)


def _saved_by_one_rank(folder):
    for layout in LAYOUTS:
        loop = Loop(layout)
        loop.train([0])
        state, optimizer_state, file = loop.model.state_dict(), loop.optimizer.state_dict(), io.BytesIO()
        if dist.get_rank() == 0:
            torch.save([state, optimizer_state], file)
        dist.barrier()
        expected = shardwise.full_state_dict(loop.model)
        safetensors.torch.save_model(loop.model, folder / str(dist.get_rank()))
        torch.testing.assert_close(safetensors.torch.load_file(folder / str(dist.get_rank())), expected)
        if dist.get_rank() == 0:
            weights, moments = torch.load(io.BytesIO(file.getvalue()))
            torch.testing.assert_close(dict(weights), expected)
            assert moments["state"][0]["momentum_buffer"].shape == (13, 5)


def test_state_dicts_that_all_ranks_took_can_be_saved_by_one(tmp_path):
    run_ranks(2, _saved_by_one_rank, tmp_path)


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones(13, 13).tril()
        return super().forward(x)


class WritesInForward(Mlp):
    def __init__(self):
        super().__init__()
        self.blocks[1][0] = Masked(13, 13)
        self.table = nn.Embedding(6, 5, max_norm=1)

    def forward(self, x, ids=(1, 2)):
        self.blocks[2][0].weight.data.clamp_(-0.2, 0.2)
        return super().forward(x + self.table(torch.tensor(ids)).sum(0))


def _writes_in_forward():
    assert_like_twin(lambda loop: loop.train(), build=WritesInForward, loss_of=plain_loss)
    for layout in LAYOUTS:
        loop = Loop(layout, WritesInForward)
        with pytest.raises(shardwise.RankMismatchError, match=r"different values to table\.weight.*max_norm"):
            loop.backward(loss=loop.model(inputs(0, 0), [dist.get_rank()]).sum())


def test_writes_inside_forward_are_kept_unless_ranks_differ_in_them():
    run_ranks(2, _writes_in_forward)


def _edits_that_some_ranks_miss():
    for stage in LAYOUTS[:4]:
        loop = Loop(stage)
        with pytest.raises(shardwise.RankMismatchError, match=r"inside join|in-place edit"), loop.engine.join():
            loop.train(range(2 - dist.get_rank()), after_step=lambda model: model.last.weight.data.clamp_(-0.1, 0.1))
        loop = Loop(stage)
        with pytest.raises(shardwise.RankMismatchError, match=r"different values to last\.bias|in-place edit"):
            if dist.get_rank() == 1:
                nn.init.ones_(loop.model.last.bias)
            loop.train([0])
        loop = Loop(stage)
        with shardwise.zero.GatheredParameters(loop.model.last.bias):
            nn.init.constant_(loop.model.last.bias, dist.get_rank())
        with pytest.raises(shardwise.RankMismatchError, match=r"different values to last\.bias"):
            loop.train([0])
    for layout in LAYOUTS:
        loop = Loop(layout)
        loop.model.first.weight.data.sub_(torch.autograd.grad(loop.loss(0), loop.model.first.weight)[0])
        with pytest.raises(shardwise.RankMismatchError, match=r"different values to first\.weight"):
            loop.train([0])


def test_an_edit_that_some_ranks_do_not_make_raises():
    run_ranks(2, _edits_that_some_ranks_miss)


class Columns(Mlp):
    def __init__(self):
        super().__init__()
        left, right = torch.randn(13, 26).div(4).chunk(2, dim=1)
        self.blocks[0][0].weight, self.blocks[1][0].weight = nn.Parameter(left), nn.Parameter(right)


def _tied_by_storage():
    model = Mlp()
    model.blocks[1][0].weight = nn.Parameter(model.blocks[0][0].weight.T)
    return model


def _ties_and_replacements():
    assert_like_twin(lambda loop: loop.train([0]), [3], build=Columns)
    with pytest.raises(shardwise.ConfigError, match=r"blocks\.0\.0\.weight and blocks\.1\.0\.weight share memory"):
        Loop(0, _tied_by_storage)
    with pytest.raises(shardwise.ConfigError, match="share memory"):
        Loop("fully_shard", _tied_by_storage)
    with shardwise.zero.Init():
        model = _tied_by_storage()
    with pytest.raises(shardwise.ConfigError, match="share memory"):
        engine_for(model, config_for(3))
    for layout in LAYOUTS:
        loop = Loop(layout)
        with pytest.raises(shardwise.UsageError, match=r"assigned the memory of blocks\.0\.0\.weight"):
            loop.model.blocks[1][0].weight.data = loop.model.blocks[0][0].weight.data
            loop.train([0])
        loop = Loop(layout)
        with pytest.raises(shardwise.UsageError, match=r"last\.bias is sharded as \[1\].* cannot become \[4, 1\]"):
            loop.model.last.bias.data = torch.zeros(4, 1)
            loop.backward()
        loop = Loop(layout)
        loop.model.last = nn.Linear(13, 1)
        with pytest.raises(shardwise.UsageError, match=r"last\.weight joined the model after it was sharded"):
            loop.train([0])


def test_ties_by_storage_and_replaced_layers_are_refused_by_name():
    run_ranks(2, _ties_and_replacements)


class Unusual(Mlp):
    """TorchScript, a sparse buffer, and blocks that run side by side."""

    def __init__(self):
        super().__init__()
        self.scripted = torch.jit.trace(nn.Linear(13, 13), torch.ones(13))
        self.register_buffer("neighbours", torch.eye(4).roll(1, 0).to_sparse())

    def forward(self, x):
        x = torch.sparse.mm(self.neighbours, self.scripted(self.first(x)))
        with ThreadPoolExecutor(3) as pool:
            return self.last(sum(pool.map(lambda block: block(x), self.blocks)))


def _unusual_models(folder):
    assert_like_twin(lambda loop: loop.train(), build=Unusual)
    loop, other = Loop(3, Unusual), Loop(1, Unusual)
    loop.train([0])
    loop.model.neighbours.mul_(2)
    loop.engine.save_checkpoint(folder)
    other.engine.load_checkpoint(folder)
    torch.testing.assert_close(other.model(inputs(0, 0)), loop.model(inputs(0, 0)))


def test_torchscript_sparse_buffers_and_threads_train_and_resume(tmp_path):
    run_ranks(2, _unusual_models, tmp_path)


class Slope(Mlp):
    def forward(self, x):
        return torch.func.jacrev(lambda row: (self.first.weight @ row).tanh().sum())(x[0])


def _transforms():
    assert_like_twin(lambda loop: torch.func.jacrev(loop.model)(inputs(0, 0)), LAYOUTS[:3])
    assert_like_twin(lambda loop: loop.train([0]), LAYOUTS[:3], build=Slope)
    for layout in LAYOUTS[3:]:
        loop = Loop(layout)
        with pytest.raises(shardwise.UsageError, match=r"torch\.func's transforms cannot run on a sharded model"):
            torch.func.jacrev(loop.model)(inputs(0, 0))
        with shardwise.zero.GatheredParameters(loop.model.parameters()):
            slope = torch.func.jacrev(loop.model)(inputs(0, 0))
        torch.testing.assert_close(slope, torch.func.jacrev(seeded(Mlp))(inputs(0, 0)))
        with pytest.raises(shardwise.UsageError, match="cannot run inside a sharded model's forward"):
            Loop(layout, Slope).model(inputs(0, 0))
    with pytest.raises(shardwise.UsageError, match="an engine cannot be copied"):
        copy.deepcopy(Loop(2).engine)


def test_func_transforms_work_or_are_refused_by_name():
    run_ranks(2, _transforms)


def _edits_after_forward():
    def script(loop):
        loop.loss(0)  # units stay gathered for a backward that never comes
        state = loop.model.state_dict()
        loop.model.last.weight.data.mul_(2)
        outputs = [loop.model(inputs(0, 0)) for _ in range(1 + dist.get_rank())][-1]
        loop.train([0])
        state["last.bias"].fill_(1)
        return outputs, plain(state)

    assert_like_twin(script)


def test_an_edit_is_served_at_once_and_a_view_outlives_any_forward():
    run_ranks(2, _edits_after_forward)
