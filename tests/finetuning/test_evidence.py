"""The measures and the rule by which a model is chosen, and the order of the rows. None needs a model."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sentence_transformers.accelerated.finetuning.budget import Costs, choose_shares
from sentence_transformers.accelerated.finetuning.selection.decision import choose_share
from sentence_transformers.accelerated.finetuning.selection.evidence import (
    limit_sharpness,
    measure_grading,
    measure_ranking,
)
from sentence_transformers.accelerated.finetuning.training.batches import Neighbours, order_rows


def measure(scores, start=None):
    """Measure as validation does, at no higher sharpness than the scores of the `start` allow."""
    is_positive = np.eye(len(scores), dtype=bool)
    limit = limit_sharpness(scores if start is None else start, is_positive, ~is_positive)
    return measure_ranking(scores, is_positive, ~is_positive, both_ways=True, most_sharpness=limit)


def draw_scores(generator, lead, size=64):
    return generator.normal(size=(size, size)) + lead * np.eye(size)


@pytest.mark.parametrize("seed", range(5))
def test_no_measure_depends_on_the_scale_of_the_scores(seed):
    scores = draw_scores(np.random.default_rng(seed), lead=2)
    wide = measure(scores)
    narrow = measure(0.8 + 0.02 * scores)
    assert narrow.losses == pytest.approx(wide.losses, abs=1e-6)
    ranks = (scores >= scores.diagonal()[:, None]).sum(axis=1)
    assert narrow.scores == pytest.approx(np.where(ranks <= 10, 1 / np.log2(1 + ranks), 0))
    assert narrow.agreement == pytest.approx(1 - (ranks.mean() - 1) / 63)


def test_a_collapsed_model_scores_nothing():
    collapsed = measure(np.ones((30, 30)))
    assert not collapsed.scores.any()
    assert not collapsed.is_above_random


@pytest.mark.parametrize("size", [5, 20, 64])
def test_models_seldom_seem_to_gain_on_mismatched_pairs(size):
    generator = np.random.default_rng(size)
    accepted = 0
    for _ in range(100):
        start = draw_scores(generator, 0, size)
        change = draw_scores(generator, 0, size)
        accepted += (
            choose_share(measure(start), {share: measure(start + share * change, start) for share in (1, 0.5)}) > 0
        )
    assert accepted <= 2


def test_a_small_gain_on_good_pairs_is_taken_and_a_small_loss_is_not():
    generator = np.random.default_rng(0)
    for _ in range(20):
        start = draw_scores(generator, lead=3)
        noise = 0.05 * draw_scores(generator, 0)
        assert choose_share(measure(start), {1.0: measure(start + noise + 0.1 * np.eye(64), start)}) == 1
        assert choose_share(measure(start), {1.0: measure(start + noise - 0.1 * np.eye(64), start)}) == 0


@pytest.mark.parametrize("seed", range(5))
def test_a_wider_lead_is_a_gain_where_the_start_ranks_every_answer_first(seed):
    start = draw_scores(np.random.default_rng(seed), lead=8)
    assert measure(start).scores.min() == 1
    for lead, expected in [(1, 1), (-1, 0)]:
        blends = {share: measure(start + share * lead * np.eye(64), start) for share in (1, 0.75, 0.5, 0.25)}
        assert choose_share(measure(start), blends) == expected


def test_pairs_that_the_start_cannot_rank_may_prove_their_gain():
    generator = np.random.default_rng(0)
    assert choose_share(measure(draw_scores(generator, 0)), {1.0: measure(draw_scores(generator, 2))}) == 1


@pytest.mark.parametrize("seed", range(5))
def test_the_parts_of_graded_pairs_add_up_to_the_correlations(seed):
    generator = np.random.default_rng(seed)
    grades = generator.integers(6, size=40).astype(float)
    predicted = grades + generator.normal(size=40)
    measurement = measure_grading(predicted, grades)
    assert measurement.scores.mean() == pytest.approx(stats.spearmanr(predicted, grades).statistic)
    assert 1 - measurement.losses.mean() == pytest.approx(stats.pearsonr(predicted, grades).statistic)
    assert measurement.is_above_random
    assert not measure_grading(np.ones(40), grades).scores.any()


@pytest.mark.parametrize("seed", range(5))
def test_each_row_comes_once_an_epoch_and_mostly_before_one_of_its_negatives(seed):
    generator = np.random.default_rng(seed)
    count = 200
    positives = np.concatenate([np.arange(150), generator.integers(150, size=50)])
    near = np.array([generator.permutation(150)[:20] for _ in range(count)])
    order = order_rows(Neighbours(positives, near[:, 4:], near[:, :4]), epochs=2, seed=seed)
    assert sorted(order[:count]) == sorted(order[count:]) == list(range(count))
    assert not np.array_equal(order[:count], order[count:])
    steps = list(zip(order, positives[order[1:]]))
    assert np.mean([passage in near[row, 4:] for row, passage in steps]) > 0.65  # 0.11 by chance
    assert np.mean([passage in near[row, :4] for row, passage in steps]) < 0.027  # which is chance


@pytest.mark.parametrize("seed", range(20))
def test_the_shares_of_the_data_fit_into_the_time(seed):
    costs = Costs(*10 ** np.random.default_rng(seed).uniform(0, 4, 3), saving=2)
    shares = choose_shares(100, costs, pair_count=10**6, is_test_held_out=True)
    needed = 2 * costs.scoring * shares.test + costs.pairs * shares.pairs + costs.corpus * shares.corpus + costs.saving
    assert needed <= 100 + 1e-9
    assert all(0 < share <= 1 for share in shares)
    assert choose_shares(10**6, costs, 10**6, is_test_held_out=True) == (1, 1, 1)


def test_half_mismatched_pairs_must_prove_their_gain():
    generator = np.random.default_rng(0)
    start = draw_scores(generator, 0) + np.diag([4, 0] * 32)
    luck = np.zeros((64, 64))
    luck[[1, 3, 5], [1, 3, 5]] = 6
    assert measure(start).is_above_random
    assert choose_share(measure(start), {1.0: measure(start + luck)}) == 0


def test_a_change_that_is_only_noise_is_seldom_taken_on_good_pairs():
    generator = np.random.default_rng(0)
    accepted = 0
    for _ in range(100):
        start = draw_scores(generator, lead=3)
        accepted += choose_share(measure(start), {1.0: measure(start + 0.1 * draw_scores(generator, 0), start)}) > 0
    assert accepted <= 10


def test_a_proven_gain_takes_the_larger_share_in_a_near_tie_only():
    start = measure(draw_scores(np.random.default_rng(0), lead=2))
    half = replace(start, losses=start.losses - 0.5)
    scatter = np.tile([0.3, -0.3], 32)
    assert choose_share(start, {1.0: replace(half, losses=half.losses + scatter + 0.01), 0.5: half}) == 1
    assert choose_share(start, {1.0: replace(half, losses=half.losses + scatter + 0.1), 0.5: half}) == 0.5
