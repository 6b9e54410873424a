"""Finding out whether all ranks are making the same call, without a collective that could wait for ever."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from ..utils.compat import default_store
from . import launcher

_PREFIX = "sentence_transformers_accelerated"
_WAIT = "SENTENCE_TRANSFORMERS_ACCELERATED_WAIT"
_UNREACHABLE = "the other ranks cannot be reached"
_ABSENT = "ranks made the call in time"
_own_store: dist.Store | None = None
_missed = 0  # how many times in a row some rank did not come to a rendezvous


def patience() -> float:
    """Return how many seconds a rank waits for ranks that it expects."""
    return float(os.environ.get(_WAIT, 20))


def idle_seconds(short_input: bool) -> float:
    """Return how long a call waits for the other ranks before it begins alone: less after each missed rendezvous."""
    if _WAIT in os.environ:
        return patience()
    factor = 0.25**_missed
    return 5 * factor if short_input else max(1.0, patience() * factor)


def launch_store(seconds: float | None = None) -> dist.Store | None:
    """Return the launch's key-value store, or None if the ranks cannot reach each other."""
    global _own_store
    if dist.is_initialized():
        return dist.PrefixStore(_PREFIX, default_store())
    if _own_store is None:
        try:
            store = _connect(timedelta(seconds=max(1.0, patience() if seconds is None else seconds)))
        except (RuntimeError, ValueError, KeyError):
            return None
        store.set_timeout(timedelta(minutes=10))  # the process group may come to share this connection
        # The launcher's store outlives a restart of its ranks.
        _own_store = dist.PrefixStore(f"{_PREFIX}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    return _own_store


def _connect(timeout: timedelta) -> dist.Store:
    if launcher.rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # This rank hosts the store. torch's rendezvous would wait until every other has connected.
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        libuv = os.environ.get("USE_LIBUV", "0" if sys.platform == "win32" else "1") == "1"  # as torch decides
        return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, multi_tenant=True, use_libuv=libuv)
    return next(dist.rendezvous("env://", launcher.rank(), launcher.world_size(), timeout=timeout))[0]


class Rendezvous:
    """This rank's part in a rendezvous, which succeeds if all ranks arrive with the same key.

    One entry holds "<number> <arrivals> <key>". Whoever ends a rendezvous, by arriving last or by giving up, does
    so with one atomic swap and then publishes the outcome, so all ranks that arrived learn the same.
    """

    def __init__(self, key: str) -> None:
        self._outcome: str | None = _UNREACHABLE
        if (store := launch_store(idle_seconds(short_input=False))) is not None:
            self._store = store
            with suppress(RuntimeError):  # the rank that hosted the store has ended
                self._number = self._arrive(key)
                self._outcome = None

    def _swap(self, old: str, new: str) -> bool:
        mine = f"{new} {os.urandom(8).hex()}"  # tells our swap from an equal one by another rank
        return self._store.compare_set("meeting", old, mine).decode() == mine

    def _current(self) -> tuple[str, int, int, str]:
        state = self._store.compare_set("meeting", "", "0 0 - -").decode()
        number, arrivals, common, _ = state.split()
        return state, int(number), int(arrivals), common

    def _arrive(self, key: str) -> int:
        while True:
            state, number, arrivals, common = self._current()
            common = key if arrivals == 0 or common == key else "mixed"
            last = arrivals + 1 == launcher.world_size()
            if self._swap(state, f"{number + 1} 0 -" if last else f"{number} {arrivals + 1} {common}"):
                break
        if last:
            outcome = "together" if common == key else "the ranks passed different texts, options or models"
            self._store.set(f"outcome/{number}", outcome)
        return number

    def is_over(self) -> bool:
        try:
            if self._outcome is None and self._store.check([f"outcome/{self._number}"]):
                self._outcome = self._store.get(f"outcome/{self._number}").decode()
        except RuntimeError:
            self._outcome = _UNREACHABLE
        return self._outcome is not None

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_over() and time.monotonic() < deadline:
            time.sleep(0.002)

    def leave(self) -> str | None:
        """End the rendezvous. Return None on every rank if all arrived with the same key, and otherwise the reason."""
        global _missed
        while not self.is_over():
            with suppress(RuntimeError):
                state, number, arrivals, _ = self._current()
                if number == self._number and self._swap(state, f"{number + 1} 0 -"):
                    self._store.set(f"outcome/{number}", f"only {arrivals} of {launcher.world_size()} {_ABSENT}")
            self.wait(0.002)
        assert self._outcome is not None
        _missed = _missed + 1 if self._outcome.endswith((_ABSENT, _UNREACHABLE)) else 0
        return None if self._outcome == "together" else self._outcome
