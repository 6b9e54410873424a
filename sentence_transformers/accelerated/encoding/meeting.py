"""Finding out whether all ranks are making the same call, without a collective that could wait for ever."""

from __future__ import annotations

import os
import time
from datetime import timedelta

import torch.distributed as dist

from .. import launcher
from ..upstream import default_store

_PREFIX = "sentence_transformers_accelerated"
_own_store: dist.Store | None = None


def patience() -> float:
    """How many seconds a rank waits for the others."""
    return float(os.environ.get("SENTENCE_TRANSFORMERS_ACCELERATED_WAIT", 20))


def launch_store() -> dist.Store | None:
    """The launch's key-value store, or None if the ranks cannot reach each other."""
    global _own_store
    if dist.is_initialized():
        return dist.PrefixStore(_PREFIX, default_store())
    if _own_store is None:
        try:
            timeout = timedelta(seconds=max(1.0, patience()))
            store, _, _ = next(dist.rendezvous("env://", launcher.rank(), launcher.world_size(), timeout=timeout))
        except (RuntimeError, ValueError):
            return None
        store.set_timeout(timedelta(minutes=10))  # the process group may come to share this connection
        # The launcher's store outlives a restart of its ranks.
        _own_store = dist.PrefixStore(f"{_PREFIX}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    return _own_store


def meet(store: dist.Store, ranks: int, key: str) -> str | None:
    """Returns None on every rank if all came in time with the same key, and otherwise why they did not.

    One entry holds "<meeting> <arrivals> <key>". Whoever ends a meeting, by arriving last or by giving up, does
    so with one atomic swap and then publishes the outcome, so all who came learn the same.
    """

    def swap(old: str, new: str) -> bool:
        mine = f"{new} {os.urandom(8).hex()}"  # tells our swap from an equal one by another rank
        return store.compare_set("meeting", old, mine).decode() == mine

    def current() -> tuple[str, int, int, str]:
        state = store.compare_set("meeting", "", "0 0 - -").decode()
        number, arrivals, common, _ = state.split()
        return state, int(number), int(arrivals), common

    while True:
        state, number, arrivals, common = current()
        common = key if arrivals == 0 or common == key else "mixed"
        last = arrivals + 1 == ranks
        if swap(state, f"{number + 1} 0 -" if last else f"{number} {arrivals + 1} {common}"):
            break
    outcome = f"outcome/{number}"
    if last:
        store.set(outcome, "together" if common == key else "the ranks passed different texts, options or models")
    deadline = time.monotonic() + patience()
    while not store.check([outcome]):
        if time.monotonic() > deadline:
            state, now, arrivals, _ = current()
            if now == number and swap(state, f"{number + 1} 0 -"):
                store.set(outcome, f"only {arrivals} of {ranks} ranks made the call within {patience():g} s")
        time.sleep(0.002)
    reason = store.get(outcome).decode()
    return None if reason == "together" else reason
