"""Which columns and values `mine` and `train` read, and what they say about them."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from sentence_transformers import InputExample
from sentence_transformers.accelerated.readers.batches import in_batches
from sentence_transformers.accelerated.readers.options import ReadOptions
from sentence_transformers.accelerated.readers.pairs.columns import NamedColumns
from sentence_transformers.accelerated.readers.pairs.pair_reader import Pair, PairReader
from sentence_transformers.accelerated.readers.pairs.passage_reader import PassageReader
from sentence_transformers.accelerated.readers.tables import MOST_CHARACTERS

from ..support.corpora import write
from ..support.servers import web_server

NO_HEADER = ReadOptions(header=False)


@pytest.fixture
def read(tmp_path):
    def read(records, suffix="jsonl", **named):
        pairs = PairReader(write(tmp_path / f"pairs.{suffix}", records), ReadOptions(), NamedColumns(**named))
        found = list(pairs.read(True))
        read.notes = " ".join(pairs.notes())
        return found

    return read


def labelled(name, wrong, right):
    rows = [("q", "no", wrong), ("q", "yes", right), ("r", "lost", wrong), ("s", "also", right), ("Q ", "nor", wrong)]
    return [{"question": query, "answer": answer, name: label, "id": 1} for query, answer, label in rows]


@pytest.mark.parametrize(
    ("suffix", "name", "wrong", "right"),
    [
        ("jsonl", "label", 0, 1),
        ("jsonl", "is_correct", False, True),
        ("csv", "Label", "0", " 1"),
        ("csv", "Is Relevant", "FALSE", "TRUE"),
        ("tsv", "relevance", 0.0, "1.00"),
        ("parquet", "score", 0.0, 1.0),
    ],
)
def test_a_wrong_answer_is_a_negative_of_its_query(read, suffix, name, wrong, right):
    assert read(labelled(name, wrong, right), suffix) == [Pair("q", "yes", ["no", "nor"]), Pair("s", "also", [])]
    for said in (f"labels from {name!r}", "Left out: 'id'", "2 wrong answers", "1 rows whose query has only wrong"):
        assert said in read.notes


def test_a_label_can_be_named_or_declined(read):
    assert len(read(labelled("ok", 0, 1), label="ok")) == 2
    assert len(read(labelled("label", "billing", "cards"), label="")) == 5
    assert len(read(labelled("score", 0, 17))) == 5 and "Left out: 'score', 'id'" in read.notes
    with pytest.raises(ValueError, match="no column 'okay'"):
        read(labelled("ok", 0, 1), label="okay")
    with pytest.raises(ValueError, match=r"no pairs.*5 rows whose query has only wrong"):
        read(labelled("label", 0, 0))


@pytest.mark.parametrize("value", [2, -1, 0.5, "neutral", None, "", [1, 0], [2]])
def test_a_label_that_is_not_0_or_1_is_refused(read, value):
    with pytest.raises(ValueError, match=r"row 1 .*'label' (is|has) .*`label_column`"):
        read(labelled("label", 0, value))


def test_a_label_that_begins_late_is_not_missed(read):
    with pytest.raises(ValueError, match=r"row 0 .*'label' is empty"):
        read([{"question": "q", "answer": "a"}] * 5000 + labelled("label", 0, 1))


def test_labels_beside_lists_and_contradictions(read):
    row = {"query": "q", "positive": ["a", "b", "c"], "labels": [0, 1, 0], "negative": "x"}
    assert read([row]) == [Pair("q", "b", ["x", "a", "c"])]
    assert read(
        [{name: value if name in ("query", "negative") else json.dumps(value) for name, value in row.items()}], "csv"
    ) == [Pair("q", "b", ["x", "a", "c"])]
    again = {"query": "q", "positive": ["b", "d"], "labels": 0, "negative": "y"}
    assert read([row, again]) == [Pair("q", "b", ["x", "a", "c", "d", "y"])]


def test_python_values_have_labels_too():
    examples = [InputExample(texts=["q", "no"], label=0), InputExample(texts=["q", "yes"], label=1)]
    for rows in (examples, [("q", "no", 0), ("q", "yes", 1)]):
        assert list(PairReader(rows, ReadOptions()).read(True)) == [Pair("q", "yes", ["no"])]


@pytest.mark.parametrize(
    "name", ["hard_negatives", "Hard Negative", "rejected_response", "rejected", "neg_1", "negative2", "wrong_answer"]
)
def test_the_usual_names_of_negatives(read, name):
    record = {"query": "q", "positive": "p", name: "x", "negative_ids": [4], "neg_scores": [0.1], "rejected_by": "z"}
    assert read([record]) == [Pair("q", "p", ["x"])]
    assert f"negatives from {name!r}. Left out: 'negative_ids', 'neg_scores', 'rejected_by'." in read.notes


def test_negatives_can_be_named_or_declined(read):
    records = [{"query": "q", "positive": "p", "negative": "x", "foil": "y", "Decoys": ["z"]}]
    assert read(records, negatives=["foil", "decoys"]) == [Pair("q", "p", ["y", "z"])]
    assert read(records, negatives=[""]) == [Pair("q", "p", [])]
    with pytest.raises(ValueError, match="no column 'foils'"):
        read(records, negatives="foils")
    with pytest.raises(ValueError, match="named twice"):
        read(records, query="query", negatives="Query")


def test_ids_are_not_taken_for_pairs(read):
    records = [{"query": number, "positive": 100 + number} for number in range(10)]
    with pytest.raises(ValueError, match=r"hold only numbers.*`query_column`"):
        read(records)
    assert len(read(records, query="query")) == 10


def test_a_conversation_gives_its_last_reply(read):
    def chat(reply):
        return [{"role": "user", "content": "q"}, {"role": "assistant", "content": reply}]

    assert read([{"prompt": "q", "chosen": chat("yes"), "rejected": chat("no")}]) == [Pair("q", "yes", ["no"])]


def test_ids_are_not_taken_for_negatives(read):
    with pytest.raises(ValueError, match=r"'hard_negatives' holds only numbers.*`negative_columns`"):
        read([{"query": "q", "positive": "p", "hard_negatives": list(range(20))}])
    assert read([{"query": "q", "positive": 20, "hard_negatives": list(range(20))}])[0].negatives[:2] == ["0", "1"]


@pytest.mark.parametrize("column", ["positive", "negative"])
@pytest.mark.parametrize("value", [None, "", " \t", 0, 7, 0.5, False, {"a": 1}, "long", "\ud800"], ids=ascii)
def test_a_value_gets_the_same_check_in_a_list_as_alone(read, column, value):
    value = "x" * (MOST_CHARACTERS + 1) if value == "long" else value

    def outcome(cell):
        try:
            return read([{"query": "q", "positive": "p", column: cell}])
        except ValueError as error:
            return str(error)

    alone = outcome(value)
    assert outcome([value]) == alone
    if type(value) is int:
        assert alone == [Pair("q", str(value), []) if column == "positive" else Pair("q", "p", [str(value)])]
    elif column == "negative" and value in (None, "", " \t"):
        assert alone == [Pair("q", "p", [])]
    else:
        assert "row 0" in alone


def test_a_list_in_a_cell_gets_that_check_too(read):
    assert read([{"query": "q", "positive": "[1, 2]", "negatives": '["x", null, 3]'}], "csv") == [
        Pair("q", "[1, 2]", ["x", "3"])
    ]
    for cell, cause in [('["a", null]', "null"), ("['a', None]", "not JSON"), ("[" * 5000 + "]" * 5000, "too deeply")]:
        with pytest.raises(ValueError, match=cause):
            read([{"query": "q", "positive": cell}], "csv")


def passage(number, title="Title"):
    return {"docid": str(number), "title": title, "text": f"text {number}"}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "json"])
@pytest.mark.parametrize(
    "names", [("query", "positive_passages", "negative_passages"), ("question", "positive_ctxs", "hard_negative_ctxs")]
)
def test_tevatrons_and_dprs_rows(tmp_path, suffix, names):
    rows = [["q", [passage(1), passage(2, "")], [passage(3)]], ["r", [], [passage(4)]]]
    records = [dict(zip(names, row), answer="short") for row in rows]
    path = tmp_path / f"rows.{suffix}"
    write(path, records)
    pairs = PairReader(path, ReadOptions())
    assert list(pairs.read(True)) == [Pair("q", text, ["Title text 3"]) for text in ("Title text 1", "text 2")]
    assert pairs.columns == (names[0], "positive") and "1 rows without a positive" in pairs.notes()[-1]
    assert list(PassageReader(path, ReadOptions(), list(names[1:]))) == [
        "Title text 1",
        "text 2",
        "Title text 3",
        "Title text 4",
    ]


def test_passages_as_datasets_stores_them():
    rows = Dataset.from_list([{"query": "q", "positive_passages": {"title": ["A", "B"], "text": ["a", "b"]}}])
    assert [pair.positive for pair in PairReader(rows, ReadOptions()).read(False)] == ["A a", "B b"]


@pytest.mark.parametrize(
    ("content", "named", "expected"),
    [
        ("q\tp\nr\ts\n", {}, [Pair("q", "p", []), Pair("r", "s", [])]),
        ("q\tp\tx\ty\n", {}, [Pair("q", "p", ["x", "y"])]),
        ("q\tx\t0\nq\tp\t1\n", {}, [Pair("q", "p", ["x"])]),
        ("7\tq\tp\tx\n", {"query": "2", "positive": "3"}, [Pair("q", "p", ["x"])]),
        ("answer\tquery\np\tq\n", {}, [Pair("q", "p", [])]),  # the flag was given for the corpus
    ],
)
def test_a_table_without_a_header(tmp_path, content, named, expected):
    path = tmp_path / "pairs.tsv"
    path.write_text(content)
    assert list(PairReader(path, NO_HEADER, NamedColumns(**named)).read(True)) == expected


def test_a_missing_header_or_a_column_of_ids_is_named(tmp_path):
    path = tmp_path / "pairs.tsv"
    path.write_text("".join(f"{n}\tq {n}\n" for n in range(12)))
    for reading, advice in [(ReadOptions(), "--no-header"), (NO_HEADER, "`query_column` to '2'")]:
        with pytest.raises(ValueError, match=advice):
            list(PairReader(path, reading).read(True))
    with pytest.raises(ValueError, match="--no-header"):
        list(PassageReader(path, ReadOptions(), []))
    assert list(PassageReader(path, NO_HEADER, [])) == [f"q {n}" for n in range(12)]


def test_an_encoding_for_the_pairs_leaves_a_json_corpus_alone(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_bytes("Export\n\nQuery;Answer\nwo?;café\n".encode("cp1252"))
    corpus = tmp_path / "c.jsonl"
    corpus.write_bytes('{"text": "naïve"}\n{"text": " ", "url": ""}\n'.encode())
    reading = ReadOptions(encoding="cp1252")
    assert list(PairReader(path, reading).read(True)) == [Pair("wo?", "café", [])]
    passages = PassageReader(corpus, reading, [])
    assert list(passages) == ["naïve"]
    assert passages.notes() == [
        "Corpus: passages from 'text'. Left out: 'url'.",
        "Read 1 passages. Dropped 1 blank passages.",
    ]


def test_string_views_and_deep_json(tmp_path):
    view = pa.string_view()
    table = {
        "query": pa.array(["q"], view),
        "positive": pa.array(["p"], view),
        "neg": pa.array([["x"]], pa.list_(view)),
    }
    path = tmp_path / "pairs.parquet"
    pq.write_table(pa.table(table), path)
    assert list(PairReader(path, ReadOptions()).read(True)) == [Pair("q", "p", ["x"])]
    for depth in (400, 2000):
        path = tmp_path / "pairs.jsonl"
        path.write_text(f'{{"query": "q", "positive": {"[" * depth}{"]" * depth}}}\n')
        with pytest.raises(ValueError, match="row 0"):
            list(PairReader(path, ReadOptions()).read(True))


def test_pairs_and_passages_from_a_server_without_range_requests(tmp_path):
    write(tmp_path / "pairs.parquet", labelled("label", 0, 1))
    write(tmp_path / "c.jsonl.gz", [{"text": "t"}])
    with web_server(tmp_path, ranges=False) as server:
        assert next(PairReader(f"{server.url}/pairs.parquet", ReadOptions()).read(True)) == Pair(
            "q", "yes", ["no", "nor"]
        )
        assert list(PassageReader(f"{server.url}/c.jsonl.gz", ReadOptions(), [])) == ["t"]


def test_batches_keep_every_item_and_end_at_either_limit():
    rng = random.Random(0)
    for _ in range(100):
        items = [("x" * rng.randrange(30), ["y" * rng.randrange(9)], 1.0) for _ in range(rng.randrange(40))]
        batches = list(in_batches(items, 5, 50))
        assert [item for batch in batches for item in batch] == items
        assert all(0 < len(batch) <= 5 and sum(len(a + b) for a, (b,), _ in batch[:-1]) < 50 for batch in batches)
