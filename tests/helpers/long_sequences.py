"""Tiny decoders and awkward batches, trained with split sequences beside the twin."""

import random

import torch
import torch.distributed as dist
import transformers
from twin import Twin, config_for, engine_for, seeded

import shardwise

VOCABULARY = 37
FORMS = ("plain", "packed", "padded", "prompt")


def decoder(kind, heads=4, key_heads=2, head="ForCausalLM", attention="sdpa", **settings):
    sizes = {"hidden_size": 4 * heads, "head_dim": 4, "intermediate_size": 20, "num_hidden_layers": 2}
    settings = {**sizes, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **settings}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=VOCABULARY, num_attention_heads=heads, num_key_value_heads=key_heads, **settings
    )
    config._attn_implementation = attention
    return seeded(getattr(transformers, kind + head), config)


def batch_of(form, length, seed, rows=2):
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    batch, places = {"input_ids": tokens, "labels": tokens.clone()}, torch.arange(length)
    if form == "packed":
        batch["position_ids"] = torch.stack([places % (3 + 2 * row) for row in range(rows)])
    elif form == "padded":  # one row on the left, and the others on the right
        batch["attention_mask"] = torch.stack([places >= 2, *[places < length - 3] * (rows - 1)]).long()
        batch["labels"][(batch["attention_mask"] * batch["attention_mask"].roll(1, 1)) == 0] = -100
    elif form == "prompt":  # only the last slice has labels
        batch["labels"][:, :-1] = -100
    return batch


def awkward_batch(group, number):
    """Lengths differ between groups and steps, and most are odd."""
    return batch_of(FORMS[(group + 2 * number + number // 2) % 4], 7 + 2 * number + 3 * group, 10 * number + group)


def loss_on(model, batch):
    return model(**{name: tensor.to(model.device) for name, tensor in batch.items()}, use_cache=False).loss


def assert_split_trains_like_twin(model, config, batches=awkward_batch, steps=2, tolerance=1e-4, loss_of=loss_on):
    """The loss, the norm, and the error of the weights relative to how far they moved."""
    twin = Twin(model, clip=config["gradient_clipping"])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    engine = engine_for(model, config)
    group, count = engine.sequence_group, engine.gradient_accumulation_steps()
    assert group.size == config.get("sequence_parallel_size", 1)
    for step in range(steps):
        numbers = range(step * count, (step + 1) * count)
        for number in numbers:
            batch = batches(group.data_rank, number)
            loss = loss_of(engine, batch)
            torch.testing.assert_close(loss.float().cpu(), loss_of(twin.model, batch), rtol=tolerance, atol=1e-6)
            engine.backward(loss)
            engine.step()
        pairs = [(data_rank, number) for number in numbers for data_rank in range(group.data_size)]
        norm = twin.step_on(lambda plain, *pair: loss_of(plain, batches(*pair)), pairs)
        torch.testing.assert_close(float(engine.get_global_grad_norm()), norm, rtol=tolerance, atol=1e-6)
    ours, theirs = shardwise.full_state_dict(model), twin.model.state_dict()
    error, moved = (torch.cat([(one[n] - theirs[n]).flatten() for n in theirs]).norm() for one in (ours, before))
    assert error < tolerance * moved, (error, moved)
    return engine, twin


def random_split_case(seed):
    choose, ranks = random.Random(seed), dist.get_world_size()
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    zero = {
        choose.choice(["mics_shard_size", "zero_hpz_partition_size"]): choose.choice(divisors),
        "stage3_prefetch_bucket_size": choose.choice([0, 1, 1e9]),
        "stage3_max_reuse_distance": choose.choice([0, 1e9]),
        "offload_optimizer": {"device": choose.choice(["none", "none", "cpu"])},
    }
    switches = {key: choose.random() < 0.5 for key in ("recompute_activations", "tiled_loss", "tiled_mlp")}
    config = config_for(
        choose.choice([0, 1, 2, 3, 3, 3]),
        choose.randint(1, 2),
        zero,
        gradient_clipping=choose.choice([0, 0.5]),
        sequence_parallel_size=choose.choice(divisors[1:]),
        shardwise={**switches, "tile_size": choose.randint(2, 6)},
    )
    heads, key_heads = choose.choice([(1, 1), (3, 1), (3, 3), (4, 2), (6, 2), (6, 3), (8, 4)])
    kind, settings = choose.choice([("Llama", {}), ("Qwen3", {}), ("Mistral", {"sliding_window": 3})])
    tied, attention = choose.random() < 0.5, choose.choice(["sdpa", "eager"])

    def batches(group, number):
        pick = random.Random(f"{seed} {group} {number}")
        form = pick.choice(FORMS)
        return batch_of(form, pick.randint(7 if form == "padded" else 2, 13), pick.randrange(99), pick.randint(1, 2))

    model = decoder(kind, heads, key_heads, attention=attention, tie_word_embeddings=tied, **settings)
    try:
        assert_split_trains_like_twin(model, config, batches)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {kind}, {heads} and {key_heads} heads, {config}") from error
