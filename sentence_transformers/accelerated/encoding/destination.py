"""Checking an `output_path` before anything is created."""

from __future__ import annotations

import os
import re
from pathlib import Path

from .record import Record, record_path

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::.*)?:/")  # one slash, since `Path` drops the second
_OTHER_FORMATS = {
    *(".parquet", ".pq", ".arrow", ".feather", ".ipc", ".orc", ".avro", ".lance", ".zarr", ".h5", ".hdf5", ".nc"),
    *(".npz", ".pt", ".pth", ".safetensors", ".pkl", ".pickle", ".joblib", ".mat", ".faiss", ".fvecs", ".fbin"),
    *(".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".xls", ".xlsx", ".db", ".sqlite", ".duckdb"),
    *(".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".tar"),
}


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
    """Whether an earlier release, which took any name, has an embedding file here."""
    try:
        Record.read(record_path(path))
    except OSError:
        return False
    return True
