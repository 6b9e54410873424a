"""A stage's results, in files that each hold some whole queries. Any number of ranks can take up the rest."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..corpus.index import open_index
from ..corpus.storage import Folder, token
from ..distributed.process_group import ProcessGroup

_SCHEMA = pa.schema(
    {"query": pa.int64(), "found": pa.int32(), "passages": pa.list_(pa.int64()), "scores": pa.list_(pa.float32())}
)


class Candidates(NamedTuple):
    """A query's scored passages: those that the search `found`, and then its positives and given negatives."""

    query: int
    found: int
    passages: np.ndarray
    scores: np.ndarray


def _rows(batch: pa.RecordBatch) -> Iterator[Candidates]:
    ends = np.cumsum(batch["passages"].value_lengths().to_numpy())[:-1]
    lists = (np.split(batch[name].flatten().to_numpy(), ends) for name in ("passages", "scores"))
    return map(Candidates, batch["query"].to_pylist(), batch["found"].to_pylist(), *lists)


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("[!.]*.parquet"))

    def write(self, rows: Sequence[Candidates]) -> None:
        table = pa.table([list(column) for column in zip(*rows)], schema=_SCHEMA)
        with Folder(self.folder).writing(f"{token()}.parquet") as file:
            pq.write_table(table, file, write_page_checksum=True)

    def missing(self, queries: int) -> np.ndarray:
        """Return the queries that have no result yet. A damaged file is dropped, and its work done again."""
        done = np.zeros(queries + 1, bool)
        for path in self._files():
            try:
                done[pq.read_table(path, page_checksum_verification=True)["query"].to_numpy()] = True
            except (pa.ArrowInvalid, OSError) as error:
                if getattr(error, "errno", None):  # the disk's trouble, which says nothing about the content
                    raise
                path.unlink()
        return np.flatnonzero(~done[1:]) + 1

    def share(self, queries: int, group: ProcessGroup) -> tuple[np.ndarray, int]:
        """Return this rank's part of the missing queries, and how many are missing."""
        missing = group.broadcast_object(lambda: self.missing(queries))
        return missing[group.rank :: group.size], len(missing)

    def of_queries(self, queries: np.ndarray) -> Iterator[Candidates]:
        for batch in self._batches() if len(queries) else ():
            if len(batch := batch.filter(np.isin(batch["query"].to_numpy(), queries))):
                yield from _rows(batch)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for path in self._files():
            with pq.ParquetFile(path) as file:
                yield from file.iter_batches(4096)

    def in_order(self, scratch: Path) -> Generator[Candidates, None, None]:
        with open_index(scratch) as index:
            index.load("results", _SCHEMA, map(pa.table, self._batches()))
            for batch in index.batches("FROM results ORDER BY query"):
                yield from _rows(batch)
