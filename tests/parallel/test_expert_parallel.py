"""The experts of transformers' models, dealt out to the ranks."""

import importlib
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed as dist
from long_sequences import batch_of, decoder, loss_on
from mixtures import assert_mixture_trains_like_twin, mixture, one_sided, split
from ranks import run_ranks
from torch import nn
from torch.nn.functional import cross_entropy
from twin import STAGES, Twin, assert_trains_like_twin, engine_for, inputs, seeded

import shardwise
from shardwise.config.validation import review_config
from shardwise.errors import ConfigError, RankLostError, RankMismatchError
from shardwise.parallel.experts import grouped

RECOMPUTE = {"shardwise": {"recompute_activations": True}}
HOST = {"device": "cpu"}


def _beside_data():
    for stage, kind in zip(STAGES, ("GptOss", "Qwen3Moe", "Mixtral", "Mixtral"), strict=True):
        engine, twin = assert_mixture_trains_like_twin(mixture(kind), split(stage, accumulation=1 + stage % 2))
        shapes = [{name: p.shape for name, p in model.named_parameters()} for model in (engine.module, twin.model)]
        assert shapes[0] == shapes[1]
        engine, _ = assert_mixture_trains_like_twin(one_sided(), split(stage, **RECOMPUTE if stage % 2 else {}))
        assert [p.spec.local_shape[0] for p in engine._sharded.parameters if ".experts." in p.name] == [4] * 4
    offload = {"offload_optimizer": HOST, "offload_param": HOST}
    assert_mixture_trains_like_twin(mixture("Qwen3Moe"), split(3, 4, zero=offload))
    assert_mixture_trains_like_twin(mixture(), split(2, 4, sequence_parallel_size=2, **RECOMPUTE))
    assert_mixture_trains_like_twin(mixture(), split(3, 2, sequence_parallel_size=2))
    for stage, kind in ((1, "Mixtral"), (3, "DeepseekV3")):
        assert_mixture_trains_like_twin(mixture(kind), split(stage, tensor_parallel={"autotp_size": 2}))
    for stage in (1, 3):
        _without_labels(stage)
        _overflow(stage)
        _generate(stage)


def _without_labels(stage):
    def summed(model, rank):
        tokens = batch_of("plain", 5 + rank, rank)["input_ids"]
        counts = torch.arange(tokens.numel()) < 3 * rank  # none on rank 0
        losses = cross_entropy(model(tokens).logits.flatten(0, 1), tokens.flatten(), reduction="none")
        return (losses * counts).sum(), counts.sum()

    twin = Twin(model := mixture(), clip=0.5)
    engine = engine_for(model, split(stage, **RECOMPUTE if stage == 3 else {}))
    total, count = summed(engine, dist.get_rank())
    engine.backward(total / count, weight=count)
    engine.step()
    totals, counts = zip(*(summed(twin.model, rank) for rank in range(4)), strict=True)
    (sum(totals) / sum(counts)).backward()
    assert float(engine.get_global_grad_norm()) == pytest.approx(twin.update(), rel=1e-4)
    twin.assert_matches(engine)


def _overflow(stage):
    """Rank 3 has half of the experts of one group. All that overflows is their gradient."""
    twin, rank = Twin(model := one_sided().half().float(), clip=0.5), dist.get_rank()
    engine = engine_for(model, split(stage, fp16={"enabled": True, "initial_scale_power": 6, "hysteresis": 1}))
    before = shardwise.full_state_dict(model)
    weight = next(p for p in engine._sharded.parameters if p.name.endswith("0.mlp.experts.down_proj"))
    receive = weight.receive_gradient
    weight.receive_gradient = lambda gradient: receive(gradient * (torch.inf if rank == 3 else 1))
    engine.backward(loss_on(engine, batch_of("plain", 6, rank)))
    engine.step()
    assert engine.skipped_steps == 1 and engine.optimizer.cur_scale == 32
    torch.testing.assert_close(shardwise.full_state_dict(model), before, rtol=0, atol=0)
    del weight.receive_gradient
    engine.backward(loss_on(engine, batch_of("plain", 6, rank)))
    engine.step()
    norm = twin.step(lambda plain, rank, _: loss_on(plain, batch_of("plain", 6, rank)), [0])
    assert float(engine.get_global_grad_norm()) == pytest.approx(norm, rel=0.01)
    torch.testing.assert_close(
        shardwise.full_state_dict(model), twin.model.state_dict(), rtol=0, atol=1e-3, check_dtype=False
    )


def _generate(stage):
    """Members stop at different times, and so do groups."""
    twin, rank = Twin(model := mixture(output_router_logits=False)), dist.get_rank()
    engine_for(model, split(stage))
    prompt, count = batch_of("plain", 3 + rank, rank)["input_ids"], [3, 1, 1, 2][rank]
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    assert torch.equal(model.generate(prompt, **options), twin.model.generate(prompt, **options))


def test_experts_by_data_match_the_twin_at_every_stage():
    run_ranks(4, _beside_data, timeout=280)


def _refusals():
    def refused(model, message, **section):
        with pytest.raises(ConfigError, match=message):
            engine_for(model, split(2) | {"expert_parallel": {"autoep_size": 2, **section}})

    refused(decoder("Llama"), "finds no experts in LlamaForCausalLM")
    refused(mixture(num_local_experts=1, num_experts_per_tok=1), "autoep_size 2 is more than its 1 experts")
    refused(mixture(), "autoep_size 4 does not divide the 2 rank", autoep_size=4)
    refused(mixture(), "top_k is 1, but the model routes by its own config, which has 2", top_k=1)
    refused(mixture(), "score_func is 'sigmoid'", score_func="sigmoid")
    on_experts = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    refused(peft.get_peft_model(mixture(), on_experts), "experts.base_layer .* put LoRA on other layers")

    agreeing = {"autoep_size": 2, "top_k": 2, "score_func": "softmax", "route_norm": True, "score_apply": "auto"}
    adapted = peft.get_peft_model(mixture(), peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    dist.broadcast_object_list(first := [adapted.state_dict()])
    adapted.load_state_dict(first[0])
    assert_mixture_trains_like_twin(adapted, split(3) | {"expert_parallel": agreeing})

    engine = engine_for(mixture(), split(2))
    modes = r"rank 0: in .*with gradients.*rank 1: in .*no_grad"
    with pytest.raises(RankMismatchError, match=modes), torch.set_grad_enabled(dist.get_rank() == 0):
        loss_on(engine, batch_of("plain", 4, 0))
    with pytest.raises(RankMismatchError, match=r"rank 0: in model.layers.1.mlp.experts.*rank 1: in model.layers.0"):
        engine.module.model.layers[1 - dist.get_rank()].mlp(torch.ones(1, 2, 16))


def test_refusals_and_lora_beside_frozen_experts():
    run_ranks(2, _refusals)


def _apart(case):
    rank, batch = dist.get_rank(), batch_of("plain", 4, 0)
    model = mixture(output_router_logits=False)
    engine = engine_for(model, split(2, shardwise={"stall_report_seconds": 4}))
    if case == "skip" and rank == 1:
        model.model.layers[1].mlp.forward = lambda hidden: hidden
    try:
        if case == "alone":
            if rank == 0:
                model.generate(batch["input_ids"], max_new_tokens=1)
            dist.barrier()
        else:
            with engine.join():
                for _ in range(case != "join" or rank != 1):
                    engine.backward(loss_on(engine, batch))
                    engine.step()
    except (RankMismatchError, RankLostError, RuntimeError) as error:
        return str(error)


@pytest.mark.parametrize(
    ("case", "place", "ranks"),
    [("join", "the end of join", 2), ("skip", "in backward", 4), ("alone", "a call of torch.distributed", 2)],
)
def test_a_member_that_does_not_come_is_named(case, place, ranks):
    errors = run_ranks(ranks, _apart, case)
    assert all(errors) and "ranks [0, 1] share experts" in errors[0]
    assert place in errors[0].partition("rank 1: in ")[2]


def _slow_member():
    twin = Twin(model := mixture())
    engine = engine_for(model, split(3, shardwise={"stall_report_seconds": 2}))
    time.sleep(4 * dist.get_rank())  # as in a data loader, for so long that the other rank reads weights alone
    batch = batch_of("plain", 4, dist.get_rank())
    torch.testing.assert_close(loss_on(engine, batch), loss_on(twin.model, batch))


def test_a_member_that_is_merely_slow_is_waited_for():
    run_ranks(2, _slow_member)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("by_kernel", [False, True])
def test_the_loop_and_the_grouped_product_agree_with_one_layer_for_each_row(monkeypatch, transposed, by_kernel):
    monkeypatch.setattr(grouped, "_has_kernel", lambda *_: by_kernel)
    loads, rows = [3, 0, 5], torch.randn(8, 16, requires_grad=True)
    weights = torch.randn(3, *(16, 8) if transposed else (8, 16), requires_grad=True)
    own = (weights if transposed else weights.mT).repeat_interleave(torch.tensor(loads), 0)
    results = grouped.grouped_linear(rows, weights, loads, transposed=transposed, may_group=True), rows[:, None] @ own
    ours, theirs = ([y.squeeze(1), *torch.autograd.grad(y.sin().sum(), [rows, weights])] for y in results)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_every_key_of_the_section_is_typed_a_hint_or_refused():
    def findings(**section):
        review = review_config({"train_batch_size": 2, "expert_parallel": section})
        assert not review.awaited
        kinds = ("error", "warning", "hint")
        return review.config.expert_parallel.size, [kind for kind in kinds for _ in review.findings.at(kind)]

    assert findings(enabled=True, autoep_size=2, top_k="auto", routed_scaling_factor="auto") == (2, [])
    assert findings(enabled=False, autoep_size=2) == (1, [])
    assert findings(preset_model="mixtral", combine_impl="auto", expert_w3=None) == (1, ["hint"] * 3)
    assert findings(expert_tensor_parallel_size=1, load_balance_coeff=None) == (1, ["hint"] * 2)
    assert findings(expert_tensor_parallel_size=2, load_balance_coeff=0.01, top_k=0) == (1, ["error"] * 3)


def _example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "expert_parallel.py"))["loss"].item()


def test_the_example_learns_to_count():
    assert max(run_ranks(2, _example)) < 2.5  # it starts near 4.6


class Routed(nn.Module):
    """Three of transformers' experts in a layer of our own. The router's fourth choice is of no expert."""

    def __init__(self, package, name, **sizes):
        super().__init__()
        config = SimpleNamespace(hidden_size=5, moe_intermediate_size=7, _experts_implementation="eager", **sizes)
        self.experts = getattr(importlib.import_module(f"transformers.models.{package}.modeling_{package}"), name)(
            config
        )
        self.router = nn.Linear(5, 4)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, x):
        weights, choices = self.router(x).softmax(1).topk(2)
        return self.experts(x, choices, weights)


def _other_forms():
    def loss_of(model, rank, batch):
        x = inputs(rank, batch)
        if rank == batch == 0:  # not every plain module takes an empty batch
            return model(x[:0]).sum() if isinstance(model, shardwise.Engine) else 0 * model(x).sum()
        return (model(x) - 1).square().sum()

    ungated = {"n_routed_experts": 3, "moe_latent_size": None, "mlp_hidden_act": "relu2"}
    normed = {"num_local_experts": 3, "moe_hidden_size": 5, "hidden_act": "silu", "post_norm_eps": 1e-3}
    for model in (
        seeded(Routed, "nemotron_h", "NemotronHExperts", **ungated),
        seeded(Routed, "muse_spark", "MuseSparkExperts", **normed),
        seeded(Routed, "ergo", "ErgoExperts", num_experts=3, rms_norm_eps=1e-3),
    ):
        assert_trains_like_twin(model, split(3), loss_of, steps=2)
    grouped._has_kernel = lambda *_: True  # as on a GPU that has one
    assert_mixture_trains_like_twin(mixture(), split(3, zero={"stage3_max_reuse_distance": 0}))


def test_experts_of_other_forms_an_empty_batch_and_the_grouped_product():
    run_ranks(2, _other_forms)
