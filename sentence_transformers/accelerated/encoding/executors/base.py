"""The interface between the chunk encoder and its executors, and what the executors share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np
from sentence_transformers.base.model import BaseModel

from ...utils.checks import is_out_of_memory
from ..options import EncodeOptions

Item = TypeVar("Item")
Output = TypeVar("Output")


class Executor(Protocol):
    """Runs a model whose padding is inert, in the batches that suit its device."""

    optimized: BaseModel  # a shallow copy of the model that has the speed-ups
    on_gpu: bool

    def embed(self, texts: list[str], options: EncodeOptions) -> np.ndarray | None:
        """Return the sentence embeddings of a chunk, or None if its texts need stock's batches."""

    def replace_batch_loop(self) -> None:
        """Make stock's `encode` or `predict` on `optimized` hand its batches to this executor, where that is faster."""


def run_within_memory(run: Callable[[Sequence[Item]], Output], batch: Sequence[Item]) -> list[Output]:
    """Run a batch, and halve it for as long as it runs out of memory. Return the outputs of its parts, in order."""
    try:
        return [run(batch)]
    except Exception as error:
        if len(batch) == 1 or not is_out_of_memory(error):
            raise
    # Outside the `except` block, whose traceback still holds the failed pass's tensors.
    half = len(batch) // 2
    return run_within_memory(run, batch[:half]) + run_within_memory(run, batch[half:])
