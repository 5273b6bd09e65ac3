"""What `shardwise plan` searches, and what it recommends."""

import json

import pytest
import transformers
import typer

from shardwise.cli.plan import command
from shardwise.config.batch import solve_batch_sizes
from shardwise.config.validation import validate_config
from shardwise.planning.choices import starting_config
from shardwise.planning.estimate import Job, estimate_for
from shardwise.planning.models import outline_of_pretrained, outline_of_size
from shardwise.planning.search import search
from shardwise.planning.timing import Speeds


@pytest.fixture
def plan(capsys):
    def run(**flags):
        with pytest.raises(typer.Exit):
            command(**flags)
        return capsys.readouterr().out

    return run


def test_70b_on_32_cards_recomputes_and_offloads_nothing(plan):
    output = plan(params="70B", ranks=32, memory="80GB")
    assert output.endswith("offload none, activations recompute.\n") and len(output.splitlines()) < 22


def test_7b_on_one_card_gets_qlora_and_write_keeps_to_what_was_asked(plan, tmp_path):
    output = plan(params="7B", ranks=1, memory="24GB", host_memory="64GB", write=tmp_path / "ds.json", show_all=True)
    assert "Recommended: QLoRA" in output and len(output.splitlines()) > 100
    assert json.loads((tmp_path / "ds.json").read_text())["zero_optimization"]["offload_optimizer"]["device"] == "nvme"
    lora = json.loads(plan(params="7B", ranks=1, memory="24GB", lora=True, as_json=True))
    best = next(row for row in lora["choices"] if row["fits"])
    assert (best["method"], best["offload_optimizer"], lora["instead"]) == ("LoRA", "none", None)


def test_each_choice_is_the_config_that_it_writes_and_takes_the_same_samples():
    job = Job(outline_of_size(10**7), 4, 4, 1 << 14)
    base, _ = starting_config({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1}, job)
    choices = search(job, base, None, Speeds())
    assert {choice.sequence_parallel_size for choice in choices} == {1, 2, 4}
    assert max(len(choice.savings) for choice in choices) == 4
    for choice in choices[::41]:
        assert estimate_for(job, validate_config(choice.config)) == choice.estimate
        assert solve_batch_sizes(validate_config(choice.config), 4).total == 8


def test_a_slow_network_keeps_the_shards_in_a_node():
    job = Job(outline_of_size(10**8), 16, 8, 512)
    base, _ = starting_config({"gradient_accumulation_steps": 8}, job)

    def between_nodes(speed):
        choices = search(job, base, None, Speeds(between_nodes=speed, within_node=1e10))
        return next(choice for choice in choices if choice.stage == 3).estimate.traffic_between_nodes

    assert between_nodes(1e8) < between_nodes(1e12) / 4


def test_it_leaves_out_what_the_config_fixes_and_the_model_cannot_do(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.BertConfig(**sizes, architectures=["BertForSequenceClassification"]).save_pretrained(tmp_path)
    job = Job(outline_of_pretrained(str(tmp_path)), 1, 1, 8192)
    base, _ = starting_config({"shardwise": {"offload_activations": False}}, job)
    assert {choice.savings for choice in search(job, base, None, Speeds())} == {(), ("recompute_activations",)}
