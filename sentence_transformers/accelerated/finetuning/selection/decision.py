"""Deciding by the evidence which model to hand back, and saying what may be wrong if that is the starting one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...retrieval.uncertainty import Estimate
from .evidence import Measurement

FEWEST_TO_VALIDATE = 5
_FEWEST_TO_TRUST = 20
_CAUTION = 0.5  # standard errors, by which a gain is lowered before it is compared
# Two-sided p-values.
_MOST_CHANCE_OF_LIKELY_GAIN = 0.2
_MOST_CHANCE_OF_PROVEN_GAIN = 0.01
_MOST_CHANCE_OF_LOSS = 0.1  # for a loss that rules a model out
_LEAST_GAIN = 1e-3  # which is far above rounding
_NEARLY_PERFECT = 0.97


@dataclass(frozen=True)
class Choice:
    """Which model a run has handed back. The names of the fields are keys in its state and its report."""

    share: float  # of the trained weights in their blend with the starting ones; 0 is the starting model
    step: int  # whose weights those are
    last_step: int
    suspicion: str = ""  # why there may have been no gain
    validation: dict[str, object] | None = None  # the figures behind the choice

    @property
    def kept_start(self) -> bool:
        return self.share == 0

    def __str__(self) -> str:
        if self.kept_start:
            return f"The data shows no real gain, so the output is the starting model. {self.suspicion}"
        weights = f"the weights of step {self.step:,} of {self.last_step:,}"
        if self.share == 1:
            return f"Kept {weights}."
        return f"Kept a blend of {self.share:.0%} of {weights} and {1 - self.share:.0%} of the starting model's."


def estimate_gain(start: Measurement, candidate: Measurement) -> Estimate:
    """Return by how much a candidate has lowered the held-out loss."""
    return Estimate.of(start.losses - candidate.losses)


def cautious_gain(start: Measurement, candidate: Measurement) -> float:
    """Return a gain less a part of its uncertainty, which favours the smaller change where the evidence is weak."""
    gain = estimate_gain(start, candidate)
    return gain.mean - _CAUTION * gain.standard_error


def is_clearly_worse(before: Sequence[float] | np.ndarray, after: Sequence[float] | np.ndarray) -> bool:
    change = Estimate.of(np.subtract(after, before))
    return change.mean < 0 and change.p_value < _MOST_CHANCE_OF_LOSS


def choose_share(start: Measurement, candidates: Mapping[float, Measurement]) -> float:
    """Return the share of the best candidate that has a real gain, or 0 for the starting model.

    Training on enough sound pairs seldom harms, so there a likely gain will do. Other data must prove its gain.
    """
    is_trusted = start.are_pairs_sound and start.is_above_random and len(start.losses) >= _FEWEST_TO_TRUST
    gains = {}
    for share, candidate in candidates.items():
        is_likely = is_trusted and estimate_gain(start, candidate).p_value < _MOST_CHANCE_OF_LIKELY_GAIN
        gain = cautious_gain(start, candidate)
        is_real = gain > _LEAST_GAIN and (is_likely or _is_proven(start, candidate))
        if is_real and not is_clearly_worse(start.scores, candidate.scores):
            gains[share] = gain
    if not gains:
        return 0.0
    best_share = max(gains, key=gains.__getitem__)
    best = candidates[best_share]
    if not _is_proven(start, best):
        return best_share
    # Caution favours a small share, which gives up part of a proven gain. So a larger one wins a near tie.
    return max(share for share in gains if cautious_gain(candidates[share], best) <= 0)


def _is_proven(start: Measurement, candidate: Measurement) -> bool:
    return estimate_gain(start, candidate).p_value < _MOST_CHANCE_OF_PROVEN_GAIN and candidate.is_above_random


def suspect_few_pairs(validation_size: int) -> str:
    return (
        f"There are too few pairs: {validation_size} usable validation queries cannot show a gain. Give a few hundred "
        "distinct queries, and check that their answers match them."
    )


def suspect_cause(start: Measurement, was_cut_short: bool) -> str:
    """Say why training may have shown no gain."""
    if len(start.losses) < _FEWEST_TO_TRUST:
        return suspect_few_pairs(len(start.losses))
    if start.is_below_random:
        return "The pairs rank worse than random ones. Their scores or labels may be reversed."
    if not start.is_above_random:
        return (
            "The pairs rank no better than random ones. They may be mismatched: check that no column is shifted or "
            "sorted by itself, and that the right columns are read. If they do match, they are new to this model, "
            "which needs more of them or a higher `learning_rate`."
        )
    if not start.are_pairs_sound:
        return "Many pairs rank poorly. A part of them may be mismatched, or the model may need more of them."
    if start.scores.mean() > _NEARLY_PERFECT:
        return "The model ranks nearly all the pairs first already. Give harder pairs, or hard negatives."
    if was_cut_short:
        return "The time may have been too short. Raise `max_minutes`."
    return "The pairs look sound, but teach the model nothing new. Try more pairs, or a lower `learning_rate`."
