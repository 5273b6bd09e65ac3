"""`shardwise finetune` against one plain process. Most tests fork the ranks, to save starting interpreters."""

import json
import re
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
import transformers
from commands import Command, shardwise
from finetuning import SGD, assert_same_weights, finetune, job_for, load, metrics_in, stage
from ranks import run_ranks
from tiny_pretrained import VOCABULARY, save_pretrained, sentences
from torch.nn.functional import cross_entropy
from twin import config_for, engine_for

from shardwise.errors import ConfigError
from shardwise.finetune import tasks, worker

TRAIN, HELD_OUT = sentences(13, seed=1), sentences(7, seed=2)
CLASSES = ["cold", "hot", "mild"]


def label_of(text):
    return CLASSES[len(text.split()) % 3]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    save_pretrained(folder / "gpt2", "gpt2")
    save_pretrained(folder / "gpt2-dropout", "gpt2", dropout=0.2)
    save_pretrained(folder / "bert", "bert")
    save_pretrained(folder / "classifier", "bert", id2label=dict(enumerate(reversed(CLASSES))))
    for name, texts in (("train", TRAIN), ("held_out", HELD_OUT)):
        (folder / f"{name}.txt").write_text("\n".join(texts))
        (folder / f"{name}.csv").write_text("text,label\n" + "".join(f"{t},{label_of(t)}\n" for t in texts))
    return folder


def plain_loss(model, texts):
    """One text at a time, with no padding. Also how many of them are classified rightly."""
    logits, targets = [], []
    for text in texts:
        ids = [VOCABULARY[word] for word in text.split()]
        if model.can_generate():
            logits.append(model(torch.tensor([ids])).logits[0])
            targets += [*ids[1:], VOCABULARY["<end>"]]
        else:
            logits.append(model(torch.tensor([ids])).logits)
            targets.append(model.config.label2id[label_of(text)])
    logits, targets = torch.cat(logits), torch.tensor(targets)
    return cross_entropy(logits, targets), int((logits.argmax(1) == targets).sum())


def train_plainly(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for examples in steps:
        optimizer.zero_grad()
        plain_loss(model, [TRAIN[example] for example in examples])[0].backward()
        optimizer.step()


@pytest.mark.parametrize(("nproc", "number", "accumulation"), [(1, 0, 4), (2, 1, 2), (3, 2, 1), (3, 3, 2)])
def test_language_modelling_matches_plain_pytorch_token_for_token(tmp_path, files, nproc, number, accumulation):
    config = {**SGD, **stage(number), "gradient_accumulation_steps": accumulation}
    flags = {"nproc": nproc, "batch_size": 2, "epochs": 2, "eval_data": files / "held_out.txt"}
    steps = finetune(tmp_path, files / "gpt2", files / "train.txt", config, **flags)
    order = [example for examples in steps for example in examples]
    assert sorted(order[:13]) == sorted(order[13:]) == list(range(13)) and order[:13] != order[13:]
    assert len(steps[0]) == 2 * nproc * accumulation

    plain, metrics = load(files / "gpt2"), metrics_in(tmp_path / "out")
    assert metrics["evaluations"][0]["loss"] == pytest.approx(plain_loss(plain, HELD_OUT)[0].item(), abs=1e-5)
    train_plainly(plain, steps)
    assert_same_weights(load(tmp_path / "out"), plain)
    assert metrics["eval_loss"] == pytest.approx(plain_loss(plain, HELD_OUT)[0].item(), abs=1e-5)
    assert [evaluation["step"] for evaluation in metrics["evaluations"]] == [0, len(steps) // 2, len(steps)]
    assert (metrics["train_examples"], metrics["eval_examples"]) == (26, 7)


def test_two_ranks_can_share_each_sequence(tmp_path, files):
    config = {**SGD, **stage(3), "sequence_parallel_size": 2}
    flags = {"nproc": 2, "batch_size": 4, "eval_data": files / "held_out.txt"}
    steps = finetune(tmp_path, files / "gpt2", files / "train.txt", config, **flags)
    assert all(examples[: len(examples) // 2] * 2 == examples for examples in steps) and len(steps) == 4
    train_plainly(plain := load(files / "gpt2"), steps)
    assert_same_weights(load(tmp_path / "out"), plain)
    metrics = metrics_in(tmp_path / "out")
    assert metrics["eval_loss"] == pytest.approx(plain_loss(plain, HELD_OUT)[0].item(), abs=1e-5)
    assert (metrics["train_examples"], metrics["eval_examples"]) == (13, 7)


def _score_twice(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token, model, rows = "<end>", load(folder), []
    expected = plain_loss(model, TRAIN[:3])[0].item()
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(torch.is_tensor(logits)))
    engine, store = engine_for(model, config_for(3)), SimpleNamespace(texts=lambda number: [TRAIN[number]])
    task = tasks.LanguageModelling(tokenizer, 24, tiled=True)
    assert task.score(engine, store, range(3)).loss.item() == pytest.approx(expected) and rows == [False]
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.log_softmax(-1))
    assert task.score(engine, store, range(3)).loss.item() == pytest.approx(expected) and rows[-1] and not task.tiled


def test_the_head_is_tiled_unless_the_model_needs_all_its_logits(files):
    run_ranks(1, _score_twice, files / "gpt2")


def test_classification_matches_plain_pytorch_and_keeps_a_trained_heads_order(tmp_path, files, caplog):
    held_out = tmp_path / "held_out.csv"
    held_out.write_text((files / "held_out.csv").read_text() + "w1,frozen\n")
    flags = {"nproc": 3, "batch_size": 2, "eval_data": held_out}
    steps = finetune(tmp_path, files / "classifier", files / "train.csv", SGD | stage(3), **flags)
    plain = load(files / "classifier", transformers.AutoModelForSequenceClassification)
    plain.config.label2id = {name: number for number, name in plain.config.id2label.items()}
    train_plainly(plain, steps)
    assert_same_weights(load(tmp_path / "out", transformers.AutoModelForSequenceClassification), plain)
    loss, correct = plain_loss(plain, HELD_OUT)
    metrics = metrics_in(tmp_path / "out")
    assert (metrics["eval_loss"], metrics["eval_accuracy"]) == pytest.approx((loss.item(), correct / 8), abs=1e-5)
    assert "only in evaluation" in caplog.text and "'frozen'" in caplog.text


def test_the_command_trains_in_fp16_and_its_output_loads_in_a_pipeline(tmp_path, files):
    rows = "".join(f"w{first};w{second};{CLASSES[second]}\n" for first in range(10, 20) for second in range(3))
    (tmp_path / "pairs.csv").write_text(f"First;Second;Kind\n{rows}")
    (tmp_path / "ds.json").write_text(json.dumps({"fp16": {"enabled": True, "initial_scale_power": 8}, **stage(2)}))
    arguments = "--data pairs.csv --eval-data pairs.csv --text-column first --text-column second --label-column kind"
    arguments += " --config ds.json --nproc 2 --epochs 20 --batch-size 8 --lr 1e-2 --warmup-steps 3 --output out"
    status, output = shardwise(tmp_path, "finetune", "--model", files / "bert", *arguments.split())
    assert status == 0, output
    last = next(line for line in output.splitlines() if line.startswith("step 40/40"))
    assert all(part in last for part in ("loss ", "lr 1.00e-02", "loss scale 256", "samples/s", "memory", "left"))
    assert metrics_in(tmp_path / "out")["eval_accuracy"] == 1
    classify = transformers.pipeline("text-classification", str(tmp_path / "out"))
    assert [classify({"text": "w11", "text_pair": f"w{number}"})["label"] for number in range(3)] == CLASSES

    status, output = shardwise(tmp_path, "finetune", "--model", files / "bert", *arguments.split())
    assert status == 1 and len(output.splitlines()) == 1 and "--overwrite" in output


def _work_without_the_whole_model(job):
    def refuse(*_, **__):
        raise AssertionError("from_pretrained loads the whole model")

    transformers.PreTrainedModel.from_pretrained = refuse
    worker.work(job)


def test_stage_3_neither_loads_nor_writes_the_model_whole(tmp_path, files):
    shutil.copytree(files / "gpt2", tmp_path / "out")  # its single file, if left, would be loaded in place of ours
    job = job_for(tmp_path, files / "gpt2", files / "train.txt", stage(3), nproc=2, max_steps=1, overwrite=True)
    run_ranks(2, _work_without_the_whole_model, job)
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")]
    assert max(sizes) < 0.6 * sum(sizes) and not (tmp_path / "out" / "model.safetensors").exists()
    assert transformers.pipeline("text-generation", str(tmp_path / "out"))("w1", max_new_tokens=2)


@pytest.mark.parametrize("kind", ["pickled", "mixtral", "neox"])
def test_weights_that_transformers_would_convert_are_not_loaded_whole(tmp_path, files, kind):
    model = tmp_path / kind
    if kind == "pickled":
        shutil.copytree(files / "gpt2", model, ignore=shutil.ignore_patterns("*.safetensors"))
        torch.save(load(files / "gpt2").state_dict(), model / "pytorch_model.bin")
    else:
        save_pretrained(model, kind)
    flags = {"nproc": 2, "batch_size": 4, "never_whole": True}
    steps = finetune(tmp_path, model, files / "train.txt", SGD | stage(3), **flags)
    plain = load(model)
    train_plainly(plain, steps)
    assert_same_weights(load(tmp_path / "out"), plain)


def test_a_head_of_another_size_is_replaced_and_a_decoder_can_classify(tmp_path, files):
    (tmp_path / "two.jsonl").write_text('{"text": "w1 w2", "label": 10}\n{"text": "w2", "label": 9}\n')
    for model, number in (("classifier", 0), ("classifier", 3), ("gpt2", 0)):
        flags = {"output": model, "overwrite": True, "never_whole": number == 3}
        finetune(tmp_path, files / model, tmp_path / "two.jsonl", SGD | stage(number), **flags)
        assert load(tmp_path / model, transformers.AutoModelForSequenceClassification).config.id2label == {
            0: "9",
            1: "10",
        }


def test_a_short_run_evaluates_once_counts_cut_texts_and_replaces_only_its_own_files(tmp_path, files):
    arguments = (tmp_path, files / "gpt2", files / "train.txt")
    finetune(*arguments, SGD | stage(3), nproc=2)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    flags = {"epochs": 9, "max_steps": 3, "max_length": 6, "eval_data": files / "held_out.txt", "overwrite": True}
    steps = finetune(*arguments, SGD, **flags)
    metrics = metrics_in(tmp_path / "out")
    assert [evaluation["step"] for evaluation in metrics["evaluations"]] == [3]
    cut = [example for examples in steps for example in examples if len(TRAIN[example].split()) + 1 >= 6]
    assert metrics["train_examples_at_max_length"] == len(cut) > 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*metrics["files"], "metrics.json", "notes.txt"}


def test_texts_are_cut_at_max_length_without_an_end_token(files):
    class Recorder:
        device = "cpu"

        def __call__(self, input_ids, **_):
            self.ids = input_ids.tolist()
            return transformers.modeling_outputs.CausalLMOutput(logits=torch.zeros(*input_ids.shape, 32))

        def texts(self, example):
            return [["w0 w1 w2 w3 w4", "w0 <end>"][example]]

    tokenizer, recorder = transformers.AutoTokenizer.from_pretrained(files / "gpt2", pad_token="<end>"), Recorder()
    score = tasks.LanguageModelling(tokenizer, 4).score(recorder, recorder, [0, 1])
    assert (recorder.ids, score.targets) == ([[3, 4, 5, 6], [3, 1, 1, 1]], 4)


def test_auto_values_come_from_the_flags_and_the_model(tmp_path, files, caplog):
    auto = "auto"
    config = {
        "fp16": {"enabled": auto},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.5, "betas": auto, "eps": auto, "weight_decay": auto}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": auto, "total_num_steps": auto}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": auto},
        "train_batch_size": 12,
        "train_micro_batch_size_per_gpu": auto,
        "gradient_accumulation_steps": auto,
    }
    flags = {"nproc": 2, "batch_size": 3, "lr": 0.01, "warmup_steps": 4, "epochs": 5}
    filled = job_for(tmp_path, files / "gpt2", files / "train.txt", config, **flags).config
    assert filled["optimizer"]["params"] == {"lr": 0.01, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0}
    assert filled["scheduler"]["params"] == {"warmup_max_lr": 0.01, "warmup_num_steps": 4, "total_num_steps": 10}
    assert (filled["train_micro_batch_size_per_gpu"], filled["gradient_accumulation_steps"]) == (3, 2)
    assert filled["zero_optimization"]["reduce_bucket_size"] == 256 and filled["fp16"]["enabled"] is False
    assert "in place of the config's 0.5" in caplog.text

    filled = job_for(tmp_path, files / "gpt2", files / "train.txt", config | {"train_batch_size": 36}, nproc=2).config
    assert (filled["train_micro_batch_size_per_gpu"], filled["scheduler"]["params"]["warmup_max_lr"]) == (6, 0.5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": "missing.csv"}, "missing.csv: there is no such file"),
        ({"eval_data": "missing.csv"}, "missing.csv: there is no such file"),
        ({"label_column": "kind"}, "no column 'kind'; the columns are 'text', 'label'"),
        ({"model": "missing"}, "no model folder"),
        ({"model": "."}, "has no config.json"),
        ({"data": "train.txt"}, "not a causal language model"),
        ({"max_length": 25}, "at most 24 tokens"),
        ({"without": "tokenizer*"}, "tokenizer"),
        ({"without": "*.safetensors"}, "has no weights"),
        ({"config": {"train_batch_size": 7}, "nproc": 2}, "train_batch_size"),
        ({"config": {"optimizer": {"type": "Nonesuch"}}}, "Nonesuch"),
        ({"config": {"scheduler": {"type": "OneCycle"}}, "lr": 0.1}, "--lr would have no effect"),
        ({"config": {"optimizer": {"type": "Muon", "params": {"muon_lr": 1}}}, "lr": 0.1}, "--lr would not set"),
        ({"config": {"scheduler": {"type": "ReduceLROnPlateau"}}}, "no metric"),
        ({"config": {"scheduler": {"type": "OneCycleLR", "params": {"max_lr": 1, "total_steps": 1}}}}, "the run has 2"),
        ({"config": {"scheduler": {"type": "StepLR", "params": {"step_size": "auto"}}}}, "finetune has no value"),
        ({"output": "file/out"}, "cannot write to"),
        ({"output": ".", "overwrite": True}, "checkpoints was not written by finetune"),
        ({"output": "model"}, "already holds config.json"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(tmp_path, files, change, cause):
    flags = {"model": "bert", "data": "train.csv", "without": "nothing", **change}
    flags |= {key: files / flags[key] for key in ("model", "data", "eval_data") if key in flags}
    shutil.copytree(files / "bert", tmp_path / "model", ignore=shutil.ignore_patterns(flags.pop("without")))
    (tmp_path / "file").touch()
    (tmp_path / "checkpoints" / "precious").mkdir(parents=True)
    with pytest.raises(ConfigError) as error:
        job_for(tmp_path, **flags | ({"model": tmp_path / "model"} if "without" in change else {}))
    assert cause in str(error.value) and not (tmp_path / "out").exists()


FP16 = {
    "fp16": {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 3, "hysteresis": 1},
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}},
}


def test_a_run_stopped_in_training_and_in_evaluation_resumes_bit_for_bit(tmp_path, files):
    arguments = (tmp_path, files / "gpt2-dropout", files / "train.txt", FP16 | stage(3))
    flags = {"nproc": 2, "batch_size": 2, "epochs": 3, "lr": 0.01, "warmup_steps": 3}
    flags["eval_data"] = files / "held_out.txt"
    whole = finetune(*arguments, output="whole", **flags)
    steps = finetune(*arguments, signal_at=(5, True), **flags)
    assert len(steps) == 6 and not (tmp_path / "out" / "metrics.json").exists()
    with pytest.raises(ConfigError, match="unfinished run; give --resume"):
        job_for(*arguments, **flags)
    with pytest.raises(ConfigError, match="--seed is not what that run had"):
        job_for(*arguments, resume=True, seed=1, **flags)
    with pytest.raises(ConfigError, match="its rate is not what that run had"):
        job_for(*arguments, resume=True, **flags | {"lr": 0.02})
    other = save_pretrained(tmp_path / "other", "gpt2", dropout=0.2, initializer_range=0.1)
    with pytest.raises(ConfigError, match="the model is not what that run had"):
        job_for(tmp_path, other, *arguments[2:], resume=True, **flags)
    with pytest.raises(ConfigError, match="the training data is not what that run had"):
        job_for(tmp_path, files / "gpt2-dropout", files / "held_out.txt", FP16, resume=True, **flags)
    steps += finetune(*arguments, resume=True, signal_at=(8, False), **flags)
    steps += finetune(*arguments, resume=True, save_every=1, **flags)

    assert steps == whole
    assert_same_weights(load(tmp_path / "out"), load(tmp_path / "whole"), atol=0)
    resumed, expected = metrics_in(tmp_path / "out"), metrics_in(tmp_path / "whole")
    for name in ("steps", "skipped_steps", "train_examples", "epoch_losses", "evaluations"):
        assert resumed[name] == expected[name]
    assert 0 < resumed["skipped_steps"] < 6
    assert len(list((tmp_path / "out" / "checkpoints").glob("global_step*"))) == 2


def test_a_run_resumes_on_other_rank_counts_and_stages_with_the_same_steps(tmp_path, files):
    arguments, flags = (tmp_path, files / "gpt2", files / "train.txt"), {"batch_size": 2, "epochs": 2, "resume": True}
    steps = finetune(*arguments, SGD | stage(3), nproc=2, signal_at=(1, True), **flags)
    steps += finetune(*arguments, SGD | stage(1), nproc=3, signal_at=(4, True), **flags)
    steps += finetune(*arguments, SGD | stage(2), nproc=1, **flags)
    assert [len(examples) for examples in steps] == [4, 4, 4, 1] * 2
    assert sorted(example for examples in steps for example in examples) == sorted([*range(13)] * 2)
    plain = load(files / "gpt2")
    train_plainly(plain, steps)
    assert_same_weights(load(tmp_path / "out"), plain)


def test_ctrl_c_on_the_command_saves_a_checkpoint(tmp_path, files):
    arguments = ["--model", files / "gpt2", "--data", files / "train.txt", "--nproc", 2, "--epochs", 10**6]
    with Command(tmp_path, "finetune", *arguments, "--output", "out") as job:
        job.wait_for("step 1/")
        ranks = job.process.children()
        job.process.send_signal(signal.SIGINT)
        assert job.wait() == 130
    assert not any(rank.is_running() for rank in ranks) and "Traceback" not in job.output
    step = re.search(r"stopped after step (\d+)", job.output)[1]
    assert (tmp_path / "out" / "checkpoints" / "latest").read_text().strip() == f"global_step{step}"


def test_a_config_from_another_run_is_fitted_or_warned_of(tmp_path, files, caplog):
    config = {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 1}
    config |= {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 3}}, "shardwise": None}
    filled = job_for(tmp_path, files / "gpt2", files / "train.txt", config, batch_size=2).config
    assert (filled["train_batch_size"], filled["gradient_accumulation_steps"]) == (4, 2)
    assert filled["scheduler"]["params"]["warmup_max_lr"] == 5e-5
    assert "fully by step 3 of 4" in caplog.text and "4 of its 1000 warm-up steps" in caplog.text


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("xlnet", {}), ("bert-generation", {}), ("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_a_model_that_sees_the_next_word_cannot_model_language(tmp_path, files, kind, settings):
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path / kind)
    with pytest.raises(ConfigError, match="not a causal language model"):
        job_for(tmp_path, tmp_path / kind, files / "train.txt")


def test_xlnet_classifies_from_the_last_word_and_not_from_padding(tmp_path, files):
    shutil.copytree(files / "bert", tmp_path / "xlnet")
    sizes = {"vocab_size": 32, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 8}
    labels = {"id2label": dict(enumerate(CLASSES)), "label2id": {name: n for n, name in enumerate(CLASSES)}}
    config = transformers.XLNetConfig(**sizes, **labels, dropout=0.0, summary_last_dropout=0.0)
    plain = transformers.XLNetForSequenceClassification(config)
    plain.save_pretrained(tmp_path / "xlnet")
    train_plainly(plain, finetune(tmp_path, tmp_path / "xlnet", files / "train.csv", SGD))
    assert_same_weights(load(tmp_path / "out", transformers.AutoModelForSequenceClassification), plain)
