"""Fine-tuning on dialogues, packed or not, against a few lines of plain transformers."""

import json
import random

import pytest
import transformers
from commands import shardwise
from finetuning import SGD, assert_same_weights, finetune, job_for, load, metrics_in, stage
from ranks import run_ranks
from tiny_chat import TEMPLATE, dialogues, labelled, plain_loss, save_chat_model, save_dialogues, train_plainly

from shardwise.errors import ConfigError
from shardwise.finetune import worker
from shardwise.finetune.batches import pack
from shardwise.finetune.chat.template import ChatTemplate
from shardwise.finetune.data.tokens import Document

CHATS, HELD_OUT = dialogues(13, seed=1), dialogues(5, seed=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture
def chats(tmp_path):
    return save_dialogues(tmp_path / "chats.jsonl", CHATS)


def save_in_each_format(folder, chats):
    """Three dialogues to a file, and the files in their order. A completion's dialogue is its last answer alone."""

    def sharegpt(messages):
        speakers = {"system": "system", "user": "human", "assistant": "gpt"}
        return {"conversations": [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in messages]}

    def alpaca(messages):
        *earlier, question, answer = [turn["content"] for turn in messages]
        system = earlier.pop(0) if len(earlier) % 2 else ""
        return {"instruction": question, "output": answer, "system": system, "history": [earlier] if earlier else []}

    def completion(messages):
        prompt = messages[0]["content"] if len(messages) == 2 else messages[:-1]
        return {"prompt": prompt, "completion": " " + messages[-1]["content"]}

    paths = [save_dialogues(folder / "messages.jsonl", chats[:3])]
    for write, part in ((sharegpt, chats[3:6]), (alpaca, chats[6:9]), (completion, chats[9:])):
        paths.append(folder / f"{write.__name__}.json")
        paths[-1].write_text(json.dumps([write(messages) for messages in part]))
    return paths, chats[:9] + [[*(turn | {"weight": 0} for turn in turns[:-1]), turns[-1]] for turns in chats[9:]]


@pytest.mark.parametrize(("nproc", "number", "packing"), [(1, 0, False), (1, 2, True), (2, 1, False), (2, 3, True)])
def test_each_format_trains_as_plain_transformers_does(tmp_path, model, tokenizer, nproc, number, packing):
    paths, chats = save_in_each_format(tmp_path, CHATS)
    flags = {"nproc": nproc, "batch_size": 6 // nproc, "packing": packing}
    steps = finetune(tmp_path, model, paths, SGD | stage(number), eval_data=paths, **flags)
    plain, metrics = load(model), metrics_in(tmp_path / "out")
    before = plain_loss(plain, tokenizer, chats).item()
    train_plainly(plain, tokenizer, chats, steps)
    losses = [evaluation["loss"] for evaluation in metrics["evaluations"]]
    assert losses == pytest.approx([before, plain_loss(plain, tokenizer, chats).item()], abs=1e-5)
    assert_same_weights(load(tmp_path / "out"), plain)
    stops = transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["<end>", "<done>"]


@pytest.mark.parametrize("packing", [False, True])
def test_a_mixture_of_experts_also_trains_on_its_load_balancing_loss(tmp_path, tokenizer, chats, packing):
    model = save_chat_model(tmp_path / "moe", "mixtral", num_local_experts=3, router_aux_loss_coef=0.5)
    steps = finetune(tmp_path, model, chats, SGD | stage(2), packing=packing, eval_data=chats)
    plain = load(model)
    train_plainly(plain, tokenizer, CHATS, steps, output_router_logits=True)
    assert_same_weights(load(tmp_path / "out"), plain)
    assert metrics_in(tmp_path / "out")["eval_loss"] == pytest.approx(
        plain_loss(plain, tokenizer, CHATS).item(), abs=1e-5
    )


def test_plain_text_trains_the_same_packed(tmp_path, model):
    (tmp_path / "texts.txt").write_text("\n".join(messages[0]["content"] for messages in CHATS))
    for packing in (False, True):
        finetune(tmp_path, model, tmp_path / "texts.txt", SGD, packing=packing, max_length=12, output=str(packing))
    assert_same_weights(load(tmp_path / "True"), load(tmp_path / "False"))


def _refusal(job):
    with pytest.raises(ConfigError) as error:
        worker.work(job)
    return str(error.value)


def test_a_model_that_mixes_packed_documents_is_refused(tmp_path, chats):
    convolving = save_chat_model(tmp_path / "lfm2", "lfm2", layer_types=["conv", "full_attention"])
    job = job_for(tmp_path, convolving, chats, SGD | stage(3), packing=True, nproc=2)
    assert all("does not keep packed documents apart" in message for message in run_ranks(2, _refusal, job))
    with pytest.raises(ConfigError, match="takes no positions"):
        job_for(tmp_path, save_chat_model(tmp_path / "bloom", "bloom"), chats, packing=True)


def test_packing_keeps_every_document_and_never_pads_more():
    rng, packed, padded = random.Random(0), 0, 0
    for _ in range(200):
        lengths = [rng.randint(1, 40) for _ in range(rng.randint(1, 12))]
        rows = pack([Document([number] * length, []) for number, length in enumerate(lengths)], 64)
        assert sorted(document.ids[0] for row in rows for document in row) == list(range(len(lengths)))
        width = max(sum(len(document.ids) for document in row) for row in rows)
        assert width <= 64 and width * len(rows) <= max(lengths) * len(lengths)
        packed, padded = packed + width * len(rows), padded + max(lengths) * len(lengths)
    assert packed < 0.7 * padded


def test_examples_cut_to_nothing_are_left_out_and_counted(tmp_path, model, tokenizer, chats, capsys):
    job = job_for(tmp_path, model, chats, max_length=10)
    labels = [labelled(tokenizer, messages)[1] for messages in CHATS]
    empty = [line for line, row in enumerate(labels, 1) if (row[:10] == -100).all()]
    assert 0 < len(empty) == 13 - job.train.count
    expected = f"{len(empty)} example(s) are left out, with nothing to learn in their first 10 tokens"
    assert f"{expected} (first: {chats}, line {empty[0]})" in capsys.readouterr().out
    with pytest.raises(ConfigError, match=r"13 example.*raise --max-length"):
        job_for(tmp_path, model, chats, max_length=3)


def test_a_dialogue_of_very_many_turns_is_written_only_as_far_as_it_is_kept(tmp_path, model, tokenizer):
    job = job_for(tmp_path, model, save_dialogues(tmp_path / "long.jsonl", [CHATS[1] * 10_000]), max_length=90)
    tokens, labels = (row[:90] for row in labelled(tokenizer, CHATS[1] * 10))
    assert job.train.document(0) == Document(tokens.tolist(), (labels != -100).tolist())


def marked(tokenizer, template):
    tokenizer.chat_template = template
    roles = ["system", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": content} for role, content in zip(roles, "SQAQB", strict=True)]
    texts = []
    for transcript in ChatTemplate(tokenizer, [1, 2]).transcripts({"messages": messages, "tools": None}, 99):
        text = transcript.text
        for start, end in reversed(transcript.answers):
            text = f"{text[:start]}[{text[start:end]}]{text[end:]}"
        texts.append(text)
    return texts


def each_turn(body, after=""):
    return "{% for m in messages %}" + body + "{% endfor %}" + after + "{{ 'a:' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            each_turn("{{ m.role[0] }}:{% generation %}{{ m.content }}{% endgeneration %}<end>"),
            ["s:S<end>u:Q<end>a:[A<end>]u:Q<end>a:[B<end>]"],
            id="marks that leave out the end",
        ),
        pytest.param(
            each_turn("{{ m.role[0] }}:{{ '?' if loop.last and m.role == 'assistant' }}{{ m.content }}<end>"),
            ["s:S<end>u:Q<end>a:[?A<end>]", "s:S<end>u:Q<end>a:A<end>u:Q<end>a:[?B<end>]"],
            id="only the last answer thinks",
        ),
        pytest.param(
            each_turn(
                "{% if not loop.first %}{{ m.role[0] }}:{{ messages[0].content if loop.last and m.role == 'user' }}"
                "{{ m.content }}<end>{% else %}{{ m.content if m.role == 'user' }}{% endif %}"
            ),
            ["u:SQ<end>a:[A<end>]", "u:Q<end>a:A<end>u:SQ<end>a:[B<end>]"],
            id="the system prompt moves",
        ),
        pytest.param(
            each_turn("{{ m.role[0] }}:{{ m.content }}<end>", "{{ '<pad>' if not add_generation_prompt }}"),
            ["s:S<end>u:Q<end>a:[A<end>]u:Q<end>a:[B<end>]"],
            id="a token closes the whole",
        ),
        pytest.param(
            each_turn("{{ '<pad>' if m.role == 'user' else m.role[0] + ':' }}{{ m.content }}"),
            ["s:S<pad>Qa:[A<pad>]Qa:[B<pad>]"],
            id="the next turn ends the answer",
        ),
        pytest.param(
            each_turn("{{ m.role[0] }}:{{ m.content }};"),
            ["s:S;u:Q;a:[A;<end>]", "s:S;u:Q;a:A;u:Q;a:[B;<end>]"],
            id="nothing ends the answer",
        ),
    ],
)
def test_each_answer_follows_its_prompt_and_ends_with_a_stop(tokenizer, template, expected):
    assert marked(tokenizer, template) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template .* give --chat-template plain, chatml"),
        ("missing.jinja", "there is no chat template missing.jinja"),
        ("{% for %}", "cannot write a question and its answer"),
        ("{{ messages[0].content }}", "leaves out the assistant's text"),
        (TEMPLATE.replace("in messages", "in messages if message.role != 'system'"), "line 1: .* leaves out system"),
        ("{{ raise_exception('too long') if messages[3] is defined }}" + TEMPLATE, "line 2: .* says: too long"),
    ],
    ids=range(6),
)
def test_a_template_that_cannot_write_the_dialogues_is_refused(tmp_path, chats, template, cause):
    base = save_chat_model(tmp_path / "base", template=None)
    if template and "{" in template:
        (tmp_path / "own.jinja").write_text(template)
        template = str(tmp_path / "own.jinja")
    with pytest.raises(ConfigError, match=cause):
        job_for(tmp_path, base, chats, chat_template=template)


def test_tool_calls_that_the_template_would_drop_are_refused(tmp_path, model):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}
    with pytest.raises(ConfigError, match="line 1: the chat template has no place for 'tool_calls'"):
        job_for(tmp_path, model, save_dialogues(tmp_path / "calls.jsonl", [[CHATS[1][0], call]]))


def test_a_base_model_is_saved_with_the_template_that_it_was_given(tmp_path, model, chats):
    job = job_for(tmp_path, save_chat_model(tmp_path / "base", template=None), chats, chat_template=str(model))
    assert transformers.AutoTokenizer.from_pretrained(job.model_files).chat_template == TEMPLATE
    assert job.train.document(1) == job_for(tmp_path, model, chats).train.document(1)


def test_preview_marks_what_is_learnt_and_needs_neither_weights_nor_an_output(tmp_path):
    base = save_chat_model(tmp_path / "base")
    (base / "model.safetensors").unlink()
    (tmp_path / "pairs.csv").write_text("prompt,completion\nw1 w2,w3\n")
    status, output = shardwise(tmp_path, "finetune", "--model", base, "--data", "pairs.csv", "--preview")
    assert status == 0 and "7 tokens, 2 learnt\n<user> w1 w2 <done> <assistant>[[ w3 <done>]]" in output, output
