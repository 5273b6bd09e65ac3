"""Every format, in every container, gives the same dialogues, or an error that names the place."""

import csv
import gzip
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from shardwise.errors import ConfigError
from shardwise.finetune.data.columns import Columns
from shardwise.finetune.data.lines import LONGEST_ROW
from shardwise.finetune.data.reading import hold_out, read_data


def said(role, content, **others):
    return {"role": role, "content": content, **others}


SHORT = [said("user", "Sum up.\n\nA long, long text."), said("assistant", "Short.")]
LONG = [
    said("system", "Be brief."),
    said("user", "Hi"),
    said("assistant", "Hello"),
    said("user", "In złoty?"),
    said("assistant", 'Say "yes".'),
]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
ROWS = {
    "messages": [{"messages": SHORT}, {"messages": LONG}],
    "parts": [
        {
            "messages": [
                said(m["role"], [{"type": "text", "text": t} for t in (m["content"][:2], m["content"][2:])])
                for m in turns
            ]
        }
        for turns in (SHORT, LONG)
    ],
    "sharegpt": [
        {"conversations": [{"from": SPEAKERS[turn["role"]], "value": turn["content"]} for turn in turns]}
        for turns in (SHORT, LONG)
    ],
    "alpaca": [
        {"instruction": "Sum up.", "input": "A long, long text.", "output": "Short."},
        {"instruction": "In złoty?", "output": 'Say "yes".', "system": "Be brief.", "history": [["Hi", "Hello"]]},
    ],
}


def save(folder, container, rows):
    path, names = folder / f"data.{container}", list({name: None for row in rows for name in row})
    table = {name: [row.get(name) for row in rows] for name in names}
    kind = container.removesuffix(".gz")
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.table(table), path)
    elif kind == "saved":
        datasets.Dataset.from_dict(table).save_to_disk(path)
    elif kind == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            cells = [
                [json.dumps(v) if isinstance(v, list) else v for v in row] for row in zip(*table.values(), strict=True)
            ]
            csv.writer(file).writerows([names, *cells])
    else:
        path.write_text(json.dumps(rows, indent=1) if kind == "json" else "\n".join(map(json.dumps, rows)))
    if kind != container:
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path


@pytest.fixture
def read(tmp_path_factory):
    def read(*train, held_out=(), **columns):
        scratch = tmp_path_factory.mktemp("scratch")
        return read_data([*map(str, train)], [*map(str, held_out)], Columns(**columns), scratch)

    return read


def firsts(store):
    return [store.texts(number)[0] for number in range(store.count)]


def messages(store):
    return [json.loads(text)["messages"] for text in firsts(store)]


@pytest.mark.parametrize("container", ["jsonl", "json", "csv", "parquet", "saved", "jsonl.gz", "json.gz", "parquet.gz"])
@pytest.mark.parametrize("rows", ROWS)
def test_each_format_in_each_container_gives_the_same_dialogues(tmp_path, read, rows, container):
    assert messages(read(save(tmp_path, container, ROWS[rows])).train) == [SHORT, LONG]


def test_a_completion_loses_its_joining_space_and_is_all_that_is_learnt(tmp_path, read):
    rows = [{"prompt": "a", "completion": " b"}, {"prompt": "def f():", "completion": "    pass"}]
    rows.append({"prompt": LONG[:4], "completion": LONG[4:]})
    found = messages(read(save(tmp_path, "jsonl", rows)).train)
    assert [turns[1]["content"] for turns in found[:2]] == ["b", "    pass"]
    assert found[2] == [*LONG[:2], said("assistant", "Hello", weight=0), *LONG[3:]]


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
def test_tool_calls_get_their_own_arguments_as_an_object(tmp_path, read, container):
    def call(arguments):
        return [{"type": "function", "function": {"name": "f", "arguments": arguments}}]

    def dialogue(arguments, content=""):
        return [said("user", "q"), said("assistant", content, tool_calls=call(arguments)), said("tool", "1")]

    for stored in (dict, json.dumps):
        rows = [{"messages": dialogue(stored({name: 1}), None), "tools": '[{"name": "f"}]'} for name in "ab"]
        store = read(save(tmp_path, container, rows)).train
        assert messages(store) == [dialogue({"a": 1}), dialogue({"b": 1})]
        assert json.loads(firsts(store)[0])["tools"] == [{"name": "f"}]
    turns = [("human", "q"), ("function_call", '{"name": "f", "arguments": {"a": 1}}'), ("observation", "1")]
    rows = [{"conversations": [{"from": speaker, "value": value} for speaker, value in turns]}]
    assert messages(read(save(tmp_path, container, rows)).train) == [dialogue({"a": 1})]


@pytest.mark.parametrize(
    ("container", "row", "cause"),
    [
        ("jsonl", {"messages": [said("user", "a"), said("narrator", "b")]}, "line 2: turn 2 has the role 'narrator'"),
        ("json", {"messages": [{"content": "a"}]}, "item 2: turn 1 has neither 'role' nor 'from'"),
        ("parquet", {"messages": [{"role": "user"}]}, "row 2: turn 1 has neither 'content' nor 'value'"),
        ("csv", {"messages": "Hello"}, "line 3: 'messages' is text that is not JSON"),
        ("jsonl", {"messages": [said("user", [{"type": "image"}])]}, "line 2: turn 1 has a part of type 'image'"),
        ("jsonl", {"messages": [said("user", {"a": 1})]}, "line 2: turn 1 must be text"),
        ("jsonl", {"messages": [SHORT]}, "line 2: 'messages' must be a list of objects"),
        ("jsonl", {"messages": [SHORT[0], said("assistant", "b", weight=0.5)]}, "line 2: turn 2 has the weight 0.5"),
        ("jsonl", {"messages": [SHORT[0], said("assistant", "\ud83d")]}, "line 2: 'messages' holds half of a"),
    ],
)
def test_a_bad_row_is_named_by_file_and_place(tmp_path, read, container, row, cause):
    with pytest.raises(ConfigError) as error:
        read(save(tmp_path, container, [{"messages": SHORT}, row]))
    assert f"data.{container}, {cause}" in str(error.value)


def test_rows_with_no_answer_are_counted(tmp_path, read):
    rows = [{"messages": turns} for turns in (SHORT, [], SHORT[:1], SHORT[::-1], [SHORT[0], said("assistant", " ")])]
    [note] = read(save(tmp_path, "json", rows)).notes
    assert "1 examples" in note and "1 row(s) with nothing in 'messages' (first: item 2)" in note
    assert "3 row(s) with no answer to learn (first: item 3)" in note


def test_a_text_column_wins_and_a_label_stops_a_guess_unless_the_format_is_given(tmp_path, read):
    path = save(tmp_path, "jsonl", [ROWS["alpaca"][0] | {"text": "whole"}])
    assert firsts(read(path).train) == ["whole"] and "--format alpaca" in read(path).notes[0]
    assert messages(read(path, dialogue="alpaca").train) == [SHORT]
    with pytest.raises(ConfigError, match="whatever its label, give --format prompt-completion"):
        read(save(tmp_path, "jsonl", [{"prompt": "a", "completion": "bad", "label": False}]))


def test_a_cell_that_reads_like_a_header_is_not_taken_for_one(tmp_path, read):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "text", "completion": "label"}]
    assert len(messages(read(save(tmp_path, "csv", rows)).train)) == 2


def test_several_files_and_patterns_are_joined_if_they_are_of_one_kind(tmp_path, read):
    first, _, last = (save(tmp_path, *pair) for pair in zip(["csv", "json", "jsonl"], ROWS.values(), strict=False))
    data = read(first, tmp_path / "*.json*", held_out=[last])
    assert (messages(data.train), messages(data.evaluation)) == ([SHORT, LONG] * 3, [SHORT, LONG])
    with pytest.raises(ConfigError, match="dialogues need 'messages', or"):
        read(first, save(tmp_path, "jsonl", [{"text": "a"}]))
    with pytest.raises(ConfigError, match="`datasets` did not save; name its files"):
        read(tmp_path)


def test_splits_are_chosen_by_purpose_or_by_name_and_classes_keep_their_names(tmp_path, read, monkeypatch):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    parts = {name: {"text": [name], "label": [1]} for name in ("train", "test", "extra")}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict(part, features) for name, part in parts.items()})
    splits.save_to_disk(tmp_path / "saved")
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *arguments: asked.append(arguments) or splits)
    for name in (tmp_path / "saved", "owner/set"):
        data = read(name, f"{name}:extra", held_out=[name])
        assert (firsts(data.train), firsts(data.evaluation)) == (["train", "extra"], ["test"])
        assert data.train.labels == {"yes": 2}
        with pytest.raises(ConfigError, match=r"no split other; .* train, test, extra"):
            read(f"{name}:other")
    read("owner/set:subset:extra")
    with pytest.raises(ConfigError, match="there is no such file"):
        read("mistyped/train.jsonl")
    assert set(asked) == {("owner/set",), ("owner/set", "subset")}


def test_a_held_out_share_is_taken_from_training_and_follows_the_seed(tmp_path, read, tmp_path_factory):
    data = read(save(tmp_path, "jsonl", [{"text": str(number), "label": number % 3} for number in range(40)]))
    first, again, other = (hold_out(data, 0.25, seed, tmp_path_factory.mktemp("split")) for seed in (1, 1, 2))
    assert sorted(map(int, firsts(first.train) + firsts(first.evaluation))) == list(range(40))
    assert firsts(first.evaluation) == firsts(again.evaluation) != firsts(other.evaluation)
    assert [first.evaluation.label(n) for n in range(10)] == [str(int(text) % 3) for text in firsts(first.evaluation)]
    with pytest.raises(ConfigError, match="leaves none"):
        hold_out(data, 0.99, 1, tmp_path)


def test_a_line_may_reach_the_limit_and_an_array_on_one_line_may_pass_it(tmp_path, read):
    path = tmp_path / "long.txt"
    path.write_text("a\n" + "b," * (LONGEST_ROW // 2) + "\n")
    assert len(firsts(read(path).train)[1]) == LONGEST_ROW
    path.write_text("a\n" + "b" * (LONGEST_ROW + 1) + "\n")
    with pytest.raises(ConfigError, match="line 2: over 16,000,000 characters"):
        read(path)
    path = tmp_path / "long.json"
    path.write_text(json.dumps([{"text": "b" * (LONGEST_ROW // 2)}] * 2))
    assert read(path).train.count == 2
