"""What `fine_tune` returns, and how it is put in words."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean

_SHOWN_DIGITS = 4


@dataclass(frozen=True)
class FineTuningResult:
    """Each evaluation query's nDCG@10 before and after training. Results with the same scores are equal."""

    before: list[float]
    after: list[float]

    def __str__(self) -> str:
        before = fmean(self.before)
        after = fmean(self.after)
        change = after - before
        text = f"nDCG@10 before: {before:.4f}, after: {after:.4f} ({change:+.4f}). {_describe_change(before, after)}"
        if 0 < abs(change) < 2 * self._standard_error():
            text += f" With {len(self.before):,} queries, a change this small may be chance."
        return text

    def _standard_error(self) -> float:
        """Return the standard error of the mean change."""
        changes = [after - before for before, after in zip(self.before, self.after)]
        mean = fmean(changes)
        variance = fmean((change - mean) ** 2 for change in changes)
        return math.sqrt(variance / max(1, len(changes) - 1))


def _describe_change(before: float, after: float) -> str:
    shown_before = round(before, _SHOWN_DIGITS)
    shown_after = round(after, _SHOWN_DIGITS)
    if shown_after > shown_before:
        return "The model got better."
    if shown_after == shown_before:
        return "The score did not change."
    return (
        "The model got WORSE: keep the one you had, or try more pairs or a lower `learning_rate` and "
        "`embedding_learning_rate`."
    )
