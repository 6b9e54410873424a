"""The interface of all engines, the in-process engine, and dividing a window among ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ...distributed import launcher
from ...distributed.process_group import SINGLE_PROCESS, ProcessGroup
from ...distributed.sharding import balanced_shares
from ...modeling.probe import Padding
from ...utils.compat import input_length
from ...utils.torch_settings import TorchSettings
from ..batching import Window, chunks_of
from ..encoder import Encoded, Encoder, Options

Results = Generator[tuple[Window, Encoded], None, None]
Finished = dict[tuple[int, ...], Encoded]  # by the chunk's positions in its window
_GPU_CHUNK = 16  # times a CPU's


@dataclass(frozen=True)
class Job:
    """One call's options, and how its windows are cut."""

    options: Options
    chunk_size: int | None = None
    on_done: Callable[[int], Any] = lambda texts: None
    # Rounding depends on a text's neighbours in its batch. With this set, the worker count does not change them.
    reproducible: bool = False
    settings: TorchSettings = field(default_factory=TorchSettings.current)  # the caller's, for whoever does the work

    def chunks(self, window: Window, workers: int, padding: Padding, on_gpus: bool) -> list[list[int]]:
        # A GPU idles at the start of each chunk, while its first texts are tokenised.
        count = (4 if on_gpus else 16) if self.reproducible else (1 if on_gpus else 4) * workers
        most = self.chunk_size or math.ceil(len(window.texts) / count)
        by_batch = padding is Padding.MATTERS or self.options.output_value is None  # None returns padded rows
        return chunks_of(window, self.options.batch_size, most, by_batch, _GPU_CHUNK if on_gpus else 1)


class Engine(Protocol):
    def run(self, windows: Iterable[Window], job: Job) -> Results:
        """Yield each window with its vectors, in order."""


@dataclass(frozen=True)
class InProcess:
    encoder: Encoder

    def run(self, windows: Iterable[Window], job: Job) -> Results:
        for window in windows:
            yield window, encode_together(self.encoder, window, job, SINGLE_PROCESS)


def encode_together(
    encoder: Encoder, window: Window, job: Job, group: ProcessGroup, finished: Finished | None = None
) -> Encoded:
    """Encode a window that all ranks hold: each rank takes some of its chunks, and all get the whole result.

    `finished`, given on all ranks or on none, holds the chunks that this rank has encoded already.
    """
    known: Finished = {}
    for theirs in [] if finished is None else group.all_gather_object(finished):
        known.update(theirs)
    workers = launcher.world_size() if known else group.size
    # One rank plans, because machines may sort ties differently.
    planned = group.broadcast_object(lambda: job.chunks(window, workers, encoder.padding, encoder.on_gpu))
    early = [chunk for chunk in planned if tuple(chunk) in known]
    chunks = [chunk for chunk in planned if tuple(chunk) not in known]
    costs = [sum(map(input_length, window.at(chunk))) for chunk in chunks]
    by_rank = balanced_shares(costs, group.size)
    mine, shown = [], 0
    for index in by_rank[group.rank]:
        mine.append(encoder.encode(window.at(chunks[index]), job.options))
        step = min(len(chunks[index]) * group.size, len(window.texts) - shown)
        shown += step
        job.on_done(step)
    parts = [known[tuple(chunk)] for chunk in early]
    parts += [part for theirs in group.all_gather_object(mine) for part in theirs]
    job.on_done(len(window.texts) - shown)
    return in_order(early + [chunks[index] for indices in by_rank for index in indices], parts)


def in_order(chunks: Sequence[list[int]], parts: Sequence[Encoded]) -> Encoded:
    rows = sum(map(len, chunks))
    if not isinstance(parts[0], np.ndarray):
        items: dict[int, Any] = {}
        for chunk, part in zip(chunks, parts):
            items.update(zip(chunk, part, strict=True))
        return [items[position] for position in range(rows)]
    vectors = np.empty((rows, *parts[0].shape[1:]), parts[0].dtype)
    for chunk, part in zip(chunks, parts):
        if len(part) != len(chunk):
            raise RuntimeError(f"The model returned {len(part)} vectors for {len(chunk)} texts.")
        vectors[chunk] = part
    return vectors
