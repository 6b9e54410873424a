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
