"""Falling back to stock's code when a faster path fails."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary

from ..utils.checks import is_out_of_memory
from ..utils.logging import logger

T = TypeVar("T")
FASTER_PATH = "The faster path"
_MOST_FAILURES = 3  # in a row, after which a model no longer tries the faster way


@dataclass
class _Failures:
    """How one faster path has failed for one model."""

    in_a_row: int = 0
    last_problem: str = ""


_failures: WeakKeyDictionary[object, dict[str, _Failures]] = WeakKeyDictionary()


def run_or_fall_back(model: object, name: str, fast: Callable[[], T], stock: Callable[[], T]) -> T:
    """Return `fast()` or, if that fails, `stock()`, with one warning for each model.

    An error that stock raises too is the caller's own. It is raised as stock raises it, and brings no warning.
    """
    if lasting_failure(model, name):
        return stock()
    try:
        result = fast()
    except Exception as error:
        logger.debug(f"{name} failed.", exc_info=True)
        problem = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        may_last = not is_out_of_memory(error)
    else:
        failures = _failures_of(model, name)
        if failures is not None:
            failures.in_a_row = 0
        return result
    # Outside the `except` block, whose traceback still holds the failed pass's tensors.
    result = stock()
    note_failure(model, name, problem, may_last)
    return result


def note_failure(model: object, name: str, problem: str, may_last: bool) -> None:
    """Record that a faster path has failed, and warn if that is its first failure for this model."""
    first_record = _Failures()
    failures = _failures.setdefault(model, {}).setdefault(name, first_record)
    failures.last_problem = problem
    if may_last:
        failures.in_a_row += 1
    if failures is first_record:
        logger.warning(f"{name} failed, so stock's way is taken, which gives the same result: %s", problem)


def lasting_failure(model: object, name: str) -> str | None:
    """Return the error for which the model no longer tries the faster way, if there is one."""
    failures = _failures_of(model, name)
    if failures is not None and failures.in_a_row >= _MOST_FAILURES:
        return failures.last_problem
    return None


def _failures_of(model: object, name: str) -> _Failures | None:
    return _failures.get(model, {}).get(name)
