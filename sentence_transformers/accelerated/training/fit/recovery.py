"""Recovering from trouble: rolling back after a loss spike, and stopping between steps on a signal."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from torch import Tensor

from ...distributed.process_group import ProcessGroup
from ...utils.logging import logger
from ..backends.base import Backend
from .arguments import FitArguments

_ECHO = 3.0  # seconds in which a repeat is taken for the launcher passing the same signal on


class Rollback:
    """Rolls the weights back when an objective's mean loss over a window spikes above the last good window's.

    Bad rows at the very end of a window hardly move its mean. So weights count as good only once the window after
    them has been good too, and until then they are the candidate.
    """

    def __init__(self, backend: Backend, titles: list[str], args: FitArguments) -> None:
        self._backend, self._titles, self._args = backend, titles, args
        self.count = 0
        self._window: list[list[float]] = [[] for _ in titles]
        self._good_means: list[float | None] = [None] * len(titles)
        self._means_before = self._good_means  # of the window that led to the good weights
        self._steps = {"good": 0, "candidate": 0}
        self.copies: dict[str, dict[str, Tensor]] = {}  # filled on the main process only

    def start(self, step: int) -> None:
        if self._args.rollback_on_spike and not self._backend.group.broadcast_object(lambda: bool(self.copies)):
            self._steps = dict.fromkeys(self._steps, step)
            self.copies.update(dict.fromkeys(self._steps, self._backend.copy_of_weights()))

    def add_unfrozen_weights(self) -> None:
        """Add the weights that are about to get their first update to the rollback copies."""
        if self._args.rollback_on_spike:
            now = self._backend.copy_of_weights()
            self.copies.update({key: now | copies for key, copies in self.copies.items()})

    def observe(self, objective: int, loss: float, step: int, last: bool) -> None:
        ratio, size = self._args.rollback_on_spike, self._args.rollback_window
        if not ratio:
            return
        if math.isfinite(loss):
            self._window[objective].append(loss)
        if sum(map(len, self._window)) < size * len(self._window) * (0.25 if last else 1):
            return
        means = [fmean(losses) if losses else good for losses, good in zip(self._window, self._good_means)]
        self._window = [[] for _ in self._window]
        for title, mean, good in zip(self._titles, means, self._good_means):
            if good and mean is not None and mean > good + (ratio - 1) * abs(good):
                self._go_back(f"At step {step} the mean loss of {title} rose from {good:.4g} to {mean:.4g}")
                return
        self._means_before, self._good_means = self._good_means, means
        self._steps = {"good": self._steps["candidate"], "candidate": step}
        self.copies["good"] = self.copies.get("candidate", {})
        self.copies["candidate"] = self._backend.copy_of_weights()

    def _go_back(self, cause: str) -> None:
        self.count += 1
        self._backend.load_weights(self.copies.get("good", {}))
        self._backend.reset_optimizer_state()
        # The restored weights are older than the last good window, and must not be held to its lower loss.
        self._good_means = self._means_before = [
            good if good is None or before is None else max(good, before)
            for good, before in zip(self._good_means, self._means_before)
        ]
        self._steps["candidate"], self.copies["candidate"] = self._steps["good"], self.copies.get("good", {})
        if self._backend.group.is_main:
            logger.warning(f"{cause}. Rollback {self.count}: going on from the weights of step {self._steps['good']}.")

    def abort_reason(self, step: int) -> Exception | None:
        if self.count <= self._args.max_rollbacks:
            return None
        return RuntimeError(
            f"Stopping at step {step}: the loss spiked more than max_rollbacks={self._args.max_rollbacks} times. "
            "The model holds the last good weights. Check the data and the learning rate, or raise rollback_window."
        )

    def state_dict(self) -> dict[str, Any]:
        means = [self._means_before, self._good_means]
        return {"count": self.count, "window": self._window, "means": means, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self._window = state["count"], state["window"]
        (self._means_before, self._good_means), self._steps = state["means"], state["steps"]


class StopRequest:
    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._signal, self._since = 0, 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        on_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT) if on_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: Any) -> None:
        if not self._signal:
            self._signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO:
            raise KeyboardInterrupt

    def agreed(self) -> BaseException | None:
        """Return the exception to exit with, if any rank has had a signal."""
        number = max(each for (each,) in self._group.sync(self._signal))
        if not number:
            return None
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
