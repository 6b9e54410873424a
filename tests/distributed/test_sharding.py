"""Properties of the plans that divide rows among ranks and workers."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers.accelerated.distributed.sharding import balanced_shares
from sentence_transformers.accelerated.encoding.batching import Window, split_into_chunks, split_into_windows

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
lengths = st.lists(st.integers(1, 300), max_size=40)


@quick
@given(lengths, st.integers(1, 9))
def test_shares_hold_every_row_once_and_are_even(costs, ranks):
    shares = balanced_shares(costs, ranks)
    assert sorted(itertools.chain(*shares)) == list(range(len(costs)))
    assert len(shares) == ranks
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@quick
@given(lengths, st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_chunks_hold_every_text_once(sizes, batch_size, most, whole):
    chunks = split_into_chunks(Window(0, ["a" * size for size in sizes]), batch_size, most, whole)
    assert sorted(itertools.chain(*chunks)) == list(range(len(sizes)))
    assert all(len(chunk) % batch_size == 0 if whole else len(chunk) <= most for chunk in chunks[:-1])


@quick
@given(st.integers(0, 200), st.integers(1, 50), st.integers(1, 50))
def test_windows_cover_the_input_in_order(count, rows, first_rows):
    windows = list(split_into_windows(map(str, range(count)), rows, first_rows))
    assert [text for window in windows for text in window.texts] == list(map(str, range(count)))
    assert all(window.texts[0] == str(window.first) and len(window.texts) <= rows for window in windows)
