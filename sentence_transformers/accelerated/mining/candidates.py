"""A stage's results, in files that each hold some whole queries. Any number of ranks can take up the rest."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..distributed.process_group import ProcessGroup
from ..storage.folder import Folder, token
from . import database

_SCORES = pa.list_(pa.float32())
_SCHEMA = pa.schema(
    {"query": pa.int64(), "found": pa.int32(), "passages": pa.list_(pa.int64()), "scores": _SCORES, "logits": _SCORES}
)
_FILES = "[0-9a-f]" * 12 + ".parquet"
_READ_AT_ONCE = 1 << 18  # candidates


class Candidates(NamedTuple):
    """A query's scored passages: those that the search `found`, and then its positives and given negatives."""

    query: int
    found: int
    passages: np.ndarray
    scores: np.ndarray  # on the scale of the rules
    logits: np.ndarray = np.zeros(0, np.float32)  # a teacher's scores before its activation function, if it has one

    @property
    def output_scores(self) -> np.ndarray:
        return self.logits if len(self.logits) else self.scores


def _rows(batch: pa.RecordBatch) -> Iterator[Candidates]:
    def lists(column: pa.ListArray) -> list[np.ndarray]:
        return np.split(column.flatten().to_numpy(), np.cumsum(column.value_lengths().to_numpy())[:-1])

    query, found, *columns = batch.columns  # format 1 has no logits
    return map(Candidates, query.to_pylist(), found.to_pylist(), *map(lists, columns))


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(_FILES))

    def write(self, rows: Sequence[Candidates]) -> None:
        table = pa.table([list(column) for column in zip(*rows)], schema=_SCHEMA)
        with Folder(self.folder).writing(f"{token()}.parquet") as file:
            pq.write_table(table, file, write_page_checksum=True)

    def version(self) -> list[str]:
        """Return names that change whenever the results do."""
        return [self.folder.name, *(path.name for path in self._files())]

    def clear(self) -> None:
        for path in self._files():
            path.unlink()

    def missing(self, queries: int) -> np.ndarray:
        """Return the queries that have no result yet. A damaged file is dropped, and its work done again."""
        done = np.zeros(queries + 1, bool)
        for path in self._files():
            try:
                with path.open("rb") as file:
                    done[pq.ParquetFile(file, page_checksum_verification=True).read()["query"].to_numpy()] = True
            except (pa.ArrowInvalid, OSError) as error:
                if getattr(error, "errno", None):  # the disk's trouble, which says nothing about the content
                    raise
                path.unlink()
        return np.flatnonzero(~done[1:]) + 1

    def share(self, queries: int, group: ProcessGroup) -> tuple[np.ndarray, int]:
        """Return this rank's part of the missing queries, and how many are missing."""
        missing = group.broadcast_object(lambda: self.missing(queries))
        return missing[group.rank :: group.size], len(missing)

    def of_queries(self, queries: np.ndarray) -> Generator[Candidates, None, None]:
        for batch in self._batches() if len(queries) else ():
            wanted = batch.filter(np.isin(batch["query"].to_numpy(), queries))
            if len(wanted):
                yield from _rows(wanted)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for path in self._files():
            with pq.ParquetFile(path) as file:
                group = file.metadata.row_group(0)
                candidates = group.column(_SCHEMA.get_field_index("passages")).num_values
                yield from file.iter_batches(max(1, min(4096, _READ_AT_ONCE * group.num_rows // candidates)))

    def in_order(self, scratch: Path) -> Generator[Candidates, None, None]:
        table = "CREATE TABLE results (query INTEGER PRIMARY KEY, found, passages, scores, logits)"
        with closing(database.create(scratch / "results.sqlite", table)) as results:
            rows = ((*row[:2], *map(np.ndarray.tobytes, row[2:])) for batch in self._batches() for row in _rows(batch))
            results.executemany("INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?)", rows)
            results.commit()
            for query, found, passages, *scores in results.execute("SELECT * FROM results ORDER BY query"):
                lists = (np.frombuffer(each, np.float32) for each in scores)
                yield Candidates(query, found, np.frombuffer(passages, np.int64), *lists)
