"""Weights that are read one tensor at a time equal those of `from_pretrained`."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from shardwise.construction.weight_files import WeightFiles
from shardwise.errors import ConfigError

SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": None}
EXPERTS = {"num_key_value_heads": 1, "num_experts_per_tok": 2}


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt_neox", {}),
        ("mixtral", {**EXPERTS, "num_local_experts": 11}),
        ("qwen2_moe", {**EXPERTS, "num_experts": 11, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}),
    ],
)
def test_renamed_and_joined_tensors(tmp_path, kind, settings, pickled):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    stored = load_file(tmp_path / "model.safetensors")
    assert set(stored) != set(expected)
    if pickled:
        torch.save(stored, tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    files = WeightFiles(tmp_path, model)
    read = {name: files.read(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    torch.testing.assert_close(read, dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", [1], {"weight": print}])
def test_a_pickle_that_is_not_weights_is_named(tmp_path, content):
    path = tmp_path / "pytorch_model.bin"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(ConfigError, match=r"cannot map the weights in .*pytorch_model\.bin"):
        WeightFiles(tmp_path, torch.nn.Linear(2, 2))
