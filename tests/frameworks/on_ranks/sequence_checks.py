"""Sequence parallelism and tiling through DeepSpeed's names, on two ranks that share every sequence."""

import copy

import accelerate
import datasets
import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.utils import DeepSpeedSequenceParallelConfig
from deepspeed.runtime.sequence_parallel import ulysses_sp
from deepspeed.sequence.layer import DistributedAttention
from deepspeed.utils import groups
from long_sequences import FORMS, batch_of, decoder
from oracle import arguments, assert_same_weights, auto_config, from_all_ranks, snapshot, train_plainly, watch
from tiny_pretrained import sentences
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AutoModelForCausalLM
from twin import config_for, engine_for, seeded

import shardwise


def two_ranks():
    handler = DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
    return accelerate.ParallelismConfig(sp_backend="deepspeed", sp_size=2, sp_handler=handler)


def whole_windows(seen):
    """For each update, its batches with the ranks' slices joined again."""
    updates = {}
    for (step, ours), (_, theirs) in zip(*from_all_ranks(seen), strict=True):
        by_token = [name for name, value in ours.items() if getattr(value, "ndim", 0) == 2]
        updates.setdefault(step, []).append({name: torch.cat([ours[name], theirs[name]], 1) for name in by_token})
    return list(updates.values())


def mean_over_batches(model, batches):
    return sum(model(**batch, labels=batch["shift_labels"], use_cache=False).loss for batch in batches) / len(batches)


def first(samples):
    return samples[0]


def awkward_batches():
    return [batch_of(FORMS[number % 4], 7 + number, number) for number in range(8)]


@pytest.mark.parametrize(
    ("stage", "kind", "settings", "tiled"),
    [
        (1, "Mistral", {"sliding_window": 3}, False),
        (3, "Llama", {"heads": 3, "key_heads": 3}, True),
        (2, "Mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}, False),
    ],
)
def test_trainer(folder, stage, kind, settings, tiled):
    plain = copy.deepcopy(model := decoder(kind, **settings))
    config = auto_config(stage, shardwise={"tiled_loss": tiled})
    options = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "gradient_checkpointing": tiled}
    args = arguments(folder, config, parallelism_config=two_ranks(), learning_rate=0.1, **options)
    data = awkward_batches()
    trainer = transformers.Trainer(model, args, first, train_dataset=data, eval_dataset=data[:1] * 2)
    seen, before = watch(trainer), snapshot(plain)
    trainer.train()
    updates = whole_windows(seen)
    assert sorted(batch["input_ids"].shape[1] for batches in updates for batch in batches) == [*range(7, 15)]
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.1), updates, mean_over_batches)
    assert_same_weights(model, plain, before)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(plain(**data[0]).loss.item(), rel=1e-4)


@pytest.mark.parametrize(("stage", "packing"), [(2, False), (3, True)])
def test_sft_trainer(pretrained, folder, stage, packing):
    path = pretrained("neox")
    plain = AutoModelForCausalLM.from_pretrained(path)
    options = {"bf16": False, "packing": packing, "max_length": 15, "parallelism_config": two_ranks()}
    texts = datasets.Dataset.from_dict({"text": [f"w0 {sentence}" for sentence in sentences(16, 0)]})
    trainer = trl.SFTTrainer(
        str(path), arguments(folder, auto_config(stage), trl.SFTConfig, **options), train_dataset=texts
    )
    seen, before = watch(trainer), snapshot(plain)
    trainer.train()
    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.5), whole_windows(seen), mean_over_batches)
    assert_same_weights(trainer.model, plain, before)


def test_accelerate():
    plain = copy.deepcopy(model := decoder("Qwen3"))
    config = config_for(3, train_micro_batch_size_per_gpu=1, gradient_clipping=0.5)
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, parallelism_config=two_ranks())
    data, before = [*awkward_batches()[:3], batch_of("plain", 2, 0)], snapshot(plain)
    loader = torch.utils.data.DataLoader(data, collate_fn=first)
    engine, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    assert (len(loader), groups._get_sequence_parallel_rank()) == (4, dist.get_rank())
    for batch in loader:
        dist.all_reduce(count := (batch["shift_labels"] != -100).sum(), group=groups._get_sequence_parallel_group())
        labels = batch.pop("shift_labels")
        accelerator.backward(cross_entropy(engine(**batch).logits.mT, labels, reduction="sum") / count)

    def loss_of(model, batch):
        return model(**batch, use_cache=False).loss

    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.1), data, loss_of, clip=0.5)
    assert_same_weights(model, plain, before)
    with pytest.raises(shardwise.UsageError, match="with a cache"):
        engine(**batch, cache=transformers.DynamicCache())
    with pytest.raises(shardwise.UsageError, match="is not split"):
        plain(data[0]["input_ids"], position_ids=torch.arange(7, 14)[None])


def test_the_adapter_with_loaders_of_different_lengths():
    own = [batch_of("plain", 1 + 2 * number, number) for number in range(1 + dist.get_rank())]
    adapter = ulysses_sp.UlyssesSPDataLoaderAdapter(own, dist.get_rank(), dist.group.WORLD, 2, "cpu")
    for _ in range(2):
        assert [batch["position_ids"][0].tolist() for batch in adapter] == [[[0], [0], [0, 1]], [[], [], [2]]][
            dist.get_rank()
        ]


class Tiling(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mlp, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 7)

    def loss(self, x, y):
        return cross_entropy(self.head(x.flatten(0, -2)), y.flatten(), reduction="sum")


@pytest.mark.parametrize("stage", [2, 3])
def test_the_tiled_classes_follow_a_later_division(stage):
    plain = copy.deepcopy(model := seeded(Tiling))
    x, y, before = torch.randn(2, 7, 4), torch.randint(7, (2, 7)), snapshot(plain)
    engine, shards = engine_for(model, config_for(stage), lambda p: torch.optim.SGD(p, 0.1)), 2 + 3 * dist.get_rank()
    hidden = ulysses_sp.TiledMLP.apply(
        lambda m, tile: m(tile).tanh(), model.mlp, model.first(x), shards, [model.mlp.weight]
    )
    fused = ulysses_sp.TiledFusedLogitsLoss.apply(
        Tiling.loss, model, hidden, y, None, shards, [model.head.weight], "sum"
    )
    general = ulysses_sp.sequence_tiled_compute(model.loss, 7, shards, {"y": y, "x": hidden}, {}, "x", None, 0, "sum")
    engine.backward((fused + general) / 32)
    engine.step()

    def loss_of(model, _):
        return model.loss(model.mlp(model.first(x)).tanh(), y) / 16

    train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.1), [None], loss_of)
    assert_same_weights(model, plain, before)


def _attention(*operands):
    return scaled_dot_product_attention(*(t.permute(1, 2, 0, 3) for t in operands), is_causal=True).permute(2, 0, 1, 3)


def test_distributed_attention_with_mesh_param():
    model = seeded(
        nn.ModuleDict, {"attend": DistributedAttention(_attention, dist.group.WORLD), "linear": nn.Linear(2, 2)}
    )
    whole = torch.randn(5, 2, 3, 2)
    own = whole.tensor_split(2)[dist.get_rank()]
    with pytest.raises(shardwise.UsageError, match="pass mpu or mesh_param"):
        model.attend(own, own, own, 1)
    deepspeed.initialize(model=model, config=config_for(0), mesh_param=(1, 2))
    torch.testing.assert_close(
        model.attend(own, own, own, 1), _attention(*[whole] * 3).tensor_split(2)[dist.get_rank()]
    )
