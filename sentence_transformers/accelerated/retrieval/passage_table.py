"""What scoring keeps in memory of each passage: its place among the ids, and which passages have the same text."""

from __future__ import annotations

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from ..modeling.packing.prefixes import concatenated_ranges
from ..readers.batches import in_batches
from ..utils.logging import logger
from .retrieval_set import RetrievalSet

_PASSAGES_AT_ONCE = 4096


class PassageTable:
    """Numbers the passages in the order of their ids, since trec_eval puts the last id first among equal scores.

    A passage's row is its place in the corpus. Only the first row of each text is embedded, so that its copies tie.
    """

    def __init__(self, retrieval_set: RetrievalSet) -> None:
        id_arrays = []
        hashes = bytearray()
        for batch in in_batches(retrieval_set.read_passages(), _PASSAGES_AT_ONCE):
            id_arrays.append(pa.array([passage_id for passage_id, _ in batch], pa.string()))
            hashes += b"".join(xxh3_128_digest(text.encode()) for _, text in batch)
        ids = pa.chunked_array(id_arrays, pa.string())
        relevant = {passage_id for gains in retrieval_set.gains for passage_id in gains}
        is_judged = pc.is_in(ids, pa.array(relevant.union(retrieval_set.query_ids or ()), pa.string()))
        judged_ids = ids.filter(is_judged).to_pylist()
        _check_judged_ids(judged_ids, relevant)

        numbers = pc.rank(ids).to_numpy().astype(np.int64)
        self.numbers = numbers  # by row
        # The ids of the passages that are relevant or have a query's id, by their numbers.
        self.judged_ids = dict(zip(numbers[is_judged.to_numpy()].tolist(), judged_ids))
        _, distinct_rows, texts = np.unique(np.frombuffer(hashes, "S16"), return_index=True, return_inverse=True)
        first_rows = distinct_rows[texts]
        self.is_first = first_rows == np.arange(len(first_rows))  # by row
        by_first_row = first_rows.argsort()
        self._sorted_first_rows = first_rows[by_first_row]
        self._sorted_numbers = numbers[by_first_row]

    def with_copies(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of all passages that have these first rows' texts, and each one's place in `rows`."""
        starts = self._sorted_first_rows.searchsorted(rows, "left")
        counts = self._sorted_first_rows.searchsorted(rows, "right") - starts
        return self._sorted_numbers[concatenated_ranges(starts, counts)], np.repeat(np.arange(len(rows)), counts)


def _check_judged_ids(judged_ids: list[str], relevant: set[str]) -> None:
    missing = relevant.difference(judged_ids)
    if missing == relevant:
        raise ValueError("No passage that the qrels call relevant is in the corpus of `evaluation`. Check their ids.")
    for passage_id, count in Counter(judged_ids).items():
        if count > 1:
            raise ValueError(
                f"The corpus of `evaluation` has the id {passage_id!r:.80} more than once. Give each passage its own."
            )
    if missing:
        logger.warning(
            f"{len(missing):,} of the {len(relevant):,} relevant passages are not in the corpus, such as "
            f"{min(missing)!r:.80}. They count as not found."
        )
