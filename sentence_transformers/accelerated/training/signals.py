"""Turning SIGTERM and Ctrl-C into a stop between two steps."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..collectives import Team

_ECHO = 3.0  # seconds in which a repeat is taken for the launcher passing the same signal on


class StopRequest:
    def __init__(self, team: Team) -> None:
        self._team = team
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
        """What to exit with, if any rank has had a signal."""
        number = max(each for (each,) in self._team.sync(self._signal))
        return None if not number else KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class Unstoppable:
    """A DataLoader's `worker_init_fn`. Launchers signal a whole process group, and a dead worker would end the run."""

    def __init__(self, users: Any) -> None:
        self._users = users

    def __call__(self, worker: int) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        if self._users is not None:
            self._users(worker)
