"""Rates, utilisation and the FLOPs profiler. Clocks are replaced or ignored, so that load changes nothing."""

import contextlib
import csv
import io
import re
import time

import pytest
import torch
import torch.distributed as dist
import transformers
from ranks import run_ranks
from torch import nn
from twin import Mlp, Twin, config_for, engine_for, plain_loss, seeded, train_step

from shardwise.config.schema import Config
from shardwise.engine.flops_profiler import FlopsProfiler, get_model_profile
from shardwise.engine.utilisation import TokenCost, peak_flops

MLP_MACS = 4 * (5 * 13 + 3 * 13 * 13 + 13)
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama(**settings):
    return seeded(transformers.LlamaForCausalLM, transformers.LlamaConfig(**SIZES, num_key_value_heads=2, **settings))


def _train_on_a_clock(folder):
    """A step takes two seconds. Rank 1 computes for all of them, and rank 0 waits for one and a half."""
    now = [0.0]
    time.perf_counter = lambda: now[0]
    monitor = {"enabled": dist.get_rank() == 0, "output_path": folder, "job_name": "run"}
    config = config_for(3, steps_per_print=2, csv_monitor=monitor, shardwise={"peak_tflops": 1e-6})
    engine, printed = engine_for(llama(), config), io.StringIO()
    with contextlib.redirect_stdout(printed):
        for _ in range(4):
            tokens = torch.ones(4, 6, dtype=torch.long)
            with torch.no_grad():
                engine(tokens)
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            now[0] += 2 if dist.get_rank() else 0.5
            with engine._sharded.timeline.waiting():
                now[0] += 0 if dist.get_rank() else 1.5
            engine.step()
    return printed.getvalue()


def test_the_log_and_the_monitors_give_rates_over_all_ranks(tmp_path):
    printed, silent = run_ranks(2, _train_on_a_clock, tmp_path)
    utilisation = TokenCost.of(llama()).of_batch((4, 6), {}) / 2 / 1e6
    rates = rf"4.0 samples/s, 24 tokens/s, {utilisation:.1%} of peak FLOP/s, peak memory \d.\d\d GB, waiting 38%"
    assert re.fullmatch(rf"(step [24]: [^;]*; {rates}, slowest rank 1\n){{2}}", printed) and not silent
    expected = {"samples_per_second": 4, "tokens_per_second": 24, "waiting_share": 0.375, "slowest_rank": 1}
    for name, value in (expected | {"flop_utilisation": utilisation}).items():
        _, *rows = csv.reader((tmp_path / "run" / f"Train_Samples_{name}.csv").read_text().splitlines())
        assert [float(logged) for _, logged in rows] == pytest.approx([value] * 4)


def _print_inside_join():
    engine, printed = engine_for(seeded(Mlp), config_for(3, steps_per_print=1)), io.StringIO()
    with contextlib.redirect_stdout(printed), engine.join():
        for batch in range(1 + 2 * dist.get_rank()):
            train_step(engine, plain_loss, batch)
    return printed.getvalue()


def test_a_rank_that_has_run_out_of_data_still_gives_its_figures():
    assert run_ranks(2, _print_inside_join)[0].count("slowest rank") == 3


@pytest.mark.parametrize("tied", [False, True])
def test_the_estimate_for_a_token_is_what_torch_counts(tied):
    model, tokens = llama(tie_word_embeddings=tied), torch.ones(3, 7, dtype=torch.long)
    flops, *_ = get_model_profile(model, args=[tokens], print_profile=False, as_string=False)
    assert TokenCost.of(model).of_batch(tokens.shape, {}) == pytest.approx(3 * flops, rel=1e-3)


def test_utilisation_is_left_out_where_either_side_is_unknown(monkeypatch):
    assert TokenCost.of(llama(num_local_experts=4)) is None
    bf16, gpu = Config.model_validate({"bf16": {"enabled": True}}), torch.device("cuda")
    for name, peak in {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H100 PCIe": 756e12, "NVIDIA L40": None}.items():
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _, name=name: name)
        assert (peak_flops(bf16, gpu), peak_flops(Config(), gpu)) == (peak, None)


def test_the_profiler_counts_forward_by_module(capsys):
    model = Mlp()
    assert get_model_profile(model, (4, 5), top_modules=2) == ("4.68 K", "2.34 KMACs", "716")
    printed = capsys.readouterr().out
    assert "depth 1: ModuleList 4.06 KFLOPS, Linear 624 FLOPS" in printed
    assert "\n      blocks.2.0 (Linear): 182 parameters, 1.35 KFLOPS (28.9%)" in printed
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    with torch.inference_mode():
        model(torch.ones(4, 5))
    torch.utils.checkpoint.checkpoint(model, torch.ones(4, 5), use_reentrant=False).sum().backward()
    profiler.stop_profile()
    model(torch.ones(4, 5))
    assert profiler.get_total_macs() == 2 * MLP_MACS and profiler.get_total_duration() > 0
    assert not any("forward" in vars(module) for module in model.modules())
    assert get_model_profile(model, (4, 5), ignore_modules=[nn.Linear], as_string=False)[0] == 0


def _profile_by_config(folder):
    model = seeded(Mlp)
    twin, block = Twin(model), {"enabled": True, "profile_step": 1, "output_file": folder / "new" / "flops.txt"}
    engine = engine_for(model, config_for(3, 2, flops_profiler=block))
    for step in range(3):
        assert dist.get_rank() or block["output_file"].exists() == (step == 2)
        with torch.no_grad():
            plain_loss(engine, 0, 0)
        for batch in (2 * step, 2 * step + 1):
            train_step(engine, plain_loss, batch)
        twin.step(plain_loss, (2 * step, 2 * step + 1))
    twin.assert_matches(engine)


def test_the_config_profiles_one_step_of_a_sharded_model_and_changes_no_result(tmp_path):
    run_ranks(2, _profile_by_config, tmp_path)
    assert f"parameters: 716\nforward: {2 * MLP_MACS / 1000:g} KMACs" in (tmp_path / "new" / "flops.txt").read_text()
