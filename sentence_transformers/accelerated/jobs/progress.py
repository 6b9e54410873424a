"""One progress bar for work that the ranks do on their own, however long it takes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tqdm.auto import tqdm

from ..distributed.process_group import ProcessGroup

Advance = Callable[[int], object]  # counts units of work as done

_SECONDS_BETWEEN_EXCHANGES = 0.2
_SECONDS_BEFORE_A_BRIEF_BAR = 2
_WORKING = 0
_DONE = 1
_FAILED = 2


class _AnotherRankFailed(BaseException):
    """Ends this rank's work. It is no `Exception`, so that the work's own handlers let it pass."""


@contextmanager
def progress_bar(
    group: ProcessGroup, show: bool, title: str = "", total: int = 0, unit: str = "", brief: bool = False
) -> Iterator[Advance]:
    """Yield a function that counts work done, and that raises once another rank has failed.

    The block ends on all ranks together. The bar of a `brief` stage appears only if the stage lasts, and makes way
    for the next one.
    """
    is_brief = brief or total == 0
    bar = tqdm(
        desc=title,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        smoothing=0.02,
        delay=_SECONDS_BEFORE_A_BRIEF_BAR if is_brief else 0,
        leave=not is_brief,
        disable=not (show and group.is_main),
    )
    with bar:
        if group.size == 1:
            yield bar.update
        else:
            with _SharedCounter(group, bar).counting() as advance:
                yield advance


class _SharedCounter:
    """Adds up the ranks' counts in a thread, so that no rank waits while it has work, and none times out after."""

    def __init__(self, group: ProcessGroup, bar: tqdm) -> None:
        self._group = group
        self._bar = bar
        self._count = 0
        self._status = _WORKING
        self._has_ended = threading.Event()

    @contextmanager
    def counting(self) -> Iterator[Advance]:
        thread = threading.Thread(target=self._exchange_counts, daemon=True, name="progress")
        thread.start()
        try:
            with suppress(_AnotherRankFailed):
                yield self._advance
            self._status = _DONE
        except BaseException:
            self._status = _FAILED
            raise
        finally:
            thread.join()
        self._group.sync()  # raises the other rank's error

    def _advance(self, step: int) -> None:
        self._count += step
        if self._has_ended.is_set():
            raise _AnotherRankFailed

    def _exchange_counts(self) -> None:
        with suppress(RuntimeError):  # a rank has died, which the next exchange reports
            while not self._has_ended.wait(_SECONDS_BETWEEN_EXCHANGES):
                reports = self._group.sync(self._count, self._status)
                total = sum(count for count, _ in reports)
                statuses = {status for _, status in reports}
                self._bar.update(total - self._bar.n)
                if _FAILED in statuses or _WORKING not in statuses:
                    break
        self._has_ended.set()
