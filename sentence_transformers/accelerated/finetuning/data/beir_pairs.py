"""The training split of a BEIR folder, as pairs and passages."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ...readers.pairs.notes import describe_dropped
from ...readers.pairs.pair_reader import Pair, PairSource
from ...readers.pairs.passage_reader import PassageSource
from ...readers.pairs.row_parser import PairCounts
from ...retrieval.beir import TRAINING_QRELS, read_beir_folder, read_wrong_answers


class BeirPairs(PairSource):
    """A pair for each relevant passage of the training qrels. Passages that are judged with 0 are negatives."""

    columns = ("query", "positive")

    def __init__(self, folder: Path) -> None:
        self.split = read_beir_folder(folder, TRAINING_QRELS)
        self._wrong_ids = read_wrong_answers(folder, TRAINING_QRELS)
        judged = {passage_id for ids in (*self.split.gains, *self._wrong_ids.values()) for passage_id in ids}
        self._texts: dict[str, str] = {}
        for passage_id, text in self.split.read_passages():
            if passage_id in judged and text.strip() and self._texts.setdefault(passage_id, text) != text:
                raise ValueError(f"The corpus in {folder} gives two passages the id {passage_id!r:.80}.")
        self._counts = PairCounts()

    def read(self, with_negatives: bool) -> Iterator[Pair]:
        counts = PairCounts()
        for query_id, query, gains in zip(self.split.query_ids or (), self.split.queries, self.split.gains):
            wrong_ids = self._wrong_ids.get(query_id, []) if with_negatives else []
            negatives = [self._texts[passage_id] for passage_id in wrong_ids if passage_id in self._texts]
            for passage_id in gains:
                counts.rows += 1
                if not query.strip():
                    counts.dropped["rows with a blank query"] += 1
                elif passage_id not in self._texts:
                    counts.dropped["rows whose passage is blank or not in the corpus"] += 1
                else:
                    counts.pairs += 1
                    yield Pair(query, self._texts[passage_id], list(negatives))
        self._counts = counts
        if not counts.pairs:
            raise ValueError(" ".join(["There are no pairs.", *self.notes()]))

    def notes(self) -> list[str]:
        counts = self._counts
        return [
            "Pairs: the training qrels of a BEIR folder. A passage that is judged with 0 is a negative.",
            f"Read {counts.rows:,} rows, with {counts.pairs:,} pairs. {describe_dropped(counts.dropped)}",
        ]

    def counts(self) -> PairCounts:
        return self._counts


class BeirPassages(PassageSource):
    """The corpus of the same folder, without blank passages."""

    def __init__(self, pairs: BeirPairs) -> None:
        self._read_passages = pairs.split.read_passages

    def __iter__(self) -> Iterator[str]:
        return (text for _, text in self._read_passages() if text.strip())

    def notes(self) -> list[str]:
        return ["Corpus: that of the BEIR folder."]
