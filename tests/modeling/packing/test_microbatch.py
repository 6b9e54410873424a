"""Properties of the plans that divide a batch into micro-batches."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers.accelerated.modeling.packing.microbatch import length_groups, token_groups

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
lengths = st.lists(st.integers(1, 300), max_size=40)


@quick
@given(lengths, st.integers(0, 100), st.integers(1, 2000), st.integers(1, 20))
def test_groups_hold_every_row_once_within_the_limits(tokens, overhead, max_tokens, max_rows):
    groups = length_groups(tokens, overhead, max_tokens, max_rows)
    assert sorted(itertools.chain(*groups)) == list(range(len(tokens)))
    for group in groups:
        assert len(group) <= max_rows
        assert len(group) == 1 or len(group) * max(tokens[row] for row in group) <= max_tokens


@quick
@given(st.lists(st.integers(1, 300), min_size=1, max_size=7), st.integers(0, 100))
def test_no_grouping_is_cheaper(tokens, overhead):
    def cost(groups):
        return sum(overhead + len(group) * max(group) for group in groups)

    ordered = sorted(tokens)
    every_cut = range(1, len(tokens))
    cuts = (chosen for count in range(len(tokens)) for chosen in itertools.combinations(every_cut, count))
    best = min(cost(ordered[a:b] for a, b in itertools.pairwise([0, *each, len(tokens)])) for each in cuts)
    assert cost([tokens[row] for row in group] for group in length_groups(tokens, overhead, 10**9, 99)) == best


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 60)), st.integers(1, 200), st.integers(1, 9))
def test_token_groups_hold_every_row_once_within_the_limits(lengths, max_tokens, max_rows):
    groups = token_groups(lengths, max_tokens, max_rows)
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    assert all(len(group) <= max_rows and sum(lengths[row] for row in group[:-1]) <= max_tokens for group in groups)
