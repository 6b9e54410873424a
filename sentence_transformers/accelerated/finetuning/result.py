"""What `fine_tune` returns, and how it is put in words."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from ..retrieval.uncertainty import Estimate
from .selection.decision import Choice

_SHOWN_DIGITS = 4


@dataclass(frozen=True)
class FineTuningResult:
    """The test scores of the starting model and of the one that was saved. Results with the same scores are equal.

    Attributes:
        before: Each test query's nDCG@10. For graded pairs, each one's part in Spearman's correlation.
        after: The same for the saved model.
        metric: "nDCG@10" or "Spearman", which is the mean of those.
        by_size: The results of vectors that are cut to each smaller Matryoshka size.
        choice: Which step and which blend were kept, and why. A run that an earlier release finished has None.
    """

    before: list[float]
    after: list[float]
    metric: str = "nDCG@10"
    by_size: dict[int, FineTuningResult] = field(default_factory=dict)
    choice: Choice | None = field(default=None, compare=False)

    @property
    def kept_start(self) -> bool:
        """Whether the data showed no real gain, so that the saved model is the starting one."""
        return self.choice is not None and self.choice.kept_start

    @property
    def change(self) -> Estimate:
        return Estimate.of(np.subtract(self.after, self.before))

    def __str__(self) -> str:
        before = fmean(self.before)
        after = fmean(self.after)
        scores = f"{self.metric} before: {before:.4f}, after: {after:.4f} ({after - before:+.4f})."
        if self.kept_start:
            return f"{scores} {self.choice}"
        text = f"{scores} {_describe_change(before, after)}"
        if 0 < abs(self.change.mean) < 2 * self.change.standard_error:
            unit = "pairs" if self.metric == "Spearman" else "queries"
            text += f" With {len(self.before):,} {unit}, a change this small may be chance."
        return text

    def list_cells(self) -> list[list[str]]:
        """Return the rows of a table of the scores, each with its standard error."""
        cells = [[self.metric, "Before", "After", "Change"]]
        results = {"All dimensions" if self.by_size else "Test set": self}
        results.update({f"{size} dimensions": result for size, result in self.by_size.items()})
        for title, result in results.items():
            before, after, change = Estimate.of(result.before), Estimate.of(result.after), result.change
            cells.append(
                [
                    title,
                    f"{before.mean:.4f} +/- {before.standard_error:.4f}",
                    f"{after.mean:.4f} +/- {after.standard_error:.4f}",
                    f"{change.mean:+.4f} +/- {change.standard_error:.4f}",
                ]
            )
        return cells

    def format_table(self) -> str:
        cells = self.list_cells()
        widths = [max(map(len, column)) for column in zip(*cells)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _describe_change(before: float, after: float) -> str:
    shown_before = round(before, _SHOWN_DIGITS)
    shown_after = round(after, _SHOWN_DIGITS)
    if shown_after > shown_before:
        return "The model got better."
    if shown_after == shown_before:
        return "The score did not change."
    return "The score got WORSE."
