"""The alias's functions that need no job."""

import itertools
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from twin import Mlp

from shardwise import CheckpointError, ConfigError
from shardwise.integrations.alias import conveniences, random_streams, zero_to_fp32
from shardwise.integrations.alias.names import MODULES, not_offered
from shardwise.planning import zero_estimates
from shardwise.planning.models import outline_of_size

DATA = Path(__file__).parents[1] / "data"
# Those of the parallelisms and of inference, and those that DeepSpeed 0.20.3 lacks too.
REFUSED = (
    r"pipe|moe|tp_model_init|module_inject|[Ii]nference|autotuning|onebit|DeepSpeedTransformer|elasticity"
    r"|ulysses|utils\.groups|utils\.is_initialized|(has|init|is)_autocast"
)


def test_each_name_of_real_projects_is_offered_or_refused_on_purpose(shared):
    names = [line.split("\t")[0] for line in (shared / "deepspeed-names.tsv").read_text().splitlines()]
    offered = [f"{module}.{name}." for module, table in MODULES.items() for name in table]
    wanted = [name for name in names if name.startswith("deepspeed.") and not re.search(REFUSED, name)]
    assert len(wanted) > 30 and not [name for name in wanted if not f"{name}.".startswith(tuple(offered))]
    assert "tensor_parallel section" in not_offered("deepspeed.module_inject")


@pytest.mark.parametrize("source", ["deepspeed/stage3", "deepspeed-universal/stage2-fp16", "deepspeed/stage1"])
def test_each_conversion_holds_the_masters_and_replaces_the_last(source, tmp_path):
    saved = load_file(DATA / source.replace("-universal", "") / "expected.safetensors")
    (tmp_path / "config.json").touch()
    for safe, size in itertools.product((False, True), ("400B", "5GB")):
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(DATA / source, tmp_path, size, safe)
        main = "model.safetensors" if safe else "pytorch_model.bin"
        files = {main}
        if size == "400B":
            files = set(json.loads((tmp_path / f"{main}.index.json").read_text())["weight_map"].values())
        extra = {"config.json", *[f"{main}.index.json"] * (len(files) > 1)}
        assert {path.name for path in tmp_path.iterdir()} == files | extra and (len(files) > 1) == (size == "400B")
        weights = {k: v for name in files for k, v in (load_file if safe else torch.load)(tmp_path / name).items()}
        assert all(torch.equal(weights[k[6:]], v) for k, v in saved.items() if k.startswith("saved/"))
        assert torch.equal(weights["head.weight"], weights["embed.weight"])
        assert {tensor.dtype for tensor in weights.values()} == {torch.float32}
    lazy = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(DATA / source, None, True, lazy_mode=True)
    assert "frozen.weight" not in lazy and torch.equal(lazy["gain"].contiguous(), saved["saved/gain"])


def test_the_converter_s_arguments(tmp_path):
    convert, source = zero_to_fp32.convert_zero_checkpoint_to_state_dict, DATA / "deepspeed" / "stage3"
    convert(source, tmp_path, "bf16", None)
    assert torch.load(tmp_path / "pytorch_model.bin")["gain"].dtype == torch.bfloat16
    for options in ({"dtype": "int8"}, {"max_shard_size": "1,5GB"}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            convert(source, tmp_path, **options)
    with pytest.raises(CheckpointError, match="is a file"):
        convert(source, tmp_path / "pytorch_model.bin")
    assert [Path(path).name[13] for path in zero_to_fp32.get_optim_files(source / "global_step3")] == ["0", "1"]
    assert Path(zero_to_fp32.get_model_state_file(source / "global_step3", 3)).is_file()


def test_recomputation_replays_a_named_random_stream():
    def dropped(x):
        with random_streams.get_cuda_rng_tracker().fork():
            return nn.functional.dropout(x) * x

    outcomes = []
    for call in (lambda function, x: function(x), random_streams.checkpoint):
        random_streams.model_parallel_cuda_manual_seed(1)
        x = torch.ones(64, requires_grad=True)
        (call(dropped, x) + 2 * call(dropped, x)).sum().backward()
        outcomes.append([x.grad, dropped(x), torch.rand(2)])
    random_streams.get_cuda_rng_tracker().reset()
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_the_estimators_print_bytes_that_follow_from_the_stage(capsys):
    def per_gpu():
        return [float(figure) for figure in re.findall(r"\| +([\d.]+)GB \|", capsys.readouterr().out)]

    size = 2**30
    zero_estimates.estimate_zero2_model_states_mem_needs_all_cold(size, num_gpus_per_node=4, num_nodes=2)
    # In flight: the largest gradient, the buffer that it is sent from, and the parts that arrive for it.
    in_flight = 3 * 2 * max(tensor.numel() for tensor in outline_of_size(size).model.parameters()) / size
    assert per_gpu() == pytest.approx([2 + in_flight, 2 + 14 / 8 + in_flight], abs=0.1)
    zero_estimates.estimate_zero3_model_states_mem_needs_all_cold(size, size // 256, 4, 2)
    cold = per_gpu()
    assert cold[::2] == cold[1::2] == pytest.approx([0, 2 / 8, 14 / 8], abs=0.1)
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(256)))
    zero_estimates.estimate_zero3_model_states_mem_needs_all_live(model, 4, 2)
    assert per_gpu() == cold


def test_memory_is_printed_only_if_forced(capsys):
    conveniences.see_memory_usage("quiet")
    conveniences.see_memory_usage("loud", force=True)
    assert re.match(r"loud\nMA (?!0.00)[\d.]+ GB  Max_MA", capsys.readouterr().out)
    conveniences.recursive_setattr(model := Mlp(), "blocks.1.2", layer := nn.ReLU())
    assert model.blocks[1][2] is conveniences.recursive_getattr(model, "blocks.1.2") is layer
