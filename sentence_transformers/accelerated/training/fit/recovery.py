"""Recovering from trouble: rolling back after a loss spike, and stopping between steps on a signal."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from types import FrameType
from typing import TypedDict

from ...distributed.process_group import ProcessGroup
from ...utils.logging import logger
from ..backends.base import Backend, WeightCopies
from .arguments import FitArguments

_Means = list[float | None]  # each objective's mean loss over a window; None until it has had a step
_LEAST_SHARE_OF_LAST_WINDOW = 0.25
_ECHO_SECONDS = 3.0  # in which a repeat is taken for the launcher passing the same signal on


class RollbackState(TypedDict):
    count: int
    window: list[list[float]]
    means: list[_Means]
    steps: dict[str, int]


class Rollback:
    """Rolls the weights back when an objective's mean loss over a window spikes above the last good window's.

    Bad rows at the very end of a window hardly move its mean. So weights count as good only once the window after
    them has been good too, and until then they are the candidate.
    """

    def __init__(self, backend: Backend, titles: list[str], args: FitArguments) -> None:
        self._backend = backend
        self._titles = titles
        self._args = args
        self._count = 0
        self._window: list[list[float]] = [[] for _ in titles]  # each objective's losses
        self._good_means: _Means = [None] * len(titles)
        self._means_before = self._good_means  # of the window that led to the good weights
        self._steps = {"good": 0, "candidate": 0}
        self.copies: dict[str, WeightCopies] = {}  # under the same two keys

    def start(self, step: int) -> None:
        """Take the present weights as the good ones, unless a checkpoint has brought its own."""
        if not self._args.rollback_on_spike:
            return
        has_copies = self._backend.group.broadcast_object(lambda: bool(self.copies))
        if not has_copies:
            weights = self._backend.copy_weights()
            self._steps = {"good": step, "candidate": step}
            self.copies = {"good": weights, "candidate": weights}

    def add_unfrozen_weights(self) -> None:
        """Add the weights that are about to get their first update to the rollback copies."""
        if self._args.rollback_on_spike:
            present = self._backend.copy_weights()
            self.copies = {key: {**present, **copies} for key, copies in self.copies.items()}

    def observe(self, objective: int, loss: float, step: int, last: bool) -> None:
        """Note a step's loss. At the end of a window, either roll back or accept the weights."""
        ratio = self._args.rollback_on_spike
        if not ratio:
            return
        if math.isfinite(loss):
            self._window[objective].append(loss)
        if not self._is_window_full(last):
            return
        means = [fmean(losses) if losses else good for losses, good in zip(self._window, self._good_means)]
        self._window = [[] for _ in self._window]
        for title, mean, good in zip(self._titles, means, self._good_means):
            if good and mean is not None and mean > good + (ratio - 1) * abs(good):
                self._go_back(f"At step {step} the mean loss of {title} rose from {good:.4g} to {mean:.4g}")
                return
        self._accept_candidate(means, step)

    def _is_window_full(self, last: bool) -> bool:
        needed: float = self._args.rollback_window * len(self._window)
        if last:
            needed *= _LEAST_SHARE_OF_LAST_WINDOW
        return sum(len(losses) for losses in self._window) >= needed

    def _accept_candidate(self, means: _Means, step: int) -> None:
        self._means_before = self._good_means
        self._good_means = means
        self._steps = {"good": self._steps["candidate"], "candidate": step}
        self.copies["good"] = self.copies.get("candidate", {})
        self.copies["candidate"] = self._backend.copy_weights()

    def _go_back(self, cause: str) -> None:
        self._count += 1
        good_weights = self.copies.get("good", {})
        self._backend.load_weights(good_weights)
        self._backend.reset_optimizer_state()
        # The restored weights are older than the last good window, and must not be held to its lower loss.
        self._good_means = [
            good if good is None or before is None else max(good, before)
            for good, before in zip(self._good_means, self._means_before)
        ]
        self._means_before = self._good_means
        self._steps["candidate"] = self._steps["good"]
        self.copies["candidate"] = good_weights
        if self._backend.group.is_main:
            logger.warning(f"{cause}. Rollback {self._count}: going on from the weights of step {self._steps['good']}.")

    def abort_reason(self, step: int) -> Exception | None:
        """Return the error to stop with, if there have been too many rollbacks."""
        if self._count <= self._args.max_rollbacks:
            return None
        return RuntimeError(
            f"Stopping at step {step}: the loss spiked more than max_rollbacks={self._args.max_rollbacks} times. "
            "The model holds the last good weights. Check the data and the learning rate, or raise rollback_window."
        )

    def state_dict(self) -> RollbackState:
        means = [self._means_before, self._good_means]
        return RollbackState(count=self._count, window=self._window, means=means, steps=self._steps)

    def load_state_dict(self, state: RollbackState) -> None:
        self._count = state["count"]
        self._window = state["window"]
        self._means_before, self._good_means = state["means"]
        self._steps = state["steps"]


class StopRequest:
    """Notes SIGTERM and SIGINT, so that all ranks can stop together between two steps."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._signal = 0
        self._signalled_at = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the signals during the block. Python allows that only in the main thread."""
        earlier_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                earlier_handlers[number] = signal.signal(number, self._on_signal)
        try:
            yield
        finally:
            for number, handler in earlier_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._signal:
            self._signal = number
            self._signalled_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def agree_on_exit(self) -> BaseException | None:
        """Return the exception to exit with, if any rank has had a signal."""
        number = max(theirs for (theirs,) in self._group.sync(self._signal))
        if not number:
            return None
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
