"""Counting what a block asks of the GPU, on CUDA or on the stand-in."""

import collections
import contextlib
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import standin
from .devices import GPU
from .models import VOCABULARY


@contextlib.contextmanager
def _waits():
    if GPU != "cuda":
        with standin.host_waits() as waits:
            yield waits
        return
    waits = collections.Counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits.update(f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message))


class _Operations(TorchDispatchMode):
    def __init__(self, counts, words):
        super().__init__()
        self._counts, self._words = counts, words

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation._schema.name.partition("::")[2]
        if args and torch.is_tensor(args[0]) and args[0].device.type == GPU:
            if name == "embedding" and len(args[0]) == self._words:
                self._counts.update({"passes": 1, "tokens": args[1].numel()})
            if "scaled_dot_product" in name or name == "_safe_softmax":
                self._counts["padded attention"] += not name.endswith("backward")
        return operation(*args, **kwargs or {})


@contextlib.contextmanager
def counted(words=None):
    """Count the host's waits, the look-ups in a table of so many `words` with their tokens, and padded attention."""
    counts = collections.Counter()
    with _waits() as waits, _Operations(counts, words or len(VOCABULARY)):
        yield counts
    counts["waits"], counts.places = sum(waits.values()), waits
