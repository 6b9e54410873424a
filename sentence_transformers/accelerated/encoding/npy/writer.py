"""Encoding into an `.npy` file that the same call can resume."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ...distributed.rendezvous import launch_store
from ...distributed.work_queue import WorkQueue
from ...modeling.tokenizing.batch import has_plain_preprocessing
from ...utils.checks import length_of
from ...utils.io import file_lock, flush, require_writable, when_unused
from ...utils.logging import logger
from ..batching import Window
from ..call import Call
from ..engines.local import Engine
from ..streaming import Quantizer
from .file import Store
from .record import VERSION, Record, is_in_memory, record_path

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::.*)?:/")  # one slash, since `Path` drops the second
_OTHER_FORMATS = {
    *(".parquet", ".pq", ".arrow", ".feather", ".ipc", ".orc", ".avro", ".lance", ".zarr", ".h5", ".hdf5", ".nc"),
    *(".npz", ".pt", ".pth", ".safetensors", ".pkl", ".pickle", ".joblib", ".mat", ".faiss", ".fvecs", ".fbin"),
    *(".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".xls", ".xlsx", ".db", ".sqlite", ".duckdb"),
    *(".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".tar"),
}


def encode_to_file(call: Call, texts: Iterable[Any], output_path: str | os.PathLike[str]) -> np.ndarray:
    path = checked_path(output_path)
    require_writable(path.parent, "output_path")
    store, total = Store(path), length_of(texts)
    work_queue = WorkQueue(launch_store() if call.on_ranks else None, path)
    with work_queue.working():
        with ExitStack() as stack:
            if work_queue.leads:
                stack.enter_context(exclusive(path, work_queue.token))
            engine = stack.enter_context(call.engine(shared=False))
            first_input, texts = _with_first_input(call, texts)
            wanted = Record.of(call, engine, texts, first_input)
            record = _open(call, store, wanted) if work_queue.leads else _join(call, work_queue, store, wanted)
            work_queue.announce("open")
            first_rows, most_rows = record.window_rows
            windows = call.windows(texts, most_rows, first_rows, sizes_all=record.version >= 3)
            if record.finished:
                # The leader writes the record first, and then renames the file.
                if not (work_queue.leads or path.exists()):
                    work_queue.wait_for("finished")
                store.check_finished(record, windows)
            else:
                same_input = record.input_digest is not None and record.input_digest == wanted.input_digest
                _fill(call, engine, store, record, work_queue, windows, total, same_input)
        if work_queue.leads:
            work_queue.conclude()
        work_queue.wait_for("finished")
    return np.load(path, mmap_mode="r")


def _with_first_input(call: Call, texts: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
    """Return the first input, if code of the user's own reads it, and all inputs."""
    if call.method is None and has_plain_preprocessing(call.model):
        return None, texts
    rest = iter(texts)
    head = list(islice(rest, 1))
    return next(iter(head), None), texts if is_in_memory(texts) else chain(head, rest)


def _open(call: Call, store: Store, wanted: Record) -> Record:
    if (record := store.existing()) is None:
        wanted.version = VERSION
        store.create(wanted)
        return wanted
    if changed := record.differences(wanted, call.model):
        raise store.refuse(changed)
    if not record.finished:
        store.keep_intact_windows(record.of_partial_file())
    return record


def _join(call: Call, work_queue: WorkQueue, store: Store, wanted: Record) -> Record:
    work_queue.wait_for("open")
    try:
        same_folder = _token_path(store.path).read_text(encoding="ascii") == work_queue.token
    except FileNotFoundError:  # the leader may be done already
        same_folder = store.path.exists()
    if not same_folder:
        work_queue.check()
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
    work_queue: WorkQueue,
    windows: Iterable[Window],
    total: int | None,
    same_input: bool,
) -> None:
    """Encode the windows that are missing. With `same_input`, the texts are known to be those of the first run."""
    done = store.entries()
    if done and work_queue.leads:
        logger.info(f"Resuming {str(store.path)!r} after {sum(entry.rows for entry in done.values())} rows.")
    digests: list[str] = []
    indices: dict[int, int] = {}
    convert = _finite_floats if record.awaits_ranges else Quantizer(call.precision, record.calibration())
    with call.job(total, reproducible=True) as job:

        def claimed_windows() -> Iterator[Window]:
            for index, window in enumerate(windows):
                digests.append(window.digest)
                entry = done.get(index)
                if entry and not same_input and entry.is_of_other_texts(window):
                    raise store.refuse([f"input texts (within {window})"])
                if not (entry and entry.describes(window)) and work_queue.take(index, window.digest):
                    indices[window.first] = index
                    yield window
                else:
                    job.on_done(len(window.texts))
            if len(digests) <= max(done, default=-1):
                raise store.refuse(["input texts (fewer than were encoded already)"])
            work_queue.take(len(digests), "end")

        with closing(engine.run(claimed_windows(), job)) as results:
            for window, vectors in results:
                work_queue.check()
                index = indices.pop(window.first)
                store.write(record.of_partial_file(), index, window, convert(window, vectors))
                work_queue.announce(f"written/{index}")
    if work_queue.leads:
        work_queue.wait_for_windows(len(digests))
        store.finish(record, digests)


def _finite_floats(window: Window, vectors: np.ndarray) -> np.ndarray:
    if not (finite := np.isfinite(vectors).all(axis=1)).all():
        raise ValueError(f"The vector in row {window.first + finite.argmin()} is not finite, so no range covers it.")
    return vectors.astype("<f4", copy=False)


def checked_path(output_path: str | os.PathLike[str]) -> Path:
    """Return the absolute path, if it can name a local `.npy` file."""
    name = str(output_path) if _URL.match(str(output_path)) else os.fspath(output_path)
    if _URL.match(name):
        raise ValueError(f"output_path must be a local file, not the URL {name!r}. Write locally, then upload it.")
    path, suffix = Path(name).resolve(), Path(name).suffix
    if path.is_dir():
        raise IsADirectoryError(f"output_path must name a file such as 'vectors.npy', but {str(path)!r} is a folder.")
    if suffix.lower() in _OTHER_FORMATS and not _was_begun(path):
        raise ValueError(
            f"output_path is written in NumPy's .npy format, not as {suffix}. Name it "
            f"{Path(name).with_suffix('.npy').name!r}, or write another format from encode_chunks."
        )
    return path


def _was_begun(path: Path) -> bool:
    """Return whether an earlier release, which took any file name, has an embedding file at this path."""
    try:
        Record.read(record_path(path))
    except OSError:
        return False
    return True


def _token_path(path: Path) -> Path:
    """The token has a file of its own, since Windows lets nobody read a locked file."""
    return path.with_name(f"{path.name}.lock.token")


@contextmanager
def exclusive(path: Path, token: str) -> Iterator[None]:
    """Lock the output file. By the `token` beside the lock, the job's other ranks know that they see this folder."""
    busy = RuntimeError(f"Another job is already writing to {str(path)!r}. Wait for it, or choose another output_path.")
    with file_lock(path.with_name(f"{path.name}.lock"), busy):
        try:
            _token_path(path).write_text(token, encoding="ascii")
            flush(_token_path(path))
            yield
        finally:
            with suppress(OSError):
                when_unused(os.unlink, _token_path(path))
