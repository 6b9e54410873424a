import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers.accelerated.labelled import rows_from_labels


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abcdefghijklmnop"), st.integers(0, 4))), st.integers(1, 9))
def test_positives_share_a_class_and_negatives_do_not(pairs, negatives):
    pairs = [*pairs, ("x", 0), ("y", 0), ("z", 1)]
    classes = {text: {label for other, label in pairs if other == text} for text, _ in pairs}
    rows = [row.texts for row in rows_from_labels(*zip(*pairs), negatives)]
    paired = [a for a in classes if any(a != b and classes[a] & classes[b] for b in classes)]
    assert [row[0] for row in rows] == paired
    for text, positive, *others in rows:
        outsiders = {other for other in classes if not classes[other] & classes[text]}
        assert positive != text and classes[positive] & classes[text]
        assert set(others) <= outsiders and len(set(others)) == len(others) == min(negatives, len(outsiders))
    assert rows == [row.texts for row in rows_from_labels(*zip(*pairs), negatives)]


@pytest.mark.parametrize(
    ("labels", "message"),
    [([1, 1, 1], "two"), ([1, 2, 3], "No class"), ([1, 1], "one label"), ([1, 1, float("nan")], "row 2")],
)
def test_labels_that_give_no_rows_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        rows_from_labels(["a", "b", "c"], labels)


@pytest.mark.parametrize("cell", ["", "  ", "\t", "\xa0", b"", None])
def test_an_empty_label_is_no_class(cell):
    with pytest.raises(ValueError, match=r"in row 2.*Label the text 'c'"):
        rows_from_labels("abcd", ["x", "x", cell, cell])


def test_spaces_around_a_label_make_no_other_class():
    rows = rows_from_labels("abc", ["x", " x ", "y"])
    assert [row.texts for row in rows] == [["a", "b", "c"], ["b", "a", "c"]]


def test_a_seed_gives_the_rows_that_existing_checkpoints_were_trained_on():
    rows = rows_from_labels("abcdefghijklmnopqrst", [0] * 16 + [1, 1, 2, 2], negatives=2, seed=3)
    expected = "aets bmtq cars ders ekqt fpqr gkqs hjqt igsq jerq kosr laqs mkqt nkst oftr phqr qrsb rqke stap tsbe"
    assert " ".join("".join(row.texts) for row in rows) == expected


@pytest.mark.parametrize("broad", [lambda group: group % 2, lambda group: group % 10 == 0], ids=["halves", "90%"])
def test_broad_and_narrow_labels_cost_work_in_proportion_to_the_texts(broad):
    class Text(str):
        lookups = 0

        def __hash__(self):
            Text.lookups += 1
            return super().__hash__()

    def lookups(count):
        Text.lookups = 0
        pairs = [(Text(n), label) for n in range(count) for label in (n // 4, f"broad {broad(n // 4)}")]
        rows = rows_from_labels(*zip(*pairs), negatives=4)
        assert [len(row.texts) for row in rows] == [6] * count
        assert all(broad(int(row.texts[0]) // 4) != broad(int(text) // 4) for row in rows for text in row.texts[2:])
        return Text.lookups

    assert lookups(4000) < 5 * lookups(1000)
