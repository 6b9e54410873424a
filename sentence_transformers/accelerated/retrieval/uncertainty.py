"""The mean of per-query scores, and how far chance could have moved it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Estimate(NamedTuple):
    """A mean with its standard error. For a change between two models, give it each query's difference."""

    mean: float
    standard_error: float  # 0 for a single value
    size: int

    @classmethod
    def of(cls, values: ArrayLike) -> Estimate:
        numbers = np.asarray(values, np.float64)
        error = numbers.std(ddof=1) / np.sqrt(len(numbers)) if len(numbers) > 1 else 0.0
        return cls(float(numbers.mean()), float(error), len(numbers))

    @property
    def p_value(self) -> float:
        """How likely a mean so far from 0 is by chance, in either direction, by Student's t-test."""
        if self.size < 2 or self.mean == 0:
            return 1.0
        if self.standard_error == 0:
            return 0.0
        return float(2 * stats.t.sf(abs(self.mean) / self.standard_error, self.size - 1))
