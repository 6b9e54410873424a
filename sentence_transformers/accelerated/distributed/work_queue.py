"""The ranks that write one embedding file.

They never wait for each other to arrive. The first to come leads: it holds the lock, and opens and finishes the
file. Each rank takes the next window that no other has taken, so a late, slow or absent rank only does less.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from ..utils.hashing import digest_items

_SILENCE = 60.0  # seconds without a sign of life after which a rank counts as lost


class WorkQueue:
    """Without a store, this process is the whole crew."""

    def __init__(self, store: dist.Store | None, path: Path) -> None:
        self._name = os.urandom(8).hex()
        self._place = dist.PrefixStore(
            f"file/{digest_items([str(path)])}", dist.HashStore() if store is None else store
        )
        self.token = self._place.compare_set("leader", "", self._name).decode()
        while self.token == "nobody":
            self.token = self._place.compare_set("leader", "nobody", self._name).decode()
        self.leads = self.token == self._name
        self._job = dist.PrefixStore(self.token, self._place)
        self._others: dict[int, str] = {}  # who has taken each window that this rank has not

    @contextmanager
    def working(self) -> Iterator[None]:
        stop = threading.Event()
        pulse = threading.Thread(target=self._beat, args=(stop,), daemon=True)
        pulse.start()
        self._job.add("present", 1)
        try:
            yield
        except BaseException as error:
            with suppress(RuntimeError):  # the store may be what failed
                self._disband()
                self._job.compare_set("failure", "", f"{type(error).__name__}: {error}")
            raise
        finally:
            stop.set()
            pulse.join()
            with suppress(RuntimeError):
                self._job.add("present", -1)

    def _disband(self) -> None:
        """Comes before the outcome is announced, so that a rank's next call cannot join the job that has ended."""
        if self.leads:
            self._place.compare_set("leader", self._name, "nobody")

    def conclude(self) -> None:
        """The leader's machine may host the store, so the leader stays while others need it."""
        self._disband()
        self.announce("finished")
        deadline = time.monotonic() + _SILENCE
        while self._job.add("present", 0) > 1 and time.monotonic() < deadline:
            time.sleep(0.02)

    def _beat(self, stop: threading.Event) -> None:
        with suppress(RuntimeError):
            while not stop.wait(1.0):
                self._job.add(f"pulse/{self._name}", 1)

    def check(self) -> None:
        if self._job.check(["failure"]):
            raise RuntimeError(f"Another rank failed: {self._job.get('failure').decode()}")

    def announce(self, event: str) -> None:
        self._job.set(event, "yes")

    def has_happened(self, event: str) -> bool:
        return self._job.check([event])

    def wait_for(self, event: str, owner: str | None = None) -> None:
        """Wait as long as the rank that owes the event, by default the leader, lives."""
        pulse, since = -1, 0.0
        while not self.has_happened(event):
            self.check()
            if (now := self._job.add(f"pulse/{owner or self.token}", 0)) != pulse:
                pulse, since = now, time.monotonic()
            elif time.monotonic() - since > _SILENCE:
                raise RuntimeError(f"A rank has been silent for {_SILENCE:g} s. The same call resumes the file.")
            time.sleep(0.02)

    def take(self, index: int, digest: str) -> bool:
        """Whether window `index` is this rank's to encode. All ranks must find the same texts in it."""
        self.check()
        owner, theirs = self._job.compare_set(f"window/{index}", "", f"{self._name} {digest}").decode().split()
        if theirs != digest:
            raise ValueError("The ranks passed different input texts for one output_path.")
        if owner != self._name:
            self._others[index] = owner
        return owner == self._name

    def wait_for_windows(self, count: int) -> None:
        for index, owner in self._others.items():
            if index < count:
                self.wait_for(f"written/{index}", owner)
