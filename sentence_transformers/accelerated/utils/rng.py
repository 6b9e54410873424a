"""Random streams that do not depend on the number of processes, and that a checkpoint can restore.

Loaders draw from streams of their own, so dropout, which draws more on fewer ranks, cannot change the data.
Everything else is seeded anew for each batch.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import numpy as np
import torch

from ..digests import item_id


class RandomState(TypedDict):
    """The state of Python's, NumPy's and torch's CPU generators, in types that load without unpickling."""

    python: tuple[Any, ...]
    numpy: tuple[Any, ...]
    torch: torch.Tensor


def capture_state() -> RandomState:
    """Return the state of the global generators."""
    numpy_state: Any = np.random.get_state()
    kind, keys, *rest = numpy_state
    return {"python": random.getstate(), "numpy": (kind, keys.tolist(), *rest), "torch": torch.get_rng_state()}


def restore_state(state: RandomState) -> None:
    """Put the global generators in a captured state."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])


class RandomStream:
    """A private random state, which the global generators use while the stream is `active`."""

    def __init__(self, state: RandomState) -> None:
        self.state = state

    @classmethod
    def seeded(cls, *key: object) -> RandomStream:
        """Return a stream whose draws follow from the key alone."""
        stream = cls(capture_state())
        with stream.active():
            seed_batch(torch.device("cpu"), 0, *key)
        return stream

    @contextmanager
    def active(self) -> Iterator[None]:
        """Have the global generators draw from this stream for the length of a block."""
        outside = capture_state()
        restore_state(self.state)
        try:
            yield
        finally:
            self.state = capture_state()
            restore_state(outside)


def draw_seed() -> int:
    """Draw a seed that follows from `torch.manual_seed`, without advancing torch's generator."""
    with RandomStream(capture_state()).active():
        return int(torch.randint(1 << 62, (), device="cpu"))


def seed_batch(device: torch.device, rank: int, *key: object) -> None:
    """Seed torch per rank, for dropout. Seed Python and NumPy alike on all ranks, for losses that sample."""
    shared_seed = item_id(repr(key))
    random.seed(shared_seed)
    np.random.seed(shared_seed % 2**32)
    seed_torch(device, rank, *key)


def seed_torch(device: torch.device, rank: int, *key: object) -> None:
    """Seed torch's generators for the CPU and for the device, differently on each rank."""
    seed = item_id(repr((key, rank)))
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def reseeding_afterwards() -> Iterator[None]:
    """Reseed each global generator after the block from its state before the block, whatever the block has drawn."""
    before = capture_state()
    try:
        yield
    finally:
        restore_state(before)
        random.seed(random.getrandbits(64))
        np.random.seed(np.random.randint(2**31 - 1))
        torch.manual_seed(draw_seed())
