"""Data as people save it gives the examples of the clean file, or an error that names the line."""

import csv
import gzip
import io
import json
import pickle
import random

import pytest

from shardwise.errors import ConfigError
from shardwise.finetune.data.columns import Columns
from shardwise.finetune.data.files import DataFile
from shardwise.finetune.data.labels import class_names
from shardwise.finetune.data.store import Store

ROWS = [("Café, s'il vous plaît €", "1"), ('He said "no"; twice', "0"), ("two\nlines", "1"), ("NA", "0")]
EXAMPLES = [([text], label) for text, label in ROWS]


def table(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def read(folder, name, content, columns=Columns()):  # noqa: B008
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    file = DataFile(folder / name, columns)
    return list(file), "; ".join(file.notes())


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.csv", table(), ""),
        *[("a.csv", table().encode(encoding), "") for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")],
        ("a.csv", table().encode("cp1252"), "not UTF-8, so read as cp1252"),
        *[("a.csv", table(delimiter=delimiter), "") for delimiter in ";|\t"],
        *[("A.CSV", table().replace("\n", ending), "") for ending in ("\r\n", "\r")],
        ("a.csv", table(quoting=csv.QUOTE_ALL), ""),
        ("a.csv", table() + "\n,\n  \n", "skipped 3 row(s) blank (first: line 7)"),
        ("a.csv", table() + "lost,\n", "skipped 1 row(s) with nothing in 'label' (first: line 7)"),
        ("a.csv", table() + "\ufefftext,label\n", "skipped 1 row(s) repeating the header (first: line 7)"),
        ("a.csv", 'Survey, "May\n;\n' + table(delimiter=";"), "skipped 2 row(s) above the header (first: line 1)"),
        ("a.csv", table(header=(" TEXT", "Label\xa0")), ""),
        ("a.csv", table([(text, f"{int(label):.2E}") for text, label in ROWS]), ""),
        ("a.csv", table([(n, b, a, "") for n, (a, b) in enumerate(ROWS)], ("", "label", "text", "")), ""),
        ("a.csv", table([(text, f"{label}.0") for text, label in ROWS]), ""),
        ("a.csv", table(header=("text", "label", "notes")), ""),
        ("a.csv", table([(*row, "", "") for row in ROWS], ("text", "label", "notes")), ""),
        ("a.csv", "Text\n" + table(), "skipped 1 row(s) above the header (first: line 1)"),
        ("a.txt", table(), ""),
        ("a.csv.gz", gzip.compress(table().encode("utf-16")), ""),
        ("a.json", json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1), ""),
        ("a.tsv", table(delimiter="\t"), ""),
        ("a.tsv", table([row[::-1] for row in ROWS], ("label", "text"), delimiter="\t"), ""),
        ("a.txt", table(delimiter="\t").encode("utf-16"), ""),
        ("a.jsonl", "\r\n".join(json.dumps({"Text": text, "label": int(label)}) for text, label in ROWS), ""),
    ],
    ids=lambda value: value[:5] if isinstance(value, str) else "encoded",
)
def test_every_way_of_saving_gives_the_same_examples(tmp_path, name, content, note):
    assert read(tmp_path, name, content) == (EXAMPLES, note)


def test_stray_quotes_in_tsv_swallow_no_rows(tmp_path):
    texts = ['"opens', "plain", 'closes"', '"Hi" she said', 'a 5" nail', '"last']
    content = "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts)
    assert read(tmp_path, "a.tsv", content)[0] == [([text], "x") for text in texts]


def test_random_tables_come_back_as_written(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        delimiter = rng.choice(",;\t")
        letters = "ab é,;\"'\n" + "\t" * (delimiter != "\t")
        texts = ["".join(rng.choices(letters, k=rng.randint(1, 8))).strip() or "a" for _ in range(6)]
        rows = [(text, str(rng.randrange(3))) for text in texts]
        content = table(rows, delimiter=delimiter).encode(rng.choice(["utf-8", "utf-16", "cp1252"]))
        assert read(tmp_path, "a.csv", content)[0] == [([text], label) for text, label in rows]


def test_unlabelled_text_keeps_its_commas_and_indentation(tmp_path):
    assert read(tmp_path, "a.txt", "text\n\n  a,\tb \r\n")[0] == [(["text"], None), (["  a,\tb"], None)]
    assert read(tmp_path, "a.csv", 'text\na, b\n"c, d"\n')[0] == [(["a, b"], None), (["c, d"], None)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", table() + "one, two,1\n", "line 7: 3 cell"),
        ("a.csv", table() + "broken\noff,1\n", "line 7: 1 cell"),
        ("a.csv", "text,label,notes\nfine,1,\none, two,1,\n", "line 3: 4 cell"),
        ("a.csv", "text,label,notes\none, two,1,\nfine,1,\n", "line 2: 4 cell"),
        ("a.tsv", "label\ttext\tsource\n1\tbroken\noff\tweb\n", "line 2: 2 cell"),
        ("a.csv", table() + '"open,1\nnext,0\n', "line 7: a quoted cell does not close"),
        ("a.csv", table().encode() + b"caf\xe9,1\n", "line 7: this is not utf-8"),
        ("a.csv", table().encode("utf-16")[:-1], "damaged"),
        ("a.csv", "Title\nq,a\n1,2\n", "line 2: there is no column 'text', so give --text-column; the columns are 'q'"),
        ("a.csv", "id,label\n1,2\n", "no column 'text'"),
        ("a.csv", "text\na\0\n", "line 2: a NUL"),
        ("a.csv", "text,text,label\na,b,c\n", "two columns are named 'text'"),
        ("a.csv", "text,label\n", "holds no examples"),
        ("a.csv", "", "holds no examples"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n', "line 2: not JSON"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "line 1: 'label' must be text or a number"),
        ("a.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("a.jsonl", "[" * 100_000, "line 1: not JSON"),
        ("a.json", '[{"text": "a"}, "b"]', "item 2: each item must be one object"),
        ("a.json", '[{"text": "a"},\n{"text": }]', "line 2: not JSON"),
        ("a.csv.gz", gzip.compress(table().encode())[:-9], "damaged or cut short"),
        ("a.parquet", table(), "cannot read .*a.parquet: .*magic bytes"),
        ("a.xml", "<a/>", "cannot tell the format"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(tmp_path, name, content)


def test_ranks_are_sent_where_the_examples_are_and_not_the_examples(tmp_path):
    examples = [([f"é{number}", "b" * (number % 7 + 1)], str(number % 3)) for number in range(5000)]
    sent = pickle.dumps(Store.write(tmp_path / "store", examples))
    store = pickle.loads(sent)
    assert len(sent) < 1000 and [(store.texts(n), store.label(n)) for n in range(store.count)] == examples


def test_labels_that_cannot_be_meant_are_reported(tmp_path, caplog):
    def store(name, *labels):
        return Store.write(tmp_path / name, [(["a"], label) for label in labels])

    assert class_names(store("cases", "Spam", "spam", "ham"), None) == ["Spam", "ham", "spam"]
    assert "spelt much alike" in caplog.text
    with pytest.raises(ConfigError, match="two or more"):
        class_names(store("one", "a", "a"), None)
    with pytest.raises(ConfigError, match="none of those in training"):
        class_names(store("words", "no", "yes"), store("numbers", "0", "1"))


def test_labels_that_look_missing_are_reported(tmp_path, caplog):
    store = Store.write(tmp_path / "store", [(["a"], label) for label in ("0", "1", "#N/A")])
    assert class_names(store, None) == ["#N/A", "0", "1"] and "look like missing values" in caplog.text
