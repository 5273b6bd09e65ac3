"""Any rank may read, save or evaluate while the others are elsewhere."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from alone import be_impatient, random_run
from loops import Loop
from peft import LoraConfig, PeftModel, get_peft_model
from ranks import run_ranks
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from twin import Mlp, config_for, engine_for, inputs, seeded

import shardwise
from shardwise.sharding.one_sided import OneSided
from shardwise.sharding.tensors.shards import WeightShard


def _random_runs(seeds):
    be_impatient()
    reads, read = [], OneSided._read
    OneSided._read = lambda *args, **kwargs: (reads.append(1), read(*args, **kwargs))[1]
    for seed in seeds:
        random_run(seed)
    return len(reads)


@pytest.mark.parametrize(("world_size", "seeds"), [(2, range(6)), (4, range(13, 15))])
def test_ranks_that_read_edit_evaluate_save_and_wait_at_random_see_the_twin(world_size, seeds):
    assert all(run_ranks(world_size, _random_runs, seeds, timeout=280))


def _llama():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    return seeded(LlamaForCausalLM, LlamaConfig(vocab_size=17, tie_word_embeddings=True, **sizes))


def _save_and_generate(folder):
    prompt, options = torch.tensor([[3, 4]]), {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    for number, (front_end, has_adapter) in enumerate([("engine", False), ("fully_shard", False), ("engine", True)]):
        model = _llama()
        if has_adapter:
            model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
        twin = copy.deepcopy(model)
        if front_end == "engine":
            engine_for(model, config_for(3))
        else:
            for module in (*model.model.layers, model):
                shardwise.fully_shard(module)
        if dist.get_rank() == 0:
            model.save_pretrained(out := folder / str(number))
            loaded = PeftModel.from_pretrained(_llama(), out) if has_adapter else LlamaForCausalLM.from_pretrained(out)
            torch.testing.assert_close(loaded.state_dict(), twin.state_dict(), rtol=0, atol=0)
        dist.barrier()
        if dist.get_rank() == 1:
            assert torch.equal(model.generate(prompt, **options), twin.generate(prompt, **options))
        dist.barrier()


def test_one_rank_saves_a_model_or_an_adapter_and_generates_while_the_other_is_in_a_barrier(tmp_path):
    run_ranks(2, _save_and_generate, tmp_path)


def _what_moves(folder):
    gather, moved = WeightShard.gather, []
    WeightShard.gather = lambda shard: (moved.append(shard.name), gather(shard))[1]
    model = get_peft_model(_llama(), LoraConfig(r=2, target_modules=["q_proj"]))
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    engine_for(model, config_for(3))
    assert {name: value.shape for name, value in model.state_dict(keep_vars=True).items()} == shapes and not moved
    model.save_pretrained(folder / str(dist.get_rank()))
    assert len(moved) == 4 and all("lora_" in name for name in moved)


def test_shapes_move_nothing_and_saving_an_adapter_moves_only_that(tmp_path):
    run_ranks(2, _what_moves, tmp_path)


def _past_torch_functions():
    for layout in (3, "fully_shard"):
        model, plain, twin = Loop(layout).model, Mlp(), seeded(Mlp)
        plain.first.weight.data, plain.first.bias.data = model.state_dict()["first.weight"], model.first.bias.data
        torch.testing.assert_close(plain.first.state_dict(), twin.first.state_dict())


def test_a_view_of_weights_has_its_values_for_code_that_takes_its_memory():
    run_ranks(2, _past_torch_functions)


class _FilledOnRank0(nn.Module):
    def __init__(self, with_barrier):
        super().__init__()
        self.first = nn.Linear(5, 7)
        if dist.get_rank() == 0:
            self.first.weight.data.fill_(3)
            with torch.no_grad():
                self.first.bias.mul_(2)
        if with_barrier:
            dist.barrier()
        self.copy = copy.deepcopy(self.first)
        self.scale = nn.Parameter(torch.full((9,), 1.0 + dist.get_rank()))
        self.first.weight.data.mul_(torch.ones(7, 5).tril())


def _init_on_rank_0():
    for with_barrier in (False, True):
        expected = [seeded(_FilledOnRank0, with_barrier, seed=dist.get_rank()).state_dict()]
        dist.broadcast_object_list(expected)
        with shardwise.zero.Init():
            model = seeded(_FilledOnRank0, with_barrier, seed=dist.get_rank())
        torch.testing.assert_close(shardwise.full_state_dict(model), dict(expected[0]), rtol=0, atol=0)
    with shardwise.zero.Init():
        model = Mlp()
    twin = seeded(Mlp, seed=7)
    if dist.get_rank() == 0:
        model.load_state_dict(twin.state_dict())
    else:
        time.sleep(0.1)
    torch.testing.assert_close(engine_for(model, config_for(3))(inputs(0, 0)), twin(inputs(0, 0)))


def test_under_zero_init_all_get_what_rank_0_fills():
    run_ranks(3, _init_on_rank_0)
