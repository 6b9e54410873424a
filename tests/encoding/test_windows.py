"""A list of texts takes a quicker way to the same windows and hashes as any other input."""

from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers.accelerated.encoding import batching
from sentence_transformers.accelerated.utils.hashing import digest_batches, digest_items

ITEMS = st.lists(st.text(max_size=9) | st.just("\ud800") | st.just(("a", "b")), max_size=12)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.text(max_size=9), max_size=30), ITEMS, st.integers(1, 9), st.integers(1, 9))
def test_lists_and_iterators_agree(texts, others, rows, first_rows):
    def windows(items):
        found = []
        try:
            found.extend(batching.windows_of(items, rows, first_rows))
        except ValueError as error:
            found.append(str(error))
        return found

    with mock.patch.object(batching, "_WINDOW_CHARACTERS", 25):
        assert windows(texts + others) == windows(iter(texts + others))
    assert digest_batches([texts, others]) == digest_items(texts + others)
