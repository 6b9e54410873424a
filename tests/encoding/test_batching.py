"""A list of texts takes a quicker way to the same windows and hashes as any other input."""

from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers.accelerated.digests import digest_batches, digest_items
from sentence_transformers.accelerated.encoding import batching

ITEMS = st.lists(st.text(max_size=9) | st.just("\ud800") | st.just(("a", "b")), max_size=12)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.text(max_size=9), max_size=30), ITEMS, st.integers(1, 9), st.integers(1, 9))
def test_lists_and_iterators_agree(texts, others, rows, first_rows):
    def windows(items):
        found = []
        try:
            found.extend(batching.split_into_windows(items, rows, first_rows))
        except ValueError as error:
            found.append(str(error))
        return found

    with mock.patch.object(batching, "_WINDOW_CHARACTERS", 25):
        assert windows(texts + others) == windows(iter(texts + others))
    assert digest_batches([texts, others]) == digest_items(texts + others)


def test_pairs_and_messages_count_towards_a_windows_size():
    with mock.patch.object(batching, "_WINDOW_CHARACTERS", 25):
        for item in (("a" * 5, "b" * 5), {"text": "a" * 10}, [{"role": "user", "content": "a" * 10}]):
            assert [len(window.texts) for window in batching.split_into_windows([item] * 7)] == [3, 3, 1]
            assert [len(window.texts) for window in batching.split_into_windows([item] * 7, sizes_all=False)] == [7]
