"""Fitting a run into a time, by lowering its number of steps."""

from __future__ import annotations

import time

from ..data.scheduler import MultiTaskScheduler
from ..distributed.process_group import ProcessGroup


class TimeLimit:
    """Keeps the scheduler's last step at the last one that fits, so that the learning rate decays in time."""

    def __init__(self, minutes: float | None, group: ProcessGroup) -> None:
        self._deadline = None if minutes is None else time.monotonic() + 60 * minutes
        self._group = group
        self._first_step: tuple[int, float] | None = None  # its number, and when it ended

    def follow(self, scheduler: MultiTaskScheduler) -> None:
        """Estimate the last step anew. All ranks call this after each step, and go by the main process's clock."""
        if self._deadline is None:
            return
        steps_left = self._count_steps_left(scheduler, self._deadline)
        (agreed_steps,), *_ = self._group.sync(steps_left)
        scheduler.step_limit = scheduler.step + agreed_steps

    def _count_steps_left(self, scheduler: MultiTaskScheduler, deadline: float) -> int:
        now = time.monotonic()
        if now >= deadline:
            return 0
        if self._first_step is None:  # which compiles kernels and allocates memory, and so says little about the others
            self._first_step = (scheduler.step, now)
            return scheduler.total_steps
        first_step, first_end = self._first_step
        seconds_a_step = max(now - first_end, 1e-6) / (scheduler.step - first_step)
        return min(int((deadline - now) / seconds_a_step), scheduler.total_steps)
