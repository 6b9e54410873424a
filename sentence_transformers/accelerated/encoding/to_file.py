"""Encoding into an `.npy` file that the same call can resume."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from ..files import require_writable
from ..log import logger
from .call import Call
from .crew import Crew
from .destination import checked_path
from .engines import Engine
from .inputs import Window, length_of, windows_of
from .lock import exclusive, lock_path
from .meeting import launch_store
from .record import Record
from .store import Store
from .streaming import Quantizer, calibrate


def encode_to_file(call: Call, texts: Iterable[Any], output_path: str | os.PathLike[str]) -> np.ndarray:
    path = checked_path(output_path)
    require_writable(path.parent, "output_path")
    store, total = Store(path), length_of(texts)
    crew = Crew(launch_store() if call.on_ranks else None, path)
    with crew.working():
        with ExitStack() as stack:
            if crew.leads:
                stack.enter_context(exclusive(path, crew.token))
            engine = stack.enter_context(call.engine(shared=False))
            wanted = Record.of(call, engine, texts)
            record, texts = (
                _open(call, engine, store, wanted, texts) if crew.leads else (_join(call, crew, store, wanted), texts)
            )
            crew.announce("open")
            first_rows, most_rows = record.window_rows
            windows = windows_of(texts, most_rows, first_rows)
            if record.finished:
                if not (crew.leads or path.exists()):  # the leader writes the record first, and then names the file
                    crew.wait_for("finished")
                store.check_finished(record, windows)
            else:
                same_input = record.input_digest is not None and record.input_digest == wanted.input_digest
                _fill(call, engine, store, record, crew, windows, total, same_input)
        if crew.leads:
            crew.conclude()
        crew.wait_for("finished")
    return store.load()


def _open(
    call: Call, engine: Engine, store: Store, wanted: Record, texts: Iterable[Any]
) -> tuple[Record, Iterable[Any]]:
    if (record := store.existing()) is None:
        ranges, texts = calibrate(call, engine, texts)
        wanted.ranges = None if ranges is None else ranges.tolist()
        store.create(wanted)
        return wanted, texts
    if changed := record.differences(wanted, call.model):
        raise store.refuse(changed)
    if not record.finished:
        store.keep_intact_windows(record)
    return record, texts


def _join(call: Call, crew: Crew, store: Store, wanted: Record) -> Record:
    crew.wait_for("open")
    try:
        same_folder = lock_path(store.path).read_text() == crew.token
    except FileNotFoundError:  # the leader may be done already
        same_folder = store.path.exists()
    if not same_folder:
        crew.check()
        raise RuntimeError(f"The ranks do not see the same {str(store.path)!r}. It must be on a shared file system.")
    record = store.record()
    if changed := record.differences(wanted, call.model):
        raise ValueError(f"The ranks made different calls for one output_path. Different: {'; '.join(changed)}.")
    return record


def _fill(
    call: Call,
    engine: Engine,
    store: Store,
    record: Record,
    crew: Crew,
    windows: Iterable[Window],
    total: int | None,
    same_input: bool,
) -> None:
    """Encode the windows that are missing. With `same_input`, the texts are known to be those of the first run."""
    done = store.entries()
    if done and crew.leads:
        logger.info(f"Resuming {str(store.path)!r} after {sum(entry.rows for entry in done.values())} rows.")
    digests: list[str] = []
    indices: dict[int, int] = {}
    quantize = Quantizer(call.precision, record.calibration())
    with call.job(total, reproducible=True) as job:

        def mine() -> Iterator[Window]:
            for index, window in enumerate(windows):
                digests.append(window.digest)
                entry = done.get(index)
                if entry and not same_input and entry.is_of_other_texts(window):
                    raise store.refuse([f"input texts (within {window})"])
                if not (entry and entry.describes(window)) and crew.take(index, window.digest):
                    indices[window.first] = index
                    yield window
                else:
                    job.on_done(len(window.texts))
            if len(digests) <= max(done, default=-1):
                raise store.refuse(["input texts (fewer than were encoded already)"])
            crew.take(len(digests), "end")

        with closing(engine.run(mine(), job)) as results:
            for window, vectors in results:
                crew.check()
                store.write(record, index := indices.pop(window.first), window, quantize(window, vectors))
                crew.announce(f"written/{index}")
    if crew.leads:
        crew.wait_for_windows(len(digests))
        store.finish(record, digests)
