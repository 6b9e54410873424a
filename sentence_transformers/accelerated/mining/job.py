"""The stages of one call of `mine_negatives`, in their order."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from datasets import Dataset
from sentence_transformers import CrossEncoder, SentenceTransformer

from ..digests import digest_items
from ..jobs.context import JobContext
from ..jobs.input_checks import refuse_inputs_in
from ..jobs.loading import describe_model
from ..readers.documents import check_column_names
from ..readers.options import ReadOptions
from ..readers.pairs.columns import NamedColumns
from ..readers.pairs.pair_reader import PairReader, PairSource
from ..readers.pairs.passage_reader import PassageReader, PassageSource
from ..readers.pairs.text_forms import CopyDetector, TokenKeys
from ..retrieval.similarity import Similarity
from ..storage.folder import Location
from ..utils.logging import logger
from .candidates import CandidateStore
from .embedding import EmbeddingStage
from .faiss_index import FaissSettings
from .output import MiningOutput, is_mined
from .rows import OUTPUT_FORMATS, MiningReport, RowBuilder
from .search import SearchStage
from .selection import NegativeSelector, SelectionRules
from .teacher import TeacherStage, check_teacher, identify_teacher
from .texts import TextStore, TextSummary, store_texts


@dataclass(frozen=True)
class MiningInputs:
    """The models and the data as the user gave them, and how the data is read."""

    model: SentenceTransformer | Location
    teacher: CrossEncoder | Location | None
    pairs: object
    pair_columns: NamedColumns
    corpus: object
    corpus_columns: str | Sequence[str] | None
    reading: ReadOptions


@dataclass(frozen=True)
class MiningOptions:
    """How the candidates are found, and where the rows go. `mine_negatives` describes each option."""

    output: Location | None
    output_format: str
    output_scores: bool
    overwrite: bool
    keep_negatives: bool
    query_prompt: str | None
    corpus_prompt: str | None
    faiss_index: str | None
    faiss_parameters: str
    say: Callable[[str], object] | None

    def __post_init__(self) -> None:
        if self.output_format not in OUTPUT_FORMATS:
            raise ValueError(f"output_format must be one of {', '.join(OUTPUT_FORMATS)}, got {self.output_format!r}.")
        if self.faiss_parameters and self.faiss_index is None:
            raise ValueError("`faiss_parameters` needs `faiss_index`, such as HNSW32. Without one the search is exact.")

    @property
    def faiss(self) -> FaissSettings | None:
        if self.faiss_index is None:
            return None
        return FaissSettings(self.faiss_index, self.faiss_parameters)


class FoundCandidates(NamedTuple):
    """The texts of a job, each query's scored candidates, and the rules that choose among those."""

    texts: TextStore
    candidates: CandidateStore
    selector: NegativeSelector

    def check_complete(self) -> None:
        if len(self.candidates.find_missing(self.texts.summary.queries)):
            raise RuntimeError(
                f"Some results are missing from {self.candidates.folder.parent}. Check that the ranks share it, and "
                "run the job again."
            )


class MiningJob:
    """Mines on one rank. The main process reads the input and writes the rows, and the ranks divide the rest."""

    # `_load_models` sets these.
    _model: SentenceTransformer
    _teacher: CrossEncoder | None
    # `_open_inputs` sets these, on the main process alone. The other ranks read the texts in the work folder.
    _pairs: PairSource
    _corpus: PassageSource
    _runtime: str  # that the vectors were made with

    def __init__(
        self, context: JobContext, inputs: MiningInputs, rules: SelectionRules, options: MiningOptions
    ) -> None:
        self._context = context
        self._inputs = inputs
        self._rules = rules
        self._options = options
        location = context.scratch / "output" if options.output is None else options.output
        self._output = context.group.broadcast_object(partial(MiningOutput, location))

    def run(self) -> Dataset:
        """Run every stage that has work left, and return the mined rows."""
        found = self.find_candidates()
        arrow_file, report = self._context.run_on_main(partial(self._write_rows, found))
        return self._load_rows(arrow_file, report)

    def find_candidates(self) -> FoundCandidates:
        """Run every stage before the selection. What this returns can be read until the job's context ends."""
        context = self._context
        context.run_on_main(self._open_inputs)
        self._load_models()
        embedding = EmbeddingStage(context, self._model, self._output.work, self._options.overwrite)
        prompts, summary = context.run_on_main(partial(self._store_texts, embedding))
        texts = context.enter(closing(TextStore(self._output.work, summary)))
        self._say_what_is_used(prompts)

        ranks = self._rules.plan_ranks(summary, has_teacher=self._teacher is not None)
        queries, passages = embedding.run(prompts, texts)
        self._runtime = passages.runtime
        if self._runtime != "torch" or context.call_runtime is not None:
            self._say(f"Runtime: {self._runtime}.")
        search = SearchStage(context, Similarity(self._model), queries, passages, ranks.depths, self._options.faiss)
        candidates = search.run(texts, self._output.work)
        if self._teacher is not None:
            candidates = TeacherStage(context, self._teacher, texts).run(candidates)
        copies = CopyDetector(texts.passage, TokenKeys(self._model, "document", prompts["document"]))
        return FoundCandidates(texts, candidates, NegativeSelector(self._rules, ranks.range_max, copies))

    def _open_inputs(self) -> None:
        """Check the output and the input files, so that a mistake shows before any model is loaded."""
        inputs = self._inputs
        self._output.check_is_ours()
        refuse_inputs_in([self._output.file, self._output.work], [inputs.model, inputs.teacher])
        self._pairs = _open_pairs(inputs, self._output.paths)
        self._corpus = _open_corpus(inputs, self._output.paths)

    def _load_models(self) -> None:
        """Load and check the models and the FAISS index, and check that all ranks have the same."""
        context = self._context
        self._model = context.load_model(self._inputs.model)
        self._teacher = None
        teacher_identity = None
        if self._inputs.teacher is not None:
            self._teacher = context.load_cross_encoder(self._inputs.teacher)
            check_teacher(self._teacher)
            teacher_identity = identify_teacher(self._teacher)

        similarity = Similarity(self._model).name
        faiss = self._options.faiss
        if faiss is not None:
            faiss.check(self._model.get_embedding_dimension(), similarity)

        settings_of_ranks = context.group.all_gather_object((self._rules, teacher_identity, faiss, similarity))
        if len(set(settings_of_ranks)) > 1:
            raise ValueError("The ranks have different teachers or options. Give every rank the same ones.")

    def _store_texts(self, embedding: EmbeddingStage) -> tuple[dict[str, str], TextSummary]:
        """Claim the output, and read the input into its work folder. Return the prompts and what was read."""
        options = self._options
        self._context.enter(self._output.lock())
        self._output.mark_incomplete()
        prompts = {
            "query": embedding.choose_prompt("query", options.query_prompt),
            "document": embedding.choose_prompt("document", options.corpus_prompt),
        }
        keeps_negatives = options.keep_negatives or bool(self._inputs.pair_columns.negative_names)
        pairs = self._pairs.read(keeps_negatives)
        passages = chain(self._corpus, self._pairs.wrong_answers())
        return prompts, store_texts(self._output.work, pairs, passages, prompts)

    def _say_what_is_used(self, prompts: Mapping[str, str]) -> None:
        if not self._context.group.is_main:
            return
        model_lines = describe_models(self._model, self._teacher, prompts)
        for line in [*self._pairs.notes(), *self._corpus.notes(), *model_lines]:
            self._say(line)

    def _say(self, line: str) -> None:
        if self._context.group.is_main:
            say = self._options.say or logger.info
            say(line)

    def _write_rows(self, found: FoundCandidates) -> tuple[Path, MiningReport]:
        """Select the negatives and write the output. Return an Arrow file of the same rows, and the report."""
        output = self._output
        texts, candidates, selector = found
        found.check_complete()
        builder = RowBuilder(
            texts, selector, self._pairs.columns, self._options.output_format, self._options.output_scores
        )
        builder.report.runtime = self._runtime

        # A Dataset that was returned earlier reopens its file when it is pickled, so other rows get another name.
        made_of = [
            candidates.list_contents(),
            texts.summary.forms_digest,
            self._rules.stored_name,
            self._options.output_format,
            builder.schema.names,
        ]
        arrow_file = output.work / f"rows-{digest_items(made_of)}.arrow"
        with closing(candidates.read_in_order(self._context.scratch)) as ordered:
            output.write_rows(builder.build_rows(ordered), builder.schema, arrow_file)
        output.mark_complete(self._rules, self._options.output_format, builder.report)
        return arrow_file, builder.report

    def _load_rows(self, arrow_file: Path, report: MiningReport) -> Dataset:
        logger.info(f"Mined {report}")
        is_temporary = self._options.output is None
        rows = Dataset.from_file(str(arrow_file), in_memory=is_temporary)
        rows.report = report
        self._context.group.sync()  # before the main process removes a temporary output
        return rows


def _open_pairs(inputs: MiningInputs, output_paths: Sequence[str]) -> PairSource:
    given = inputs.pairs
    if isinstance(given, PairSource):
        return given
    pairs = PairReader(given, inputs.reading, inputs.pair_columns, output_paths)
    if isinstance(given, str | os.PathLike) and Path(given).expanduser().is_dir():
        pairs.leave_out(is_mined)
    return pairs


def _open_corpus(inputs: MiningInputs, output_paths: Sequence[str]) -> PassageSource:
    if isinstance(inputs.corpus, PassageSource):
        return inputs.corpus
    columns = check_column_names("corpus_columns", inputs.corpus_columns)
    return PassageReader(inputs.corpus, inputs.reading, columns, output_paths)


def describe_models(model: SentenceTransformer, teacher: CrossEncoder | None, prompts: Mapping[str, str]) -> list[str]:
    """Return the lines that tell the user which kinds of model, which similarity and which prompts are used."""
    parts = [describe_model(model), f"{Similarity(model).name} similarity"]
    for role, prompt in prompts.items():
        parts.append(f"{role} prompt {prompt!r}" if prompt else f"no {role} prompt")
    lines = [f"Model: {'; '.join(parts)}."]
    if teacher is not None:
        lines.append(f"Teacher: {describe_model(teacher)}.")
    return lines
