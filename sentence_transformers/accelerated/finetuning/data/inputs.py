"""Opening a run's pairs, corpus and test set."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...digests import digest_items
from ...readers.pairs.pair_reader import Pair, PairReader, PairSource
from ...readers.pairs.passage_reader import PassageReader, PassageSource
from ...retrieval.beir import TEST_QRELS, TRAINING_QRELS, has_file, read_beir_folder
from ...retrieval.retrieval_set import RetrievalSet
from ..options import FineTuningOptions
from .beir_pairs import BeirPairs, BeirPassages
from .holding_out import hold_out_queries


@dataclass(frozen=True)
class RunInputs:
    """What the main process reads. The other ranks read the texts in the work folder."""

    pairs: PairSource
    passages: PassageSource
    evaluation: Path | None  # a BEIR folder; without one, test queries are held out of the pairs

    def read_test_set(self) -> RetrievalSet:
        if self.evaluation is not None:
            return read_beir_folder(self.evaluation)
        return hold_out_queries(partial(self.pairs.read, with_negatives=True))


def open_inputs(options: FineTuningOptions, output: Path, with_scores: bool) -> RunInputs:
    """Open the files. A BEIR folder as the data brings its own corpus and test set, unless others are named."""
    outputs = [str(output)]
    evaluation = None if options.evaluation is None else Path(options.evaluation).expanduser()
    passages: PassageSource = PassageReader(
        options.corpus, options.reading, list(options.corpus_columns or ()), outputs
    )
    folder = _find_beir_folder(options.data)
    if folder is None:
        pairs = PairReader(options.data, options.reading, options.columns, outputs, with_scores)
        return RunInputs(pairs, passages, evaluation)

    beir_pairs = BeirPairs(folder)
    if options.corpus is None:
        passages = BeirPassages(beir_pairs)
    if evaluation is None and has_file(folder, *TEST_QRELS):
        evaluation = folder
    return RunInputs(beir_pairs, passages, evaluation)


def _find_beir_folder(data: object) -> Path | None:
    if not isinstance(data, str | os.PathLike) or not os.path.isdir(os.path.expanduser(data)):
        return None
    folder = Path(data).expanduser()
    if not (has_file(folder, "corpus.jsonl") and has_file(folder, "queries.jsonl")):
        return None
    if not has_file(folder, *TRAINING_QRELS):
        raise FileNotFoundError(
            f"{folder} is a BEIR folder without {TRAINING_QRELS[0]}. Put the qrels to train on under that name."
        )
    return folder


def digest_pairs(pairs: Iterable[Pair]) -> str:
    """Hash pairs. One without scores is hashed by its texts alone, as every format of a run has it."""
    return digest_items(pair if pair.scores else (pair.query, pair.positive, pair.negatives) for pair in pairs)
