"""The shapes in which a row may give its positives and negatives, and which passages count as its positive."""

import json

import pytest
from sentence_transformers import InputExample
from sentence_transformers.accelerated.readers.options import ReadOptions
from sentence_transformers.accelerated.readers.pairs.columns import NamedColumns
from sentence_transformers.accelerated.readers.pairs.pair_reader import Pair, PairReader
from sentence_transformers.accelerated.readers.pairs.text_forms import Words

from ..support.corpora import write


@pytest.mark.parametrize(
    ("suffix", "negatives"),
    [
        ("jsonl", {"negatives": ["x", "y"]}),
        ("csv", {"Negatives": json.dumps(["x", "y"])}),
        ("parquet", {"negative_1": "x", "negative_2": "y", "negative_3": None}),
        ("tsv", {"negative": "x", "negative_1": "y", "negative_2": ""}),
    ],
)
def test_each_way_to_give_negatives(tmp_path, suffix, negatives):
    path = write(tmp_path / f"pairs.{suffix}", [{"query": "q", "positive": "p", **negatives}])
    assert list(PairReader(path, ReadOptions()).read(True)) == [Pair("q", "p", ["x", "y"])]


def test_negatives_are_found_wherever_they_begin(tmp_path):
    records = [{"query": "q", "positive": "p"}] * 5000 + [{"query": "q", "positive": "p", "negative_40": "x"}]
    path = tmp_path / "pairs.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    for given in (path, records, [("q", "p"), ("q", "p", "x")], [InputExample(texts=["q", "p", "x"])]):
        assert list(PairReader(given, ReadOptions()).read(True))[-1] == Pair("q", "p", ["x"])


def test_a_cell_may_list_positives_and_two_columns_need_one_name(tmp_path):
    path = write(tmp_path / "pairs.csv", [{"query": "q", "positive": cell} for cell in ('["a", "b"]', "[1] c [2]")])
    assert [pair.positive for pair in PairReader(path, ReadOptions()).read(False)] == ["a", "b", "[1] c [2]"]
    assert PairReader({"passage": ["p"], "query": ["q"]}, ReadOptions()).columns == ("query", "passage")
    assert PairReader({"body": ["p"], "title": ["q"]}, ReadOptions(), NamedColumns("title")).columns == (
        "title",
        "body",
    )


@pytest.mark.parametrize(
    ("passage", "positive", "expected"),
    [
        ("Paris.", "paris", True),
        ("Café au lait", "Menu: cafe au lait", True),
        ("东京是日本的首都", "日本：东京是日本的首都。", True),  # noqa: RUF001
        ("Paris is large and old", "Paris", False),
        ("13 does", "3 does", False),
        ("topic number 12", "topic number 1", False),
        ("C#", "C++", False),
        ("one two three", "one two three four five six seven eight nine", False),
    ],
)
def test_which_passages_repeat_a_positive(passage, positive, expected):
    assert Words.of(passage).repeats(Words.of(positive)) == expected
