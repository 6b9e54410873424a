"""A work queue for the ranks that write one embedding file.

Ranks never wait for each other to arrive. The first is the leader: it holds the lock, and opens and finishes the
file. Each rank takes the next unclaimed window, so a late, slow or absent rank only does less of the work.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from ..digests import digest_items
from .local_store import LocalStore

_SILENCE = 60.0  # seconds without a sign of life after which a rank counts as lost


class WorkQueue:
    """Hands out the windows of one file to the ranks. Without a store, this process does all the work."""

    def __init__(self, store: dist.Store | None, path: Path) -> None:
        self._name = os.urandom(8).hex()
        file_store = None if store is None else dist.PrefixStore(f"file/{digest_items([str(path)])}", store)
        self._store: dist.Store | LocalStore = LocalStore() if file_store is None else file_store
        self.token = self._elect_leader()  # the leader's name, which tells this job from others on the same file
        self.leads = self.token == self._name
        self._job: dist.Store | LocalStore = (
            LocalStore() if file_store is None else dist.PrefixStore(self.token, file_store)
        )
        self._others: dict[int, str] = {}  # who has taken each window that this rank has not

    def _elect_leader(self) -> str:
        """Take the lead if no rank has it, and return the leader's name."""
        leader = self._store.compare_set("leader", "", self._name).decode()
        while leader == "nobody":
            leader = self._store.compare_set("leader", "nobody", self._name).decode()
        return leader

    @contextmanager
    def working(self) -> Iterator[None]:
        """Keep up this rank's heartbeat during the block, and tell the other ranks if the block fails."""
        stop = threading.Event()
        pulse = threading.Thread(target=self._heartbeat, args=(stop,), daemon=True)
        pulse.start()
        self._job.add("present", 1)
        try:
            yield
        except BaseException as error:
            with suppress(RuntimeError):  # the store may be what failed
                self._resign()
                self._job.compare_set("failure", "", f"{type(error).__name__}: {error}")
            raise
        finally:
            stop.set()
            pulse.join()
            with suppress(RuntimeError):
                self._job.add("present", -1)

    def _resign(self) -> None:
        """Give up the lead. Call this before announcing the outcome, so that no rank's next call joins this job."""
        if self.leads:
            self._store.compare_set("leader", self._name, "nobody")

    def conclude(self) -> None:
        """Announce that the job is finished, and wait for the other ranks: the leader's machine may host the store."""
        self._resign()
        self.announce("finished")
        deadline = time.monotonic() + _SILENCE
        while self._job.add("present", 0) > 1 and time.monotonic() < deadline:
            time.sleep(0.02)

    def _heartbeat(self, stop: threading.Event) -> None:
        with suppress(RuntimeError):
            while not stop.wait(1.0):
                self._job.add(f"pulse/{self._name}", 1)

    def check(self) -> None:
        """Raise an error if another rank has failed."""
        if self._job.check(["failure"]):
            raise RuntimeError(f"Another rank failed: {self._job.get('failure').decode()}")

    def announce(self, event: str) -> None:
        self._job.set(event, "yes")

    def wait_for(self, event: str, owner: str | None = None) -> None:
        """Wait for an event, as long as its `owner`, by default the leader, keeps up its heartbeat."""
        last_pulse = -1
        last_heard = 0.0
        while not self._job.check([event]):
            self.check()
            pulse = self._job.add(f"pulse/{owner or self.token}", 0)
            if pulse != last_pulse:
                last_pulse = pulse
                last_heard = time.monotonic()
            elif time.monotonic() - last_heard > _SILENCE:
                raise RuntimeError(f"A rank has been silent for {_SILENCE:g} s. The same call resumes the file.")
            time.sleep(0.02)

    def take(self, index: int, digest: str) -> bool:
        """Try to claim window `index`, and return whether this rank got it. All ranks must pass the same `digest`."""
        self.check()
        claim = self._job.compare_set(f"window/{index}", "", f"{self._name} {digest}").decode()
        owner, owners_digest = claim.split()
        if owners_digest != digest:
            raise ValueError("The ranks passed different input texts for one output_path.")
        if owner != self._name:
            self._others[index] = owner
        return owner == self._name

    def wait_for_windows(self, count: int) -> None:
        """Wait until the other ranks have written those of the first `count` windows that they took."""
        for index, owner in self._others.items():
            if index < count:
                self.wait_for(f"written/{index}", owner)
