"""Reading graded pairs, and rows that carry a teacher's scores."""

import pytest
from sentence_transformers.accelerated.readers.options import ReadOptions
from sentence_transformers.accelerated.readers.pairs.columns import NamedColumns
from sentence_transformers.accelerated.readers.pairs.pair_reader import Pair, PairReader

GRADED = [Pair("a", "b", [], (0.5,)), Pair("c", "d", [], (4.0,))]


@pytest.fixture
def read(tmp_path):
    def read_text(text, header=True, **named):
        path = tmp_path / "pairs.csv"
        path.write_text(text)
        return list(PairReader(path, ReadOptions(header=header), NamedColumns(**named), with_scores=True).read(True))

    return read_text


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("sentence1,sentence2,score\na,b,0.5\nc,d,4\n", {}),
        ("Score;Sentence 1;Sentence 2\n0,5;a;b\n;;\n4,0;c;d\n", {}),
        ("My pairs\n\nsentence1,sentence2,score\na,b,0.5\nc,d,4\n", {}),
        ("query,positive,label\na,b,0.5\nc,d,4\n", {}),
        ("query,passage,relevance\na,b,5e-1\nc,d,4\n", {}),
        ("x,y,stars\na,b,0.5\nc,d,4\n", {"query": "x", "positive": "y", "score": "stars"}),
        ("a,b,0.5\nc,d,4\n", {"header": False}),
    ],
)
def test_graded_pairs_as_users_save_them(read, text, options):
    assert read(text, **options) == GRADED


def test_what_is_no_grade(read):
    assert read("query,positive,score\na,b,0.5\nc,d,4\n", score="") == [Pair("a", "b", []), Pair("c", "d", [])]
    assert read("query,positive,score\na,b,1\na,d,0\n") == [Pair("a", "b", ["d"])]
    assert read("query,positive,score\na,b,5\nc,d,5\n") == [Pair("a", "b", []), Pair("c", "d", [])]
    assert read("query,positive,negative,score\na,b,c,0.5\nd,e,f,2\n") == [Pair("a", "b", ["c"]), Pair("d", "e", ["f"])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sentence1,sentence2,label\na,b,0\nc,d,2\n", "in place of 1 for a right answer"),  # NLI's classes
        ("sentence1,sentence2\na,b\n", "Graded pairs need"),
        ("sentence1,sentence2,score\na,b,0.5\nc,d,2\ne,f,\n", "0 score"),
        ("sentence1,sentence2,score\na,b,0.5\nc,d,2\ne,f,nan\n", "in place of a number"),
        ('query,positive,score\na,b,"1,200"\nc,d,"3,400"\n', "in place of a number"),
        ("query,positive,negative,pos_scores,neg_scores\na,b,c,1,\n", "'neg_scores' has 0 score"),
    ],
)
def test_what_is_in_doubt_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_each_positive_gets_its_own_score_and_those_of_the_negatives():
    row = {"query": "q", "pos": ["a", "b"], "neg": ["x", "", "y"], "pos_scores": [3, 2], "neg_scores": [1, 9, 0]}
    expected = [Pair("q", "a", ["x", "y"], (3, 1, 0)), Pair("q", "b", ["x", "y"], (2, 1, 0))]
    assert list(PairReader([row], with_scores=True).read(True)) == expected
    assert next(PairReader([row]).read(True)).scores == ()
    assert not PairReader([{**row, "pos_scores": None, "neg_scores": None}], with_scores=True).has_teacher_scores
