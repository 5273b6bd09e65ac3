"""Layers that a tensor group splits train as they do in one process."""

import runpy
import time
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from long_sequences import awkward_batch, batch_of, decoder, loss_on
from ranks import run_ranks
from split_layers import assert_trains_split, split_names, tensor_config
from torch import nn
from twin import STAGES, Mlp, Twin, config_for, engine_for, seeded

import shardwise
from shardwise.config.validation import validate_config
from shardwise.parallel.peers import PeerGroup
from shardwise.parallel.tensor.axis import tp_model_init

ATTENTION = ("q_proj.weight", "k_proj.weight", "o_proj.weight")
MLP = ("up_proj.weight", "down_proj.weight")
RECOMPUTE = {"recompute_activations": True}


def _with_random_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.3)
    return model


def _with_lora(model, **options):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def _beside_data_parallelism():
    for stage in STAGES:
        biased = decoder("Llama", 6, 3, attention_bias=True, mlp_bias=True, intermediate_size=21)
        split = (*ATTENTION, *MLP, "q_proj.bias", "lm_head.weight", "embed_tokens.weight")
        assert_trains_split(_with_random_biases(biased), tensor_config(stage, accumulation=2), split)
        config = tensor_config(stage, shardwise=RECOMPUTE if stage % 2 else {})
        assert_trains_split(decoder("Qwen3", tie_word_embeddings=True), config, (*ATTENTION, "embed_tokens.weight"))
    for stage in (1, 3):
        model = _with_random_biases(
            _with_lora(decoder("Llama", attention_bias=True, mlp_bias=True), lora_bias=stage == 1)
        )
        assert_trains_split(
            model, tensor_config(stage), ("q_proj.lora_B.default.weight", "o_proj.lora_A.default.weight")
        )
    offload = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}, "zero_hpz_partition_size": 2}
    own = {"tiled_loss": True, "tiled_mlp": True, "tile_size": 7}
    assert_trains_split(decoder("Llama"), tensor_config(3, zero=offload, shardwise=own), MLP)


def test_tensor_by_data_ranks_match_one_process_at_every_stage():
    run_ranks(4, _beside_data_parallelism, timeout=280)


def _overflow():
    for stage in STAGES:
        model = decoder("Llama").half().float()
        twin = Twin(model, clip=0.5)
        engine = engine_for(
            model, tensor_config(stage, fp16={"enabled": True, "initial_scale_power": 6, "hysteresis": 1})
        )
        batch = awkward_batch(dist.get_rank() // 2, 0)
        engine.backward(loss_on(engine, batch) * (1e9 if dist.get_rank() == 3 else 1))
        engine.step()
        assert (engine.skipped_steps, engine.optimizer.cur_scale) == (1, 32)
        twin.assert_matches(engine, atol=0)
        engine.backward(loss_on(engine, batch))
        engine.step()
        norm = twin.step_on(lambda plain, *pair: loss_on(plain, awkward_batch(*pair)), [(0, 0), (1, 0)])
        assert float(engine.get_global_grad_norm()) == pytest.approx(norm, rel=5e-3)
        twin.assert_matches(engine, atol=1e-4)


def _with_sequences():
    for stage in (1, 3):
        config = tensor_config(stage, sequence_parallel_size=2)
        if stage == 3:  # the slices then have different numbers of tiles, and so of exchanges
            config["shardwise"] = {**RECOMPUTE, "tiled_mlp": True, "tile_size": 3}
        assert_trains_split(decoder("Qwen3", 6, 3 if stage == 3 else 1), config, ("q_proj.weight", *MLP))
    with pytest.raises(shardwise.ConfigError, match="sequences that the script cuts"):
        engine_for(decoder("Llama"), tensor_config(2), mesh_param=(2, 2))


def _four_members():
    def batches(_, number):  # large enough to be summed in two exchanges
        return batch_of("plain", 23, number, rows=25)

    model = decoder("Llama", 8, 2, num_hidden_layers=1)
    assert_trains_split(model, tensor_config(2, 4), ("q_proj.weight", *MLP), batches, steps=1)


def _saved_by_one_rank(folder):
    for stage in (1, 3):
        engine, twin = assert_trains_split(decoder("Llama"), tensor_config(stage), MLP, steps=1)
        if dist.get_rank() == 0:
            time.sleep(0.2)  # the others are then in their next forward
            engine.module.save_pretrained(folder)
            saved = transformers.LlamaForCausalLM.from_pretrained(folder)
            torch.testing.assert_close(saved.state_dict(), twin.model.state_dict())
        engine.backward(loss_on(engine, batch_of("plain", 5, 0)))
        engine.step()


def _with_muon():
    """Split and whole parameters have different holders, and one owner each."""

    def muon(parameters):
        return torch.optim.Muon([p for p in parameters if p.ndim == 2], lr=0.02)

    model = decoder("Llama", num_hidden_layers=1)
    twin, section = Twin(model, muon), {"vocab_parallel_embedding": False}
    engine = engine_for(
        model, tensor_config(2, zero={"mics_shard_size": 2}, section=section, gradient_clipping=0), muon
    )
    before = twin.model.lm_head.weight.clone()
    engine.backward(loss_on(engine, awkward_batch(dist.get_rank() // 2, 0)))
    engine.step()
    twin.step_on(lambda plain, *pair: loss_on(plain, awkward_batch(*pair)), [(0, 0), (1, 0)])
    twin.assert_matches(engine, atol=5e-4)  # it iterates in bfloat16
    assert (twin.model.lm_head.weight - before).abs().max() > 5e-3


def _on_four_ranks(folder):
    _with_muon()
    _overflow()
    _with_sequences()
    _four_members()
    _saved_by_one_rank(folder)


def test_overflow_sequences_larger_groups_and_saving_alone(tmp_path):
    run_ranks(4, _on_four_ranks, tmp_path, timeout=280)


def _architectures():
    one_key_head = _with_lora(decoder("Qwen3", 3, 1, attention="eager"))
    assert_trains_split(one_key_head, tensor_config(2), ("q_proj.base_layer.weight",))
    assert not any("k_proj" in name for name in split_names(one_key_head))
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    for kind, settings, split in (
        ("Phi3", {}, ("qkv_proj.weight", "gate_up_proj.weight", "down_proj.weight")),
        ("Olmo2", {}, ATTENTION),
        ("GPTNeoX", {"heads": 3}, ("query_key_value.weight", "dense.weight")),
        ("Gemma2", {"attention": "eager"}, (*ATTENTION, "embed_tokens.weight")),
        ("Laguna", {"heads": 6, "key_heads": 3, "shared_expert_intermediate_size": 8, **experts}, ("g_proj.weight",)),
        ("Qwen3Moe", experts, ATTENTION),
        ("Llama", {"heads": 1, "key_heads": 1}, MLP),
    ):
        assert_trains_split(_with_random_biases(decoder(kind, **settings)), tensor_config(3), split, steps=1)
    config = transformers.GPTJConfig(
        vocab_size=37, n_embd=12, n_layer=1, n_head=3, rotary_dim=2, bos_token_id=1, eos_token_id=1
    )
    assert_trains_split(seeded(transformers.GPTJForCausalLM, config), tensor_config(0), ["q_proj.weight"], steps=1)
    dora = _with_lora(decoder("Llama"), use_dora=True)
    assert_trains_split(dora, tensor_config(1), ["lm_head.weight"], steps=1)

    rules = [
        {"patterns": [r".*c_attn\.weight"], "partition_type": "column", "shape": [3, -1], "partition_dim": 0},
        {"patterns": [r".*c_fc\.weight"], "partition_type": "column"},
        {"patterns": [r".*c_proj\.weight"], "partition_type": "row"},
    ]

    def gpt2():
        sizes = {"n_embd": 12, "n_head": 3, "n_layer": 2, "vocab_size": 37, "initializer_range": 0.2}
        config = transformers.GPT2Config(
            **sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=1, eos_token_id=1
        )
        return _with_random_biases(seeded(transformers.GPT2LMHeadModel, config))

    section = {"partition_config": {"layer_specs": rules}, "vocab_parallel_lm_head": True}
    assert_trains_split(gpt2(), tensor_config(3, section=section), ("c_attn.bias", "c_proj.weight", "wte.weight"))
    del rules[0]["shape"]
    with pytest.raises(shardwise.UsageError, match=r"h\.0\.attn does not compute the same"):
        loss_on(engine_for(gpt2(), tensor_config(1, section=section)), batch_of("plain", 5, 0))


def test_other_architectures_by_their_own_plan_or_a_config_s():
    run_ranks(2, _architectures, timeout=280)


def _from_all_ranks(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def _dropout():
    norms = []
    for own in ({}, RECOMPUTE):
        model, seen = _with_lora(decoder("Llama", 6, 3, attention_dropout=0.5), lora_dropout=0.5).train(), {}
        layer = model.get_base_model().model.layers[0]
        for name, module in (("whole", layer.mlp.up_proj), ("split", layer.mlp.down_proj)):
            module.lora_dropout.default.register_forward_hook(
                lambda _, __, output, name=name, seen=seen: seen.setdefault(name, []).append((output == 0).tolist())
            )
        engine = engine_for(model, tensor_config(2, shardwise=own))
        torch.manual_seed(dist.get_rank())
        for _ in range(2):
            engine.backward(loss := loss_on(engine, batch_of("plain", 9, 0)))
            engine.step()
        first, second = _from_all_ranks((seen, loss.item()))
        assert first[1] == second[1] and first[0]["whole"] == second[0]["whole"]
        assert first[0]["split"][0] != second[0]["split"][0] and seen["split"][0] != seen["split"][-1]
        norms.append(float(engine.get_global_grad_norm()))
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)


def _generation_and_inputs():
    for stage in (0, 3):
        engine, twin = assert_trains_split(decoder("Qwen3", 3, 1), tensor_config(stage), MLP, steps=1)
        model, prompt = engine.module.eval(), batch_of("plain", 4, 0)["input_ids"]
        torch.manual_seed(dist.get_rank())
        sampled = model.generate(prompt, max_new_tokens=5, do_sample=True)
        torch.manual_seed(0)
        assert sampled.tolist() == twin.model.eval().generate(prompt, max_new_tokens=5, do_sample=True).tolist()

        ours, theirs = (torch.linspace(-1, 1, 96).view(2, 4, 12).requires_grad_() for _ in range(2))
        engine.backward(engine(inputs_embeds=ours, labels=prompt).loss)
        twin.model(inputs_embeds=theirs, labels=prompt).loss.backward()
        torch.testing.assert_close(ours.grad, theirs.grad)
        engine.step()
        with pytest.raises(IndexError):
            engine(prompt + 37)
    for call in (engine, model.model):
        with pytest.raises(shardwise.RankMismatchError, match="different batches"):
            call(prompt.roll(dist.get_rank(), 1))


class FeedsItself(nn.Module):
    """Its first logits are not the last thing that is split."""

    def __init__(self):
        super().__init__()
        self.inner = decoder("Llama", num_hidden_layers=1)

    def forward(self, tokens):
        return self.inner(inputs_embeds=self.inner(tokens).logits[..., :16], labels=tokens).loss


def _exchanges():
    assert_trains_split(FeedsItself(), tensor_config(1), MLP, loss_of=lambda model, batch: model(batch["input_ids"]))
    model, labels, swap = decoder("Llama"), [], PeerGroup.swap
    engine = engine_for(model, tensor_config(1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PeerGroup, "swap", lambda group, label, *rest: labels.append(label) or swap(group, label, *rest))
        engine.backward(loss_on(engine, batch_of("plain", 5, 0)))
    engine.step()
    # One each way for the embedding and the two blocks of two layers, and the head's in forward.
    assert (len(labels), sum("backward" in label for label in labels)) == (11, 5)


def _start_up():
    model = tp_model_init(decoder("Llama"), 2, torch.float32)
    with pytest.raises(shardwise.ConfigError, match="autotp_size is 1, but tp_model_init makes it 2"):
        engine_for(model, tensor_config(0, 1))
    engine = engine_for(model, config_for(0, train_batch_size=8))  # as DeepSpeed counts
    assert engine.train_batch_size() == 4 and split_names(model)
    with pytest.raises(shardwise.ConfigError, match="finds nothing to split in Mlp"):
        engine_for(Mlp(), tensor_config(0))
    section = {"partition_config": {"layer_specs": [{"patterns": [r"blocks\.0\.1"]}]}}
    with pytest.raises(shardwise.ConfigError, match=r"cannot split blocks\.0\.1: .*LayerNorm"):
        engine_for(Mlp(), tensor_config(0, section=section))
    with shardwise.zero.Init():
        model = decoder("Llama")
    batch = batch_of("plain", 5, 0)
    torch.testing.assert_close(loss_on(engine_for(model, tensor_config(3)), batch), loss_on(decoder("Llama"), batch))


def _merged_adapter():
    """As TRL generates."""
    engine, twin = assert_trains_split(_with_lora(decoder("Llama")), tensor_config(3), ["base_layer.weight"], steps=1)
    batch = batch_of("plain", 5, 0)
    with torch.no_grad():
        with shardwise.zero.GatheredParameters(engine.module.parameters()):
            engine.module.merge_adapter()
            torch.testing.assert_close(loss_on(engine, batch), loss_on(twin.model, batch))
            engine.module.unmerge_adapter()
        twin.assert_matches(engine)


def _views_that_outlive_their_block():
    batch = batch_of("plain", 5, 0)
    for stage in (0, 3):
        for take in (torch.Tensor.detach, lambda weight: weight.data[1:]):
            engine = engine_for(decoder("Llama"), tensor_config(stage))
            with shardwise.zero.GatheredParameters(weight := engine.module.model.layers[0].mlp.up_proj.weight):
                view = take(weight).mul_(2)
            weight.data.mul_(2)
            engine.backward(loss_on(engine, batch))
            engine.step()
            view.zero_()
            with pytest.raises(shardwise.UsageError, match=r"a view of .*up_proj\.weight .* changed no weight"):
                engine.backward(loss_on(engine, batch))
                engine.step()


def _on_two_ranks():
    _views_that_outlive_their_block()
    _merged_adapter()
    _dropout()
    _exchanges()
    _start_up()
    _generation_and_inputs()


def test_dropout_generation_inputs_and_start_up():
    run_ranks(2, _on_two_ranks, timeout=280)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"tp": {"tp_size": 4}}, "tp.tp_size 4, but autotp_size 2"),
        ({"injection_policy_tuple": ["o_proj"]}, "injection_policy_tuple.* is not supported"),
        ({"partition_config": {"layer_specs": [{"patterns": ["("]}]}}, "no regular expression"),
        ({"partition_config": {"layer_specs": [{"patterns": ["a"], "partition_type": "diagonal"}]}}, "diagonal"),
    ],
)
def test_wrong_sections_are_named(section, message):
    with pytest.raises(shardwise.ConfigError, match=message):
        validate_config(tensor_config(0, section=section))


def _example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tensor_parallel.py"))["counted"].tolist()


def test_the_example_learns_to_count():
    assert run_ranks(2, _example) == [[list(range(7, 15))]] * 2
