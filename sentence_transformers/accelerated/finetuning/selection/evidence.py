"""What a model's scores of held-out pairs say about it, in measures that do not depend on the scores' scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special, stats

from ...retrieval.metrics import NDCG, score_ranking

_WRONG_SHARE = 0.1  # of the pairs, that the loss allows for; it bounds what one query can cost
# A sharpness is what scores of deviation 1 are multiplied by, and so the inverse of a temperature.
_LEAST_SHARPNESS = 0.01
MOST_SHARPNESS = 30.0
_LOWEST_LIMIT = 1.0  # of the sharpness
_LEAST_START_LOSS = 0.4  # a start that would have less is measured at a higher temperature
_SOUND_AGREEMENT = 0.85  # which a perfect model has if 30% of the pairs are mismatched
_SOUND_CORRELATION = 0.5
_LEAST_Z_ABOVE_RANDOM = 2.33  # which chance passes once in a hundred times


@dataclass(frozen=True)
class Measurement:
    """How one model does on each held-out query, or on each graded pair."""

    losses: np.ndarray
    scores: np.ndarray  # whose mean is nDCG@10, or Spearman's correlation
    agreement: float  # the share of comparisons in which the model agrees with the data; 0.5 is chance
    are_pairs_sound: bool  # so nearly all of them rank well that few can be mismatched

    @property
    def is_above_random(self) -> bool:
        """Whether the pairs rank better than random ones would, beyond chance."""
        return self.agreement > 0.5 + self._range_of_chance

    @property
    def is_below_random(self) -> bool:
        return self.agreement < 0.5 - self._range_of_chance

    @property
    def _range_of_chance(self) -> float:
        standard_error = math.sqrt(1 / (12 * len(self.losses)))  # of a mean of uniform numbers
        return _LEAST_Z_ABOVE_RANDOM * standard_error

    @classmethod
    def average(cls, parts: Sequence[Measurement]) -> Measurement:
        """Combine the measurements at several sizes of vector. The first is that of the whole vectors."""
        losses = np.mean([part.losses for part in parts], axis=0)
        return replace(parts[0], losses=losses, scores=np.mean([part.scores for part in parts], axis=0))


def measure_ranking(
    scores: np.ndarray,
    is_positive: np.ndarray,
    is_negative: np.ndarray,
    both_ways: bool = False,
    most_sharpness: float = MOST_SHARPNESS,
) -> Measurement:
    """Measure a matrix of each query's scores. Every query has a positive and a negative; other entries are ignored.

    The loss is a cross-entropy at the temperature that suits this model best. At a fixed one, a model would gain by
    merely spreading its scores, as e5 does in its first steps, or by flattening them on pairs that do not match.
    With `both_ways`, each positive also looks for its query, which makes the loss steadier.
    """
    scores = scores.astype(np.float64)
    losses = _compute_losses(scores, is_positive, is_negative, most_sharpness)
    if both_ways:
        is_usable = is_positive.any(axis=0) & is_negative.any(axis=0)
        answers = is_positive[:, is_usable]
        if answers.any(axis=1).all():
            passage_losses = _compute_losses(scores.T[is_usable], answers.T, is_negative.T[is_usable], most_sharpness)
            losses = (losses + answers @ passage_losses / answers.sum(axis=1)) / 2
    ndcg = []
    agreements = []
    for row, positives, negatives in zip(scores, is_positive, is_negative):
        ndcg.append(_compute_ndcg(row[positives], row[negatives]))
        agreements.append((np.sign(row[positives, None] - row[negatives]).mean() + 1) / 2)
    agreement = float(np.mean(agreements))
    return Measurement(losses, np.array(ndcg), agreement, agreement >= _SOUND_AGREEMENT)


def limit_sharpness(start_scores: np.ndarray, is_positive: np.ndarray, is_negative: np.ndarray) -> float:
    """Return the highest sharpness at which to measure models, given the starting model's scores.

    A start that ranks nearly every answer first has nearly no loss at its best temperature, and one or two queries
    would decide the comparison. At a higher temperature, every query's lead over its rivals counts, as it does in a
    corpus that is larger than the validation set.
    """
    compute_at = _prepare_losses(start_scores.astype(np.float64), is_positive, is_negative)
    best = _find_best_sharpness(compute_at, MOST_SHARPNESS)
    if compute_at(best).mean() >= _LEAST_START_LOSS:
        return MOST_SHARPNESS
    if compute_at(_LOWEST_LIMIT).mean() <= _LEAST_START_LOSS:
        return _LOWEST_LIMIT
    return optimize.brentq(lambda sharpness: compute_at(sharpness).mean() - _LEAST_START_LOSS, _LOWEST_LIMIT, best)


def _compute_losses(
    scores: np.ndarray, is_positive: np.ndarray, is_negative: np.ndarray, most_sharpness: float
) -> np.ndarray:
    """Return each row's loss, at the sharpness that gives the lowest mean."""
    compute_at = _prepare_losses(scores, is_positive, is_negative)
    return compute_at(_find_best_sharpness(compute_at, most_sharpness))


def _find_best_sharpness(compute_at: Callable[[float], np.ndarray], most_sharpness: float) -> float:
    bounds = np.log([_LEAST_SHARPNESS, most_sharpness])
    return math.exp(optimize.minimize_scalar(lambda value: compute_at(math.exp(value)).mean(), bounds=bounds).x)


def _prepare_losses(
    scores: np.ndarray, is_positive: np.ndarray, is_negative: np.ndarray
) -> Callable[[float], np.ndarray]:
    """Return a function from a sharpness to each row's loss."""
    counts = is_positive | is_negative
    centred = scores - scores.mean(axis=1, where=counts, keepdims=True)
    centred /= centred.std(where=counts) or 1
    chance = is_positive.sum(axis=1) / counts.sum(axis=1)

    def compute_at(sharpness: float) -> np.ndarray:
        probabilities = special.softmax(np.where(counts, centred * sharpness, -np.inf), axis=1)
        found = probabilities.sum(axis=1, where=is_positive)
        return -np.log((1 - _WRONG_SHARE) * found + _WRONG_SHARE * chance)

    return compute_at


def _compute_ndcg(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Among equal scores the negatives come first."""
    order = np.argsort(-np.concatenate([negative_scores, positive_scores]), kind="stable") - len(negative_scores)
    gains = {str(place): 1.0 for place in range(len(positive_scores))}
    return score_ranking([str(place) for place in order[:10]], gains)[NDCG]


def measure_grading(predicted: np.ndarray, grades: np.ndarray) -> Measurement:
    """Measure a model's scores of graded pairs. The mean loss is 1 minus Pearson's correlation."""
    scores = 1 - _split_disagreement(stats.rankdata(predicted), stats.rankdata(grades))
    # This is as far above 0.5, in standard errors of an agreement, as the correlation is above 0 in its own.
    agreement = 0.5 + scores.mean() / math.sqrt(12)
    are_sound = bool(scores.mean() >= _SOUND_CORRELATION)
    return Measurement(_split_disagreement(predicted, grades), scores, float(agreement), are_sound)


def _split_disagreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a number for each pair of values, whose mean is 1 minus the correlation. A constant has none."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return np.ones(len(first))
    return np.square(stats.zscore(first.astype(np.float64)) - stats.zscore(second.astype(np.float64))) / 2
