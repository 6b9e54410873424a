"""Dividing the pairs that are no test pairs into those to train on and those to validate on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from sentence_transformers.base.model import BaseModel

from ...readers.pairs.pair_reader import Pair
from ...retrieval.retrieval_set import RetrievalSet
from ..budget import Shares
from ..run.folder import RunFolder
from .holding_out import count_validation_queries, hold_out_queries, is_in_share, read_pairs_of
from .inputs import RunInputs
from .leaks import LeakFinder
from .training_data import PairFilter, TrainingCorpus, TrainingPairs

_MOST_PAIRS_A_VALIDATION_QUERY = 4


@dataclass
class DataSplitter:
    """Writes the training pairs into the work folder, and keeps the validation pairs. It runs on the main process."""

    inputs: RunInputs
    folder: RunFolder
    model: BaseModel
    prompts: Mapping[str, str]
    shares: Shares

    validation_pairs: list[Pair] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # of pairs, by the words that the report has for them
    notes: list[str] = field(default_factory=list)
    _leak_finders: list[LeakFinder] = field(default_factory=list)

    def split(self, test_set: RetrievalSet, validates: bool, checks_negatives: bool) -> None:
        """Leave out what gives away a test query, and then what gives away a validation query."""
        training_pairs = TrainingPairs(self.folder.pairs)
        unsplit_pairs = TrainingPairs(self.folder.unsplit_pairs) if validates else training_pairs
        self._leave_out_test_pairs(test_set, unsplit_pairs, checks_negatives)
        if validates:
            self._hold_out_validation_pairs(unsplit_pairs, training_pairs)
        self.notes.append(f"Training on {self.counts['training']:,} pairs.")

    @property
    def corpus(self) -> TrainingCorpus:
        return TrainingCorpus(self.inputs.passages, self._leak_finders, self.shares.corpus)

    def _make_filter(self, held_out: RetrievalSet, checks_negatives: bool) -> PairFilter:
        self._leak_finders.append(LeakFinder(held_out, self.model, self.prompts))
        return PairFilter(self._leak_finders[-1], checks_negatives)

    def _leave_out_test_pairs(self, test_set: RetrievalSet, target: TrainingPairs, checks_negatives: bool) -> None:
        pair_filter = self._make_filter(test_set, checks_negatives)
        pairs = self.inputs.pairs.read(with_negatives=True)
        test_queries = set(test_set.queries)
        drawn = (pair for pair in pairs if pair.query in test_queries or is_in_share(pair.query, self.shares.pairs))
        target.write(pair_filter.filter(drawn))

        if self.inputs.evaluation is None:
            note = (
                f"Held out {pair_filter.evaluation_pairs:,} pairs for the test, and left out "
                f"{pair_filter.disguised_pairs:,} more that have a test query in another form or as their positive."
            )
        else:
            left_out = pair_filter.evaluation_pairs + pair_filter.disguised_pairs
            note = f"Left out {left_out:,} pairs that have a query of `evaluation`."
        self._record(pair_filter, "test", note)
        seen = pair_filter.kept_pairs + pair_filter.evaluation_pairs + pair_filter.disguised_pairs
        self.counts["left out for time"] = self.inputs.pairs.counts().pairs - seen
        if self.counts["left out for time"]:
            self.notes.append(f"Left out {self.counts['left out for time']:,} pairs to keep within `max_minutes`.")

    def _hold_out_validation_pairs(self, source: TrainingPairs, target: TrainingPairs) -> None:
        read_pairs = partial(source.read, with_negatives=True)
        held_out = hold_out_queries(read_pairs, count_validation_queries)
        self.validation_pairs = read_pairs_of(held_out.queries, read_pairs(), _MOST_PAIRS_A_VALIDATION_QUERY)
        pair_filter = self._make_filter(held_out, checks_negatives=False)
        target.write(pair_filter.filter(read_pairs()))
        note = f"Held out {pair_filter.evaluation_pairs:,} pairs for validation"
        self._record(pair_filter, "validation", f"{note}, and left out {pair_filter.disguised_pairs:,} more.")

    def _record(self, pair_filter: PairFilter, purpose: str, note: str) -> None:
        """Count and describe what a filter has done. Raise if it has left nothing."""
        if pair_filter.evaluation_negatives:
            note += f" Left out {pair_filter.evaluation_negatives:,} negatives that are such a query."
        if not pair_filter.kept_pairs:
            raise ValueError(
                f"No pair is left to train on. {note} Give other pairs, or a higher `max_seq_length` if the queries "
                "begin alike."
            )
        self.notes.append(note)
        if pair_filter.own_negatives:
            self.notes.append(
                f"Dropped {pair_filter.own_negatives:,} given negatives that are a positive or the query."
            )
        self.counts[purpose] = pair_filter.evaluation_pairs
        self.counts[f"too like a {purpose} pair"] = pair_filter.disguised_pairs
        self.counts["training"] = pair_filter.kept_pairs
