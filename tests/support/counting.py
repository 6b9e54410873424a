"""Counting what a block asks of the GPU, on CUDA or on the stand-in."""

import collections
import contextlib
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from sentence_transformers.accelerated.modeling.packing import attention
from torch.overrides import TorchFunctionMode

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


class _Calls(TorchFunctionMode):
    def __init__(self, counts, words):
        super().__init__()
        self._counts = counts
        self._words = words

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.embedding and len(args[1]) == self._words:
            self._counts.update({"passes": 1, "tokens": args[0].numel()})
        if function is F.scaled_dot_product_attention and attention.PackedMask not in types:
            self._counts["padded attention"] += 1
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def counted(words=None):
    """Count the host's waits, the look-ups in a table of so many `words` with their tokens, and padded attention."""
    counts = collections.Counter()
    padding_again = mock.patch.object(attention, "attend_padded", wraps=attention.attend_padded)
    with _waits() as waits, _Calls(counts, words or len(VOCABULARY)), padding_again as padded:
        yield counts
    counts["padded attention"] += padded.call_count
    counts["waits"] = sum(waits.values())
    counts.places = waits


@contextlib.contextmanager
def device_memory():
    """Yield a function that returns the most bytes that the block has held on the GPU so far."""
    if GPU != "cuda":
        with standin.allocations() as held:
            yield lambda: held["peak"]
        return
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    yield lambda: torch.cuda.max_memory_allocated() - before
