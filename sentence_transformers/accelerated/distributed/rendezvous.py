"""Finding out whether all ranks are making the same call, without a collective that could wait for ever."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from ..utils.compat.distributed import default_store
from . import launcher

_PREFIX = "sentence_transformers_accelerated"
_WAIT_VARIABLE = "SENTENCE_TRANSFORMERS_ACCELERATED_WAIT"
_UNREACHABLE = "the other ranks cannot be reached"
_ABSENT = "ranks made the call in time"
_TOGETHER = "together"
_own_store: dist.Store | None = None
_missed_in_a_row = 0  # rendezvous to which some rank did not come


def wait_seconds() -> float:
    """Return how many seconds a rank waits for ranks that it expects."""
    return float(os.environ.get(_WAIT_VARIABLE, 20))


def idle_seconds(short_input: bool) -> float:
    """Return how long a call waits for the other ranks before it begins alone: less after each missed rendezvous."""
    if _WAIT_VARIABLE in os.environ:
        return wait_seconds()
    factor = 0.25**_missed_in_a_row
    return 5 * factor if short_input else max(1.0, wait_seconds() * factor)


def launch_store(seconds: float | None = None) -> dist.Store | None:
    """Return the launch's key-value store, or None if the ranks cannot reach each other."""
    global _own_store
    if dist.is_initialized():
        return dist.PrefixStore(_PREFIX, default_store())
    if _own_store is None:
        try:
            timeout = wait_seconds() if seconds is None else seconds
            store = _connect(timedelta(seconds=max(1.0, timeout)))
        except (RuntimeError, ValueError, KeyError):
            return None
        store.set_timeout(timedelta(minutes=10))  # the process group may come to share this connection
        # The launcher's store outlives a restart of its ranks.
        _own_store = dist.PrefixStore(f"{_PREFIX}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    return _own_store


def _connect(timeout: timedelta) -> dist.Store:
    if launcher.rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # This rank hosts the store. torch's rendezvous would wait until every other has connected.
        address = os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
        libuv = os.environ.get("USE_LIBUV", "0" if sys.platform == "win32" else "1") == "1"  # as torch decides
        return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, multi_tenant=True, use_libuv=libuv)
    return launcher.connect_to_store(launcher.rank(), launcher.world_size(), timeout)


class _Meeting(NamedTuple):
    """The state of the rendezvous that is open, which one entry of the store holds."""

    number: int
    arrivals: int = 0
    key: str = "-"  # that of all who have arrived, or "mixed"


class Rendezvous:
    """This rank's part in a rendezvous, which succeeds if all ranks arrive with the same key.

    Whoever ends a rendezvous, by arriving last or by giving up, opens the next with one atomic swap and then
    publishes the outcome, so all ranks that arrived learn the same.
    """

    def __init__(self, key: str) -> None:
        self._outcome: str | None = _UNREACHABLE
        store = launch_store(idle_seconds(short_input=False))
        if store is not None:
            self._store = store
            with suppress(RuntimeError):  # the rank that hosted the store has ended
                self._number = self._arrive(key)
                self._outcome = None

    def _read(self) -> tuple[str, _Meeting]:
        """Return the store's entry, and the state that it holds. The first read creates the entry."""
        entry = self._store.compare_set("meeting", "", "0 0 - -").decode()
        number, arrivals, key, _nonce = entry.split()
        return entry, _Meeting(int(number), int(arrivals), key)

    def _swap(self, old_entry: str, meeting: _Meeting) -> bool:
        """Store a new state unless another rank has changed the entry, and return whether that worked."""
        nonce = os.urandom(8).hex()  # tells our swap from an equal one by another rank
        entry = f"{meeting.number} {meeting.arrivals} {meeting.key} {nonce}"
        return self._store.compare_set("meeting", old_entry, entry).decode() == entry

    def _arrive(self, key: str) -> int:
        """Count this rank in, and return the number of its rendezvous."""
        while True:
            entry, meeting = self._read()
            common_key = key if meeting.arrivals == 0 or meeting.key == key else "mixed"
            arrivals = meeting.arrivals + 1
            if arrivals != launcher.world_size():
                if self._swap(entry, _Meeting(meeting.number, arrivals, common_key)):
                    return meeting.number
            elif self._swap(entry, _Meeting(meeting.number + 1)):
                outcome = _TOGETHER if common_key == key else "the ranks passed different texts, options or models"
                self._store.set(f"outcome/{meeting.number}", outcome)
                return meeting.number

    def is_over(self) -> bool:
        """Whether the outcome is known. This does not wait."""
        try:
            if self._outcome is None and self._store.check([f"outcome/{self._number}"]):
                self._outcome = self._store.get(f"outcome/{self._number}").decode()
        except RuntimeError:
            self._outcome = _UNREACHABLE
        return self._outcome is not None

    def wait(self, seconds: float) -> None:
        """Wait for the outcome, for so many seconds at most."""
        deadline = time.monotonic() + seconds
        while not self.is_over() and time.monotonic() < deadline:
            time.sleep(0.002)

    def leave(self) -> str | None:
        """End the rendezvous. Return None on every rank if all arrived with the same key, and otherwise the reason."""
        global _missed_in_a_row
        while not self.is_over():
            with suppress(RuntimeError):
                entry, meeting = self._read()
                if meeting.number == self._number and self._swap(entry, _Meeting(meeting.number + 1)):
                    outcome = f"only {meeting.arrivals} of {launcher.world_size()} {_ABSENT}"
                    self._store.set(f"outcome/{meeting.number}", outcome)
            self.wait(0.002)
        assert self._outcome is not None
        _missed_in_a_row = _missed_in_a_row + 1 if self._outcome.endswith((_ABSENT, _UNREACHABLE)) else 0
        return None if self._outcome == _TOGETHER else self._outcome
