"""Split sequences train as whole ones do in one process."""

import copy
import itertools

import peft
import pytest
import torch
import torch.distributed as dist
from long_sequences import (
    VOCABULARY,
    assert_split_trains_like_twin,
    awkward_batch,
    batch_of,
    decoder,
    loss_on,
    random_split_case,
)
from ranks import run_ranks
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from twin import STAGES, Mlp, Twin, config_for, engine_for, seeded

import shardwise

KINDS = {"Llama": {"tie_word_embeddings": True}, "Qwen3": {}, "Mistral": {"sliding_window": 4}}


def split(stage, accumulation=1, zero=None, **settings):
    return config_for(stage, accumulation, zero, **{"gradient_clipping": 0.5, "sequence_parallel_size": 2, **settings})


def _two_by_two():
    for (kind, settings), stage in itertools.product(KINDS.items(), STAGES):
        engine, _ = assert_split_trains_like_twin(decoder(kind, **settings), split(stage))
        halved = decoder(kind, **settings).bfloat16().float()
        assert_split_trains_like_twin(halved, split(stage, bf16={"enabled": True}), tolerance=0.05)
    assert (engine.train_batch_size(), engine.global_samples) == (8, 16)
    assert_split_trains_like_twin(decoder("Qwen3"), split(3, 2, {"mics_shard_size": 2}))
    for seed in range(10):
        random_split_case(seed)
    _groups_that_differ()


def _groups_that_differ():
    for stage in (2, 3):
        twin = Twin(model := decoder("Llama"), clip=0.5)
        engine = engine_for(model, split(stage))
        own = engine.sequence_group.data_rank
        with engine.join():
            for number in range(1 + own):
                engine.backward(loss_on(engine, awkward_batch(own, number)))
                engine.step()
        for pairs in ([(0, 0), (1, 0)], [(1, 1)]):
            twin.step_on(lambda plain, *pair: loss_on(plain, awkward_batch(*pair)), pairs)
        twin.assert_matches(engine)
        with torch.no_grad():  # one group's batch is too short to split, so it is done first
            batch = batch_of("plain", 1 + 8 * own, 0)
            torch.testing.assert_close(*(m(batch["input_ids"]).logits for m in (engine, twin.model)), atol=1e-4, rtol=0)
        dist.barrier()


def test_two_sequence_ranks_by_two_data_ranks():
    run_ranks(4, _two_by_two, timeout=280)


def _variants(folder):
    recompute = {"shardwise": {"recompute_activations": True}}
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    disk = {"device": "nvme", "nvme_path": str(folder)}
    reentrant = decoder("Qwen3")
    reentrant.activation_checkpointing_enable({"use_reentrant": True})
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    for model, config in (
        (peft.get_peft_model(decoder("Llama"), lora), split(3, 2, **recompute)),
        (decoder("Llama", 3, 3), split(3, 2, {"offload_optimizer": disk, "offload_param": disk})),
        (reentrant, split(3, 2)),
        (decoder("GPT2", head="LMHeadModel").eval(), split(3, 2, shardwise={"tiled_mlp": True, "tile_size": 2})),
        (decoder("Llama", num_hidden_layers=1), split(2, 2, compile={"backend": "eager"})),
        (decoder("Llama"), split(3, 2, shardwise={"rank_agreement": False})),
        (decoder("Llama", rope_parameters=rope, max_position_embeddings=5), split(1)),
        (decoder("Mixtral", **experts), split(3, 2)),
        (decoder("GptOss", 6, 3, attention="eager", sliding_window=3, **experts), split(3, 2, **recompute)),
    ):
        assert_split_trains_like_twin(model, config)

    scaled = split(3, 2, fp16={"enabled": True, "initial_scale_power": 10})
    assert_split_trains_like_twin(decoder("Llama"), scaled, steps=1, tolerance=0.01)

    def with_class(group, number):
        return awkward_batch(group, number) | {"labels": torch.tensor([0, 1])}

    assert_split_trains_like_twin(decoder("Llama", head="ForSequenceClassification"), split(3, 2), with_class)
    summed = split(3, gradient_allreduce_op="sum")  # over one group
    engine, twin = assert_split_trains_like_twin(decoder("Llama"), summed)

    tokens, lengths = batch_of("plain", 9, 0)["input_ids"], []
    engine.module.model.layers[0].mlp.register_forward_hook(lambda _, args, __: lengths.append(args[0].shape[1]))
    ours, theirs = (model(tokens, output_hidden_states=True) for model in (engine, twin.model))
    torch.testing.assert_close(
        (ours.logits, ours.hidden_states), (theirs.logits, theirs.hidden_states), atol=1e-4, rtol=0
    )
    assert lengths == [5 - dist.get_rank()]
    prompt = tokens[dist.get_rank(), None]
    assert torch.equal(*(model.generate(prompt, max_new_tokens=3) for model in (engine, twin.model)))
    _refusals()


def _refusals():
    with pytest.raises(shardwise.ConfigError, match=r"model\.layers\.0\.conv \(Lfm2ShortConv\)"):
        engine_for(decoder("Lfm2", layer_types=["conv", "full_attention"]), split(0))
    with pytest.raises(shardwise.ConfigError, match=r"wrap attention in shardwise\.sequence_parallel"):
        engine_for(Mlp(), split(0))
    with pytest.raises(shardwise.ConfigError, match="3 does not divide the 2 rank"):
        engine_for(Mlp(), split(0, sequence_parallel_size=3))
    (model := Own()).memory = nn.GRU(2, 2)
    with pytest.raises(shardwise.ConfigError, match=r"memory \(GRU\)"):
        engine_for(model, split(0))
    with pytest.raises(shardwise.UsageError, match="cut the batch with"):
        engine_for(Own(), split(0))(torch.ones(1, 4).long(), torch.arange(4))
    for form in ("plain", "padded"):
        with pytest.raises(shardwise.UsageError, match=r"model\.layers\.0 \(XGLM"):
            loss_on(engine_for(decoder("XGLM", attention="eager", ffn_dim=4), split(3)), batch_of(form, 7, 0))
    engine = engine_for(decoder("Llama"), split(2))
    with pytest.raises(shardwise.RankMismatchError, match="different batches"):
        loss_on(engine, batch_of("plain", 6, dist.get_rank()))
    with pytest.raises((shardwise.RankMismatchError, shardwise.RankLostError)) as caught:
        engine.step() if dist.get_rank() else loss_on(engine, batch_of("plain", 6, 0))
    assert dist.get_rank() or "rank 0: in the sequence exchange for forward; rank 1: in step" in str(caught.value)


def test_lora_offload_experts_other_heads_and_refusals(tmp_path):
    run_ranks(2, _variants, tmp_path)


def _causal(query, key, value):
    return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.out, self.extra = nn.Linear(12, 20), nn.Linear(12, 12), nn.Linear(12, 12)
        self.attend = shardwise.sequence_parallel(_causal)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (10, 2)).transpose(1, 2).split([6, 2, 2], 1)
        return x + self.out(self.attend(*heads).transpose(1, 2).flatten(2))


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, 12), nn.Embedding(20, 12)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(12, 12), nn.Tanh()) for _ in range(3))
        self.head = nn.Linear(12, VOCABULARY)

    def forward(self, tokens, positions):
        x = self.tokens(tokens) + self.places(positions)
        for block in self.blocks:
            x = block(x)
            for number, expert in enumerate(self.experts):  # slices need different weights between two exchanges
                if (chosen := positions // 2 == number).any():
                    x = x + expert(x) * chosen[:, None]
        return self.head(x)


def _own_model():
    def batch(number):
        made = batch_of(["prompt", "plain"][number % 2], [8, 7, 2, 11][number], number)
        return made["input_ids"], torch.arange(made["labels"].shape[1])[None], made["labels"]

    def summed(model, tokens, positions, labels):
        losses = cross_entropy(model(tokens, positions[0]).flatten(0, 1), labels.flatten().relu(), reduction="none")
        return (losses * (counts := labels.flatten() >= 0)).sum(), counts.sum()

    for stage, recompute in ((0, False), (1, True), (2, False), (3, False), (3, True)):
        twin = Twin(model := seeded(Own), clip=0.5)
        engine = engine_for(
            model, split(stage, 2, sequence_parallel_size=3, shardwise={"recompute_activations": recompute})
        )
        for numbers in ((0, 1), (2, 3)):
            for number in numbers:
                total, count = summed(engine, *map(engine.sequence_group.cut, batch(number)))
                engine.backward(total / count, weight=count)  # NaN where a slice has no label, or no token
                engine.step()
            totals, counts = zip(*(summed(twin.model, *batch(number)) for number in numbers), strict=True)
            (sum(totals) / sum(counts)).backward()
            assert float(engine.get_global_grad_norm()) == pytest.approx(twin.update(), rel=1e-4)
        twin.assert_matches(engine)
    torch.testing.assert_close(*(summed(plain, *batch(1)) for plain in (copy.deepcopy(model), twin.model)))

    # As on DeepSpeed: the script cuts, and each rank's loss is its share of the whole.
    for stage, bare, options in ((2, True, {"mesh_param": (1, 3)}), (3, False, {"mpu": _Mpu()})):
        twin = Twin(model := seeded(Own))
        engine = engine_for(model, config_for(stage), **options)
        total, count = summed(twin.model, *batch(1))
        (total / count).backward()
        loss = summed(engine, *(t.tensor_split(3, 1)[dist.get_rank()] for t in batch(1)))[0] / count
        loss.backward() if bare else engine.backward(loss)
        engine.step()
        assert float(engine.get_global_grad_norm()) == pytest.approx(twin.update(), rel=1e-4)
        assert engine.train_batch_size() == 4


class _Mpu:
    get_sequence_parallel_world_size = staticmethod(dist.get_world_size)

    def get_sequence_parallel_group(self):
        return dist.group.WORLD


def test_a_model_of_ones_own_whose_slices_differ():
    run_ranks(3, _own_model)


def _resume(folder):
    data = [{name: rows[0] for name, rows in batch_of("plain", 7, seed).items()} for seed in range(12)]

    def start(stage, size):
        sizes = {"train_batch_size": 4, "train_micro_batch_size_per_gpu": size, "sequence_parallel_size": size}
        return engine_for(decoder("Llama"), split(stage, 2, **sizes), training_data=data)

    def train(engine, count):
        for batch in itertools.islice(engine.training_dataloader, count):
            engine.backward(loss_on(engine, batch), weight=batch["labels"].numel())
            engine.step()

    train(whole := start(2, 1), 6)
    for sizes in ((2, 1), (1, 2)):
        train(first := start(3, sizes[0]), 3)  # in the middle of a window
        first.save_checkpoint(folder / str(sizes[0]))
        (second := start(1, sizes[1])).load_checkpoint(folder / str(sizes[0]))
        train(second, 3)
        assert (second.global_steps, second.global_samples) == (3, 12)
        torch.testing.assert_close(*(shardwise.full_state_dict(e.module) for e in (second, whole)), atol=1e-5, rtol=0)


def test_checkpoints_resume_with_the_axis_added_or_gone(tmp_path):
    run_ranks(2, _resume, tmp_path)
