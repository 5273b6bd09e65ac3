"""A checkpoint saved on any mesh resumes on any other."""

import random

import pytest
import torch
import torch.distributed as dist
from boxed import SHAPES, Separable, boxes_of, dividing, plain_run, separable_engine, train
from long_sequences import batch_of, loss_on
from mixtures import mixture
from pipelines import Plain, layers, loss_fn, micro_batch
from ranks import run_ranks
from safetensors.torch import load_file
from twin import Twin, adamw, config_for, engine_for, seeded

import shardwise
from shardwise import PipelineModule
from shardwise.checkpoint.export import export
from shardwise.checkpoint.finding import open_checkpoint
from shardwise.parallel.experts.layer import MoE
from shardwise.sharding.boxes import Division

RANKS = MICRO_BATCHES = 4
_BLOCKS = [{"patterns": [r".*\.up\.weight"]}, {"patterns": [r".*\.down\.weight"], "partition_type": "row"}]


class Mixture:
    """A transformers model, on meshes of tensor, expert and sequence parallelism."""

    MESHES = ((1, 1, 1), (2, 1, 1), (4, 1, 1), (1, 2, 1), (1, 4, 1), (2, 2, 1), (1, 2, 2), (2, 1, 2), (2, 2, 2))

    @staticmethod
    def plain():
        return mixture(num_hidden_layers=1, tie_word_embeddings=True)

    @staticmethod
    def loss(model, number):
        return loss_on(model, batch_of("plain", 6, number, rows=1))

    @classmethod
    def engine(cls, mesh, stage, zero):
        tensor, expert, sequence = mesh
        sections = {"tensor_parallel": {"autotp_size": tensor}, "expert_parallel": {"autoep_size": expert}}
        config = config_for(stage, tensor * sequence, zero, sequence_parallel_size=sequence, **sections)
        return engine_for(cls.plain(), config, adamw)

    @classmethod
    def train(cls, engine, numbers):
        for number in _own(engine, numbers):
            engine.backward(cls.loss(engine, number))
            engine.step()


class Layers:
    """A list of layers, on meshes of pipeline and tensor parallelism."""

    MESHES = ((1, 1), (2, 1), (4, 1), (1, 2), (2, 2), (1, 4))

    @staticmethod
    def plain():
        return seeded(Plain, layers())

    @staticmethod
    def loss(model, number):
        inputs, labels = micro_batch(0, number)
        return loss_fn(model(inputs), labels)

    @classmethod
    def engine(cls, mesh, stage, zero):
        stages, tensor = mesh
        module = PipelineModule(layers(), stages, loss_fn=loss_fn, partition_method="uniform")
        section = {"autotp_size": tensor, "partition_config": {"layer_specs": _BLOCKS}}
        config = config_for(stage, stages * tensor, zero if stages < 4 else None, tensor_parallel=section)
        engine = shardwise.initialize(model=module, optimizer=adamw, config=config)[0]
        shardwise.load_full_state_dict(module, cls.plain().state_dict())
        return engine

    @staticmethod
    def train(engine, numbers):
        if numbers:
            engine.train_batch(micro_batch(0, number) for number in _own(engine, numbers))


def _own(engine, numbers):
    return numbers[engine.sequence_group.data_rank :: engine.dp_world_size]


def _hop(kind, seed, root):
    """Through all of the meshes in a random order, with one update and one checkpoint on each."""
    choose, twin = random.Random(seed), Twin(kind.plain(), adamw)
    meshes, begun = choose.sample(kind.MESHES, len(kind.MESHES)), 0
    for step, mesh in enumerate(meshes):
        zero = choose.choice([{}, {"mics_shard_size": 2}, {"offload_optimizer": {"device": "cpu"}}])
        engine = kind.engine(mesh, stage := choose.randrange(4), zero if stage else {})
        engine.load_checkpoint(root)
        numbers = range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES)
        kind.train(engine, numbers[begun:])
        twin.step_on(lambda model, _, number: kind.loss(model, number), [(0, number) for number in numbers])
        try:
            twin.assert_matches(engine, atol=2e-5)
        except AssertionError as error:
            raise AssertionError(f"{kind.__name__}, seed {seed}, after {meshes[: step + 1]}") from error
        # Half of the next window, where this mesh and the next both have a micro-batch's end there.
        halves = kind is Mixture and all(tensor * sequence > 1 for tensor, _, sequence in meshes[step : step + 2])
        begun = MICRO_BATCHES // 2 * halves
        kind.train(engine, range(numbers.stop, numbers.stop + begun))
        engine.save_checkpoint(root)
        engine.destroy()
    return twin.model.state_dict()


@pytest.mark.parametrize("kind", [Mixture, Layers])
def test_training_that_changes_its_mesh_at_every_step_matches_the_twin(tmp_path, kind):
    expected = run_ranks(RANKS, _hop, kind, 0, tmp_path / "saves", timeout=280)[0]
    [path] = export(open_checkpoint(tmp_path / "saves"), tmp_path / "out", None, 1 << 30)
    torch.testing.assert_close(load_file(path), dict(expected), rtol=0, atol=2e-5)


def _split_by_the_script(stage):
    """Each rank's `stack` is only two pieces of the whole one."""
    model, boxes = Separable(), boxes_of(SHAPES["stack"], 2, ((range(1), range(2, 4)), (range(1, 2), range(4, 6))))
    model.stack = torch.nn.Parameter(boxes.box_of(model.stack.detach()).clone())
    model.register_buffer("place", torch.zeros(()))
    with dividing({model.stack: Division(boxes, script_holds_box=True)}):
        return engine_for(model, config_for(stage, 2), adamw)


def _to_and_from_a_model_that_splits_itself(root):
    for stage in (0, 3):
        train(_split_by_the_script(stage), range(3)).save_checkpoint(root)
        (whole := separable_engine("rows", 2, seed=1)).load_checkpoint(root, load_module_strict=False)
        train(whole, range(3, 5)).save_checkpoint(root)
        (split := _split_by_the_script(3 - stage)).load_checkpoint(root, load_module_strict=False)
        train(split, range(5, 8)).save_checkpoint(root)
        weights = {name: open_checkpoint(root).weights[name].read() for name in SHAPES}
        torch.testing.assert_close(weights, plain_run(8))
        dist.barrier()


def _with_numbered_experts(size):
    """Also the number that each of this rank's experts has in the layer."""
    expert = torch.nn.Linear(2, 2)
    expert.register_buffer("number", torch.zeros(()))
    engine = engine_for(MoE(2, expert, 4, size), config_for(1))
    own = engine.module.deepspeed_moe.experts.deepspeed_experts
    return engine, dict(enumerate(own, dist.get_rank() % size * len(own)))


def _save_buffers_of_parts(root):
    _to_and_from_a_model_that_splits_itself(root / "weights")
    (split := _split_by_the_script(1)).module.place.fill_(dist.get_rank() % 2)
    split.save_checkpoint(root / "split")
    engine, experts = _with_numbered_experts(4)
    for number, expert in experts.items():
        expert.number.fill_(number)
    engine.save_checkpoint(root / "experts")


def _load_buffers_of_parts(root):
    (split := _split_by_the_script(1)).load_checkpoint(root / "split")
    assert split.module.place == dist.get_rank()
    for size in (1, 2):
        engine, experts = _with_numbered_experts(size)
        engine.load_checkpoint(root / "experts")
        assert [int(expert.number) for expert in experts.values()] == list(experts)


def test_a_model_that_splits_itself_is_stored_whole_and_its_parts_keep_their_buffers(tmp_path):
    run_ranks(RANKS, _save_buffers_of_parts, tmp_path)
    run_ranks(2, _load_buffers_of_parts, tmp_path)
