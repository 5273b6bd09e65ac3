"""`shardwise plan` against what real runs allocate and send."""

import itertools
import json

import pytest
import torch
import torch.distributed as dist
import transformers
from commands import shardwise as run
from offloading import stored
from ranks import run_ranks

import shardwise
from shardwise.config.validation import validate_config
from shardwise.distributed.transports import PeerTransport
from shardwise.offload.disk import is_on_disk
from shardwise.planning.choices import cheapest, choices_for, starting_config
from shardwise.planning.estimate import Job, estimate_for
from shardwise.planning.models import outline_of_pretrained, outline_of_size

TINY = {"hidden_size": 32, "intermediate_size": 88, "num_hidden_layers": 4, "num_attention_heads": 2, "vocab_size": 99}
BF16, ADAM = {"bf16": {"enabled": True}}, {"optimizer": {"type": "AdamW"}}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaConfig(**TINY, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return str(folder)


def _state_bytes(engine):
    """In memory, and on disk."""
    tensors = [stored(value) for state in engine.optimizer.state.values() for value in state.values()]
    for buffer in engine._sharded.buffers:
        gradients = buffer.gradients
        tensors += [
            buffer.weights.shard,
            buffer.weights.master,
            gradients.reduced,
            gradients._local,
            *gradients._borrowed.values(),
            gradients._host_buffer,
        ]
    storages = {t.untyped_storage().data_ptr(): t for t in tensors if isinstance(t, torch.Tensor)}.values()
    return [sum(t.untyped_storage().nbytes() for t in storages if is_on_disk(t) == wanted) for wanted in (False, True)]


def _plan_and_run(folder, cases):
    sent, swap = [], PeerTransport._swap

    def counting(self, outgoing, incoming):
        # The ranks' small agreements travel this way too, in other dtypes.
        sent.extend(tensor.nbytes for tensor in outgoing if tensor.dtype in (torch.bfloat16, torch.float32))
        return swap(self, outgoing, incoming)

    PeerTransport._swap = counting
    job = Job(outline_of_pretrained(folder), dist.get_world_size(), 8, 8, "cpu")
    for zero, settings in cases:
        zero = {"stage3_param_persistence_threshold": 100, **zero}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **ADAM, **settings}
        config["shardwise"] = {"shared_memory": False}  # so that all traffic is sent, and counted
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder))
        engine = shardwise.initialize(model=model, config=config)[0]
        tokens, held = torch.arange(8)[None], []
        for _ in range(2):
            sent.clear()
            for _ in range(engine.gradient_accumulation_steps()):
                engine.backward(engine(tokens, labels=tokens).loss)
                held.append(_state_bytes(engine))
                engine.step()
        planned = estimate_for(job, validate_config(config))
        peaks = torch.tensor(held).amax(0)
        dist.all_reduce(peaks, dist.ReduceOp.MAX)
        in_memory, on_disk = peaks.tolist()
        # On a CPU, the host is the device. What the plan adds to the host for disk offload is buffers, not state.
        assert planned.device_state + (0 if on_disk else planned.host) == pytest.approx(in_memory, rel=0.05), config
        assert planned.disk == pytest.approx(on_disk, rel=0.05), config
        assert planned.traffic == pytest.approx(sum(sent), rel=0.05), config


def test_state_bytes_and_traffic_match_real_runs(llama):
    cases = [({"stage": stage}, {**BF16, "gradient_accumulation_steps": 2}) for stage in range(4)]
    cases += [({"stage": 1}, {}), ({"stage": 3}, {"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}})]
    cases += [({"stage": 3, "stage3_max_reuse_distance": 1e9}, BF16)]
    cases += [({"stage": 2}, {**BF16, "data_types": {"grad_accum_dtype": "fp32"}})]
    run_ranks(2, _plan_and_run, llama, cases)


def test_meshes_match_real_runs(llama):
    meshes = [{"stage": 3, "mics_shard_size": 2}, {"stage": 3, "zero_hpz_partition_size": 2}]
    run_ranks(4, _plan_and_run, llama, [(zero, BF16) for zero in meshes])


def test_offload_matches_real_runs(tmp_path):
    # Large enough that little state is under a page, which stays in memory.
    sizes = {**TINY, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
    transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    disk, host = {"device": "nvme", "nvme_path": str(tmp_path)}, {"device": "cpu"}
    zeros = [
        {"stage": 1, "offload_optimizer": disk},
        {"stage": 2, "offload_optimizer": {**disk, "ratio": 0.5}},
        {"stage": 3, "offload_optimizer": disk},
        {"stage": 3, "offload_optimizer": disk, "offload_param": disk, "stage3_param_persistence_threshold": 2e4},
        {"stage": 3, "offload_optimizer": host, "offload_param": host},
    ]
    run_ranks(2, _plan_and_run, str(tmp_path), [(zero, {**BF16, "gradient_accumulation_steps": 2}) for zero in zeros])


def test_the_activation_estimate_is_near_what_autograd_saves(llama):
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(llama)).bfloat16()
    weights, saved = {tensor.data_ptr() for tensor in model.parameters()}, {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    tokens = torch.arange(64)[None]
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(tokens, labels=tokens, use_cache=False)
    real = sum(size for address, size in saved.items() if address not in weights)
    config = validate_config({"train_batch_size": 1, **BF16})
    assert real <= estimate_for(Job(outline_of_pretrained(llama), 1, 1, 64), config).activations <= 1.25 * real


@pytest.mark.parametrize("parameters", [10**6, 125 * 10**6, 7 * 10**9, 405 * 10**9])
def test_a_size_gives_a_model_of_that_size(parameters):
    assert outline_of_size(parameters).parameters == pytest.approx(parameters, rel=0.001)


def test_the_papers_figures_and_the_order_of_recommendations():
    """Figure 1 of the ZeRO paper: 7.5B parameters on 64 ranks need 120, 31.4 and 16.6 GB at stages 0 to 2."""
    job = Job(outline_of_size(7_500_000_000), 64, 8, 16)
    choices = choices_for(job, starting_config({**BF16, "gradient_accumulation_steps": 4}, job)[0], "/disk")
    plain = {c.stage: c.estimate for c in choices if not c.mesh and c.offload == ("none", "none")}
    assert [round(plain[stage].device_state / 1e9, 1) for stage in range(3)] == [120, 31.4, 16.6]
    assert plain[3].device_state == pytest.approx(14 * 7.5e9 / 64, rel=0.01)  # masters serve as the weights' shards
    on_disk = next(c for c in choices if c.offload == ("nvme", "nvme") and not c.mesh)
    assert on_disk.estimate.disk == pytest.approx(16 * 7.5e9 / 64, rel=0.01)  # a GPU is served from a half shard
    assert on_disk.config["zero_optimization"]["offload_param"] == {"device": "nvme", "nvme_path": "/disk"}

    def recommended(memory, host=1e12):
        best = cheapest(choices, memory, host)
        return best and (best.stage, best.mesh.get("mics_shard_size"), best.offload[0])

    assert recommended(80e9) == (1, 8, "none")
    assert recommended(20e9) == (3, 8, "none")
    tight = 0.99 * plain[3].device / 0.9
    assert (recommended(tight), recommended(tight, host=0.5e9)) == ((3, 8, "cpu"), (3, 8, "nvme"))
    assert recommended(1e6) is None


def test_the_command_plans_1024_ranks_and_writes_a_config_that_check_accepts(tmp_path):
    given = {"bf16": {"enabled": "auto"}, "optimizer": {"type": "Adam", "params": {"lr": "auto"}}}
    (tmp_path / "in.json").write_text(json.dumps(given | {"zero_optimization": {"stage": 0, "cpu_offload": True}}))
    arguments = ["--params", "7B", "--ranks", 1024, "--memory", "40GiB", "--config", "in.json", "--write", "out.json"]
    status, output = run(tmp_path, "plan", *arguments)
    assert status == 0 and "micro-batch of 1 x 2,048 tokens" in output
    assert "Recommended: stage 1, mesh mics 8, offload none, activations kept." in output
    written = given | {"bf16": {"enabled": True}, "train_micro_batch_size_per_gpu": 1}
    written["zero_optimization"] = {"stage": 1, "mics_shard_size": 8}
    assert json.loads((tmp_path / "out.json").read_text()) == written
    assert run(tmp_path, "check", "out.json", "--strict", "--world-size", 1024)[0] == 0
    status, output = run(tmp_path, "plan", *arguments, "--ranks", 8)
    assert status == 1 and "cannot write out.json: File exists" in output


def test_json_and_nothing_fitting(tmp_path, llama):
    status, output = run(tmp_path, "plan", "--model", llama, "--ranks", 2, "--memory", "1KB", "--json")
    plan = json.loads(output)
    assert (status, plan["recommended"], {row["fits"] for row in plan["choices"]}) == (1, None, {False})
    assert plan["parameters"] == transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)).num_parameters()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --model or --params"),
        (["--params", "7"], "must lie between"),
        (["--params", "7B", "--memory", "80"], "with a unit, such as 80GB"),
        (["--params", "7B", "--write", "out.json"], "needs --memory"),
        (["--model", "."], "cannot build the model"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, message):
    status, output = run(tmp_path, "plan", "--ranks", 2, *arguments, env={"HF_HUB_OFFLINE": "1"})
    assert status == 1 and message in output and "Traceback" not in output


@pytest.mark.parametrize("blocks", [("fp16",), ("fp16", "bf16"), ("fp16", "bfloat16")])
def test_an_auto_precision_is_planned_and_written_as_half(blocks):
    base, _ = starting_config({block: {"enabled": "auto"} for block in blocks}, Job(outline_of_size(10**6), 2, 2, 8))
    assert [block for block in blocks if base[block]["enabled"]] == [blocks[-1]]


def _sequence_traffic(folder):
    sent, exchange = [], PeerTransport.exchange

    def counting(self, messages):
        sent.extend(message.tensor.nbytes for message in messages if message.is_outgoing)
        return exchange(self, messages)

    PeerTransport.exchange = counting
    job, tokens = Job(outline_of_pretrained(folder), 2, 8, 64), torch.arange(64)[None]
    plain = {"train_micro_batch_size_per_gpu": 1, "shardwise": {"recompute_activations": True}, **ADAM}
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder))
    engine = shardwise.initialize(model=model, config=(split := {**plain, "sequence_parallel_size": 2}))[0]
    engine.backward(engine(tokens, labels=tokens).loss)
    with_split, without = (estimate_for(job, validate_config(config)).traffic for config in (split, plain))
    assert with_split - without == pytest.approx(sum(sent), rel=0.01)


def test_the_exchanges_of_split_sequences_match_a_real_run(llama):
    run_ranks(2, _sequence_traffic, llama)


def test_each_key_for_long_contexts_lowers_the_activations():
    job, own, estimates = Job(outline_of_size(7 * 10**9), 8, 8, 1 << 17), {}, []
    for key in ("recompute_activations", "tiled_loss", "tiled_mlp", "offload_activations", "strict"):
        own[key], size = True, 8 if key == "strict" else 1
        config = {"train_micro_batch_size_per_gpu": 1, "sequence_parallel_size": size, "shardwise": own, **BF16}
        estimates.append(estimate_for(job, validate_config(config)))
    assert all(less.activations < 0.85 * more.activations for more, less in itertools.pairwise(estimates))
    assert estimates[3].host == estimates[2].activations - estimates[3].activations == 8 * estimates[4].host
