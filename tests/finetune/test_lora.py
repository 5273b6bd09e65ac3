"""LoRA and QLoRA against PEFT in one plain process."""

import json

import pytest
import torch
import transformers
from finetuning import SGD, assert_same_weights, finetune, job_for, load, metrics_in, stage
from offline_bitsandbytes import bnb
from ranks import run_ranks
from safetensors.torch import load_file
from tiny_chat import dialogues, plain_loss, save_chat_model, save_dialogues, train_plainly
from tiny_pretrained import save_pretrained

from shardwise.errors import ConfigError
from shardwise.finetune import worker
from shardwise.finetune.job import Lora

CHATS = dialogues(13, seed=1)
LORA, QLORA = Lora(rank=4, alpha=8), Lora(rank=4, alpha=8, four_bit=True)
RECOMPUTING = {"shardwise": {"recompute_activations": True}}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    save_chat_model(folder / "llama", tie_word_embeddings=True)
    save_chat_model(folder / "gpt2", "gpt2")
    save_chat_model(folder / "mixtral", "mixtral", num_local_experts=3, router_aux_loss_coef=0.0)
    save_chat_model(folder / "bf16", dtype=torch.bfloat16)
    save_dialogues(folder / "chats.jsonl", CHATS)
    return folder


@pytest.fixture
def peft():
    import peft  # after bitsandbytes, which it would import with a download

    return peft


def base_model(folder, lora):
    """For QLoRA, with each linear weight rounded to 4 bits."""
    model = load(folder)
    for layer in model.base_model.modules() if lora.four_bit else ():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            weight = layer.weight.data if isinstance(layer, torch.nn.Linear) else layer.weight.data.T
            weight.copy_(
                bnb.functional.dequantize_4bit(*bnb.functional.quantize_4bit(weight.contiguous(), quant_type="nf4"))
            )
    return model


def trained_by_peft(peft, folder, lora, steps):
    model = base_model(folder, lora)
    kinds = torch.nn.Linear | transformers.Conv1D
    targets = lora.targets or {n.split(".")[-1] for n, m in model.base_model.named_modules() if isinstance(m, kinds)}
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=list(targets), fan_in_fan_out=folder.name == "gpt2")
    torch.manual_seed(42)
    model = peft.get_peft_model(model, config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    train_plainly(model, tokenizer, CHATS, steps)
    return model, plain_loss(model, tokenizer, CHATS).item()


@pytest.mark.parametrize(
    ("kind", "lora", "nproc", "config", "merge"),
    [
        ("llama", Lora(4, 8, ("q_proj", "mlp.up_proj")), 1, stage(0), False),
        ("gpt2", LORA, 2, stage(1), True),
        ("llama", LORA, 2, stage(3) | RECOMPUTING, True),
        ("mixtral", QLORA, 1, stage(2), False),
        ("gpt2", QLORA, 2, stage(3), True),
        ("llama", QLORA, 2, stage(3) | RECOMPUTING, False),
    ],
)
def test_the_adapter_or_the_merged_model_is_what_peft_trains(tmp_path, files, peft, kind, lora, nproc, config, merge):
    data, out = files / "chats.jsonl", tmp_path / "out"
    flags = {"lora": lora, "merge": merge, "nproc": nproc, "batch_size": 3, "packing": True, "eval_data": data}
    steps = finetune(tmp_path, files / kind, data, SGD | config, **flags)
    expected, loss = trained_by_peft(peft, files / kind, lora, steps)
    before, after = (evaluation["loss"] for evaluation in metrics_in(out)["evaluations"])
    assert after == pytest.approx(loss, abs=1e-5) and before - after > 1e-3
    if merge:
        assert_same_weights(load(out), expected.merge_and_unload())
    else:
        assert_same_weights(peft.PeftModel.from_pretrained(base_model(files / kind, lora), out), expected)
        assert isinstance(peft.AutoPeftModelForCausalLM.from_pretrained(out), peft.PeftModelForCausalLM)


def test_qlora_in_bf16_resumes_bit_for_bit_from_checkpoints_of_the_adapters_alone(tmp_path, files):
    arguments = (tmp_path, files / "bf16", files / "chats.jsonl", stage(3) | {"bf16": {"enabled": True}})
    flags = {"lora": QLORA, "nproc": 2, "batch_size": 2}
    finetune(*arguments, output="whole", **flags)
    finetune(*arguments, signal_at=(1, True), **flags)
    [manifest] = (tmp_path / "out" / "checkpoints").glob("*/manifest.json")
    weights = json.loads(manifest.read_text())["weights"]
    assert set(weights.values()) == {"trained"} and all("lora_" in name for name in weights)
    with pytest.raises(ConfigError, match="--lora or one of its settings is not what that run had"):
        job_for(*arguments, resume=True, **flags | {"lora": LORA})
    finetune(*arguments, resume=True, **flags)
    resumed, whole = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("out", "whole"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert all(tensor.any() and tensor.dtype == torch.float32 for tensor in whole.values())


def _work_without_from_pretrained(job):
    transformers.PreTrainedModel.from_pretrained = None
    worker.work(job)


def test_a_classifier_trains_its_new_head_and_only_its_targets(tmp_path):
    bert = save_pretrained(tmp_path / "bert", "bert")
    (tmp_path / "two.csv").write_text("text,label\nw1 w2,a\nw3,b\nw4,b\n")
    arguments = (tmp_path, bert, tmp_path / "two.csv", SGD | stage(3))
    with pytest.raises(ConfigError, match="add --merge"):
        job_for(*arguments, lora=LORA)
    run_ranks(2, _work_without_from_pretrained, job_for(*arguments, lora=Lora(2, 64, ("value",)), merge=True, nproc=2))
    before, model = (
        load_file(bert / "model.safetensors"),
        load(tmp_path / "out", transformers.AutoModelForSequenceClassification),
    )
    changed = {name for name, tensor in model.bert.state_dict().items() if not torch.equal(tensor, before[name])}
    values = {f"encoder.layer.{number}.attention.self.value.weight" for number in range(2)}
    assert changed == {*values, "pooler.dense.weight", "pooler.dense.bias"}
    assert model.classifier.bias[1] > 0 > model.classifier.bias[0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"lora": Lora(4, 8, ("q_proj", "vproj"))}, "no linear layer 'vproj'; it has q_proj, k_proj"),
        ({"lora": Lora(4, 8, ("lm_head",))}, "no linear layer 'lm_head'"),
        ({"lora": LORA, "output": "llama", "overwrite": True}, "would replace the model that it needs"),
    ],
)
def test_what_lora_cannot_do_is_refused_before_any_rank_starts(files, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        job_for(files, files / "llama", files / "chats.jsonl", **flags)
