"""Mining the negatives of a run's pairs, and writing the rows to train on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from ...jobs.arrow_files import write_arrow_rows
from ...jobs.context import JobContext, open_job
from ...mining.candidates import Candidates
from ...mining.job import FoundCandidates, MiningInputs, MiningJob, MiningOptions
from ...mining.rows import MiningReport
from ...mining.selection import SelectionRules
from ...mining.texts import QueryLinks
from ...readers.options import DEFAULT_OPTIONS
from ...readers.pairs.columns import NamedColumns
from ...readers.pairs.pair_reader import Pair
from ...readers.pairs.passage_reader import PassageSource
from ..data.training_data import GIVEN_POSITIVES, TrainingPairs
from ..models import RunModels
from ..run.folder import RunFolder
from .batches import NO_PASSAGE, Neighbours

NEIGHBOURS = 16  # that are kept of each row, to find one that is still free when the rows are ordered
_ROW_SCHEMA = pa.schema(
    {
        "query": pa.string(),
        "positive": pa.string(),
        "negatives": pa.list_(pa.string()),
        "scores": pa.list_(pa.float32()),
    }
)


def write_rows(folder: RunFolder, pairs: Iterable[Pair]) -> None:
    write_arrow_rows(folder.rows, pairs, _ROW_SCHEMA)


@dataclass(frozen=True)
class NegativeMiner:
    """Mines into the work folder. All ranks use it together."""

    folder: RunFolder
    models: RunModels
    prompts: Mapping[str, str]  # the retriever's
    num_negatives: int | None  # None keeps each row's neighbours, for the order of the rows
    relative_margin: float | None
    baseline: float

    def run(self, outer: JobContext, corpus: PassageSource | None) -> MiningReport:
        """Write the rows, and the neighbours if they are wanted. Only the main process has a `corpus`."""
        pairs = TrainingPairs(self.folder.pairs)
        retriever = self.models.retriever
        assert retriever is not None
        inputs = MiningInputs(retriever, self.models.teacher, pairs, NamedColumns(), corpus, None, DEFAULT_OPTIONS)
        options = MiningOptions(
            output=self.folder.mined,
            output_format="list",
            output_scores=False,
            overwrite=True,
            keep_negatives=True,
            query_prompt=self.prompts["query"],
            corpus_prompt=self.prompts["document"],
            faiss_index=None,
            faiss_parameters="",
            say=lambda line: None,  # the run has said what it uses
        )
        with open_job(replace(outer.options, accelerator=outer.accelerator)) as context:
            found = MiningJob(context, inputs, self._make_rules(), options).find_candidates()
            return context.run_on_main(partial(self._write, found, context))

    def _make_rules(self) -> SelectionRules:
        if self.num_negatives is None:
            return SelectionRules(NEIGHBOURS, range_max=NEIGHBOURS, relative_margin=self.relative_margin)
        if self.models.teacher is None:
            return SelectionRules(self.num_negatives, relative_margin=self.relative_margin)
        # Each candidate costs the teacher a forward pass, so there are no spare ones. Those above the positive go.
        margin = None if self.relative_margin is None else 0.0
        return SelectionRules(self.num_negatives, range_max=self.num_negatives, absolute_margin=margin)

    def _write(self, found: FoundCandidates, context: JobContext) -> MiningReport:
        found.check_complete()
        found = found._replace(selector=replace(found.selector, baseline=self.baseline))
        writer = _RowWriter(found, keeps_neighbours=self.num_negatives is None)
        with closing(found.candidates.read_in_order(context.scratch)) as all_candidates:
            write_rows(self.folder, writer.build_rows(all_candidates))
        if writer.neighbours is not None:
            writer.neighbours.save(self.folder.neighbours)
        return writer.report


class _RowWriter:
    """Builds each pair's row. With `keeps_neighbours`, it gets no mined negative that is another row's positive."""

    def __init__(self, found: FoundCandidates, keeps_neighbours: bool) -> None:
        self._texts = found.texts
        self._selector = found.selector
        self.report = MiningReport()
        self.neighbours: Neighbours | None = None
        summary = found.texts.summary
        self.report.dropped["repeated pairs"] = summary.pairs - int(summary.positives.sum())
        if keeps_neighbours:
            positives = []
            for query, count in enumerate(summary.positives.tolist(), start=1):
                positives += found.texts.linked_passages(query)[:count]
            self._all_positives = set(positives)
            empty = np.full((len(positives), NEIGHBOURS), NO_PASSAGE)
            self.neighbours = Neighbours(np.array(positives), empty, empty.copy())

    def build_rows(self, all_candidates: Iterable[Candidates]) -> Iterator[Pair]:
        report = self.report
        for candidates in all_candidates:
            links = self._texts.links(candidates.query)
            given = self._selector.select_given(candidates, links)
            mined = self._selector.select_mined(candidates, links, report.removed)
            report.queries += 1
            report.candidates += candidates.found
            report.negatives += len(mined)
            if not mined:
                report.short_queries += 1
            report.dropped[GIVEN_POSITIVES] += len(links.negatives) - len(given)
            if self.neighbours is not None:
                self._note_neighbours(self.neighbours, candidates, links, mined)
                mined = [place for place in mined[:1] if candidates.passages[place] not in self._all_positives]
            yield from self._build_query_rows(candidates, links.positives, given + mined)
            report.rows += len(links.positives)

    def _note_neighbours(
        self, neighbours: Neighbours, candidates: Candidates, links: QueryLinks, mined: list[int]
    ) -> None:
        rows = slice(self.report.rows, self.report.rows + len(links.positives))
        negatives = candidates.passages[mined].tolist()
        neighbours.negatives[rows, : len(negatives)] = negatives

        scores = candidates.scores[: candidates.found]
        lowest_score = scores[mined].min() if mined else -np.inf
        ranked_above = candidates.passages[: candidates.found][scores >= lowest_score].tolist()
        allowed = {*negatives, *links.negatives}
        too_close = [passage for passage in dict.fromkeys([*links.positives, *ranked_above]) if passage not in allowed]
        neighbours.too_close[rows, : min(len(too_close), NEIGHBOURS)] = too_close[:NEIGHBOURS]

    def _build_query_rows(self, candidates: Candidates, positives: list[int], places: list[int]) -> Iterator[Pair]:
        query = self._texts.query(candidates.query)
        negatives = [self._texts.passage(number) for number in candidates.passages[places].tolist()]
        negative_scores = candidates.output_scores[places].tolist()
        positive_scores = candidates.output_scores[candidates.found :].tolist()
        for number, score in zip(positives, positive_scores):
            yield Pair(query, self._texts.passage(number), negatives, (score, *negative_scores))
