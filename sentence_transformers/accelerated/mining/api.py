"""`mine_negatives`: its arguments, and the order of its stages."""

from __future__ import annotations

import logging
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from accelerate import Accelerator
from datasets import Dataset
from sentence_transformers import CrossEncoder, SentenceTransformer

from ..corpus.job import on_ranks
from ..digests import digest_items
from ..jobs.arrow_files import refuse_inputs_in
from ..jobs.loading import load_model
from ..jobs.progress import alone
from ..readers.documents import names_of
from ..readers.options import ReadOptions
from ..readers.pairs.columns import NamedColumns
from ..readers.pairs.forms import Copies, TokenKeys
from ..readers.pairs.inputs import Pairs, PairSource
from ..readers.pairs.passages import Passages, PassageSource
from ..storage.folder import Location
from ..utils.io import file_lock
from ..utils.logging import logger
from .faiss_index import Faiss
from .job import Stages, describe_models
from .output import LAYOUTS, MinedRows, Output, Report, is_mined
from .selection import Rules, Selection
from .texts import Summary, Texts, store_texts


def mine_negatives(
    model: SentenceTransformer | Location,
    pairs: Any,
    corpus: Any = None,
    num_negatives: int = 7,
    teacher: CrossEncoder | Location | None = None,
    *,
    output: Location | None = None,
    range_min: int = 0,
    range_max: int | None = None,
    absolute_margin: float | None = None,
    relative_margin: float | None = None,
    max_score: float | None = None,
    min_score: float | None = None,
    sampling_strategy: Literal["top", "random"] = "top",
    seed: int = 0,
    keep_negatives: bool = False,
    output_format: Literal["list", "n-tuple", "triplet"] = "list",
    query_column: str | None = None,
    positive_column: str | None = None,
    negative_columns: str | Sequence[str] | None = None,
    label_column: str | None = None,
    corpus_columns: str | Sequence[str] | None = None,
    query_prompt: str | None = None,
    corpus_prompt: str | None = None,
    faiss_index: str | None = None,
    faiss_parameters: str = "",
    overwrite: bool = False,
    runtime: Location = "torch",
    devices: Sequence[str] | None = None,
    accelerator: Accelerator | None = None,
    batch_size: int | None = None,
    format: str | None = None,
    encoding: str | None = None,
    quoted: bool | None = None,
    header: bool = True,
    trust_remote_code: bool = False,
    show_progress_bar: bool | None = None,
    say: Callable[[str], object] | None = None,
) -> Dataset:
    """Find hard negatives for pairs of a query and a positive, and return rows for `fit` or a Trainer.

    The options that `mine_hard_negatives` also has mean the same. The result's `report` counts what each rule removed.

    Args:
        model: A model, or its name or path.
        pairs: Files, folders, globs or URLs; a `Dataset`; or a list of pairs.
        corpus: Further passages, given like `pairs` or as a list of texts. The positives are always searched.
        num_negatives: How many to find for each query.
        teacher: A cross-encoder, or its name or path. Its scores then rank and filter the candidates, and
            the column `scores` holds its logits.
        output: A folder or a `.parquet` file. With one, the same call resumes, and reuses what new options allow.
        range_min: Skip so many of the best candidates that pass the other rules.
        range_max: Look no further than this rank. By default enough for the other rules.
        absolute_margin: A negative scores at least so much below the query's worst positive.
        relative_margin: The same, as a share of that positive's score.
        max_score: A negative scores at most this.
        min_score: A negative scores at least this.
        sampling_strategy: Take the best candidates that remain, or draw among them.
        seed: For that draw.
        keep_negatives: Put the negatives and wrong answers that `pairs` has before the mined ones, and score them too.
        output_format: "list" has a column `negatives`. The others are upstream's, for its own Trainer.
        query_column: By default `query`, `anchor` or `question`.
        positive_column: By default `positive`, `answer` or `pos`.
        negative_columns: By default those with a usual name. Naming some implies `keep_negatives`. "" means none.
        label_column: 1 marks a right answer and 0 a wrong one. By default `label` or its like. "" means none.
        corpus_columns: They are joined by a space. By default "text".
        query_prompt: By default that of an existing output, or else the model's query prompt. "" means none.
        corpus_prompt: Likewise for the passages.
        faiss_index: Such as "HNSW32", for an approximate search with that index of FAISS's `index_factory`.
        faiss_parameters: Its search parameters, such as "efSearch=128" or "nprobe=32".
        overwrite: Replace the output's vectors if they come from another model or prompt.
        runtime: As for `encode_corpus`, like all arguments that follow. It does not apply to the teacher.
        devices: One for each worker.
        accelerator: Its ranks divide the work, and must share `output`.
        batch_size: The most texts in one pass through a model.
        format: lines, csv, tsv, jsonl or parquet, for both `pairs` and `corpus`.
        encoding: As for `read_records`.
        quoted: As for `read_records`.
        header: False for CSV and TSV files whose first line is a row. Their columns are named "1", "2" and so on.
        trust_remote_code: Let a model that is given by name run its own code.
        show_progress_bar: By default, when logging is at INFO or below.
        say: Gets the lines that tell which columns, prompts and models are used. By default they are logged at INFO.
    """
    with ExitStack() as stack:
        group, accelerator = stack.enter_context(on_ranks(accelerator))
        limits = absolute_margin, relative_margin, max_score, min_score
        rules = Rules(num_negatives, range_min, range_max, *limits, sampling_strategy, seed)
        if output_format not in LAYOUTS:
            raise ValueError(f"output_format must be one of {', '.join(LAYOUTS)}, got {output_format!r}.")
        show = logger.isEnabledFor(logging.INFO) if show_progress_bar is None else show_progress_bar
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="st-accelerated-")))
        place = group.broadcast_object(lambda: Output(scratch / "output" if output is None else output))
        reading = ReadOptions(format, encoding, quoted, header)

        def open_inputs() -> None:
            nonlocal pairs, corpus
            place.check()
            refuse_inputs_in([place.file, place.work], [model, teacher])
            if not isinstance(pairs, PairSource):
                is_folder = isinstance(pairs, str | os.PathLike) and Path(pairs).expanduser().is_dir()
                pairs = Pairs(
                    pairs,
                    reading,
                    NamedColumns(query_column, positive_column, negative_columns, label_column),
                    place.paths,
                )
                if is_folder:
                    pairs.leave_out(is_mined)
            if not isinstance(corpus, PassageSource):
                corpus = Passages(corpus, reading, names_of("corpus_columns", corpus_columns), place.paths)

        alone(group, open_inputs)  # the other ranks get their texts from the main process
        encoder = load_model(model, trust_remote_code, device="cpu")
        scorer = None if teacher is None else load_model(teacher, trust_remote_code, CrossEncoder, device="cpu")
        faiss = None if faiss_index is None else Faiss(faiss_index, faiss_parameters)
        stages = Stages(encoder, scorer, faiss, place.work, group, accelerator, devices, runtime, batch_size, show)
        stages.check_agreement(rules)

        def begin() -> tuple[Summary, dict[str, str]]:
            place.work.mkdir(parents=True, exist_ok=True)
            busy = RuntimeError(f"Another job is mining into {output}.")
            stack.enter_context(file_lock(place.work / "lock", busy, False))
            place.begin()
            keeps = keep_negatives or bool(NamedColumns(negatives=negative_columns).negative_names)
            prompts = stages.prompts(query_prompt, corpus_prompt, overwrite)
            return store_texts(place.work, pairs.read(keeps), chain(corpus, pairs.wrong_answers()), prompts), prompts

        summary, prompts = alone(group, begin)
        texts = stack.enter_context(closing(Texts(place.work)))
        if group.is_main:
            for note in (*pairs.notes(), *corpus.notes(), *describe_models(encoder, scorer, prompts)):
                (say or logger.info)(note)
        last_ranks, depths = rules.reach(summary, scorer is not None)
        results = stages.candidates(summary, texts, prompts, depths, overwrite)

        def end() -> tuple[Path, Report]:
            if len(results.missing(summary.queries)):
                raise RuntimeError(
                    f"Some results are missing from {place.work}. The ranks must share it. Run it again."
                )
            copies = Copies(texts.passage, TokenKeys(encoder, "document", prompts["document"]))
            report = Report(dropped=Counter({"repeated pairs": summary.pairs - int(summary.positives.sum())}))
            rows = MinedRows(texts, Selection(rules, last_ranks, copies), pairs.columns, output_format, report)
            # A Dataset that was returned earlier reopens its file when it is pickled, so other rows get another name.
            made_of = results.version(), summary.forms_digest, repr(rules), output_format, pairs.columns
            arrow = place.work / f"rows-{digest_items(made_of)}.arrow"
            with closing(results.in_order(scratch)) as ordered:
                place.write(rows, ordered, arrow)
            return arrow, report

        arrow, report = alone(group, end)
        logger.info(f"Mined {report}")
        rows = Dataset.from_file(str(arrow), in_memory=output is None)
        rows.report = report
        group.sync()  # before the main process removes a temporary output
        return rows
