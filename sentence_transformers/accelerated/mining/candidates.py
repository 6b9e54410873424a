"""Each query's candidate negatives with their scores, and the files in which a stage keeps them."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..digests import digest_items
from ..distributed.process_group import ProcessGroup
from ..jobs.arrow_files import build_table
from ..storage.folder import Folder, random_name
from .database import create_database

_SCHEMA = pa.schema(
    {
        "query": pa.int64(),
        "found": pa.int32(),
        "passages": pa.list_(pa.int64()),
        "scores": pa.list_(pa.float32()),
        "logits": pa.list_(pa.float32()),
    }
)
_FILE_PATTERN = "[0-9a-f]" * 12 + ".parquet"
_CANDIDATES_READ_AT_ONCE = 1 << 18
_QUERIES_READ_AT_ONCE = 4096
_SORTING_TABLE = "CREATE TABLE results (query INTEGER PRIMARY KEY, found, passages, scores, logits)"


class Candidates(NamedTuple):
    """A query's scored passages: first those that the search found, then its positives, then its given negatives."""

    query: int
    found: int  # how many of the passages the search found
    passages: np.ndarray
    scores: np.ndarray  # on the scale of the selection rules
    logits: np.ndarray = np.zeros(0, np.float32)  # a teacher's scores before its activation function, if it has one

    @property
    def output_scores(self) -> np.ndarray:
        return self.logits if len(self.logits) else self.scores


class CandidateStore:
    """A stage's results, in files that each hold some whole queries. Any number of ranks can take up the rest.

    `made_of` lists all that decides the results. Its digest names the folder, so that other results go elsewhere.
    """

    def __init__(self, work: Path, stage: str, made_of: Sequence[str]) -> None:
        self.made_of = made_of
        self.folder = work / f"{stage}-{digest_items(made_of)}"

    def write(self, rows: Sequence[Candidates]) -> None:
        table = build_table(rows, _SCHEMA)
        with Folder(self.folder).writing(f"{random_name()}.parquet") as file:
            pq.write_table(table, file, write_page_checksum=True)

    def clear(self) -> None:
        for path in self._files():
            path.unlink()

    def list_contents(self) -> list[str]:
        """Return the names of the folder and its files, which change whenever the results do."""
        file_names = [path.name for path in self._files()]
        return [self.folder.name, *file_names]

    def find_missing(self, query_count: int) -> np.ndarray:
        """Return the queries that have no result yet. A damaged file is deleted, so that its work is done again."""
        is_done = np.zeros(query_count, bool)
        for path in self._files():
            try:
                with path.open("rb") as file:
                    table = pq.ParquetFile(file, page_checksum_verification=True).read()
                is_done[table["query"].to_numpy() - 1] = True
            except (pa.ArrowInvalid, OSError) as error:
                if getattr(error, "errno", None):  # the disk's trouble, which says nothing about the content
                    raise
                path.unlink()
        return np.flatnonzero(~is_done) + 1

    def divide_missing(self, query_count: int, group: ProcessGroup) -> tuple[np.ndarray, int]:
        """Return this rank's share of the queries that have no result yet, and how many all ranks have together."""
        missing = group.broadcast_object(partial(self.find_missing, query_count))
        return missing[group.rank :: group.size], len(missing)

    def read(self, queries: np.ndarray) -> Generator[Candidates, None, None]:
        """Yield the candidates of these queries, in no particular order."""
        if not len(queries):
            return
        for batch in self._read_batches():
            wanted = batch.filter(np.isin(batch["query"].to_numpy(), queries))
            if len(wanted):
                yield from _candidates_in(wanted)

    def read_in_order(self, scratch: Path) -> Generator[Candidates, None, None]:
        """Yield each query's candidates once, by the queries' numbers. They are sorted on the disk, in `scratch`."""
        with closing(create_database(scratch / "results.sqlite", _SORTING_TABLE)) as database:
            for batch in self._read_batches():
                rows = (
                    (row.query, row.found, row.passages.tobytes(), row.scores.tobytes(), row.logits.tobytes())
                    for row in _candidates_in(batch)
                )
                database.executemany("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?)", rows)
            database.commit()
            for query, found, passages, scores, logits in database.execute("SELECT * FROM results ORDER BY query"):
                yield Candidates(
                    query,
                    found,
                    np.frombuffer(passages, np.int64),
                    np.frombuffer(scores, np.float32),
                    np.frombuffer(logits, np.float32),
                )

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(_FILE_PATTERN))

    def _read_batches(self) -> Iterator[pa.RecordBatch]:
        for path in self._files():
            with pq.ParquetFile(path) as file:
                row_group = file.metadata.row_group(0)
                candidate_count = row_group.column(_SCHEMA.get_field_index("passages")).num_values
                rows_that_fit = _CANDIDATES_READ_AT_ONCE * row_group.num_rows // candidate_count
                yield from file.iter_batches(max(1, min(_QUERIES_READ_AT_ONCE, rows_that_fit)))


def _candidates_in(batch: pa.RecordBatch) -> Iterator[Candidates]:
    queries = batch["query"].to_pylist()
    found = batch["found"].to_pylist()
    passages = _split_lists(batch["passages"])
    scores = _split_lists(batch["scores"])
    if "logits" not in batch.schema.names:  # format 1
        return map(Candidates, queries, found, passages, scores)
    return map(Candidates, queries, found, passages, scores, _split_lists(batch["logits"]))


def _split_lists(column: pa.ListArray) -> list[np.ndarray]:
    ends = np.cumsum(column.value_lengths().to_numpy())
    return np.split(column.flatten().to_numpy(), ends[:-1])
