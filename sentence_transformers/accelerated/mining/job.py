"""`mine_negatives`: its arguments, and the order of its stages."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import Accelerator
from datasets import Dataset
from sentence_transformers import CrossEncoder, SentenceTransformer

from ..corpus.documents import names_of
from ..corpus.job import encode_corpus, loaded, on_ranks, workers
from ..corpus.progress import alone, progress
from ..corpus.storage import Location
from ..distributed import launcher
from ..encoding.encoder import Runtime
from ..encoding.engines.pool import devices_for
from ..utils.hashing import digest_items
from ..utils.io import file_lock
from ..utils.logging import logger
from .approximate import Faiss
from .candidates import Results
from .inputs import Pairs, Passages, Reading
from .output import LAYOUTS, Output
from .search import Vectors, search
from .selection import Rules
from .teacher import described, rescore
from .texts import Texts, store_texts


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
    trust_remote_code: bool = False,
    show_progress_bar: bool | None = None,
) -> Dataset:
    """Find hard negatives for pairs of a query and a positive, and return rows for `fit` or a Trainer.

    The options that `mine_hard_negatives` also has mean the same. The result's `report` counts what each rule removed.

    Args:
        model: A model, or its name or path.
        pairs: Files, folders, globs or URLs; a `Dataset`; or a list of pairs.
        corpus: Further passages, given like `pairs` or as a list of texts. The positives are always searched.
        num_negatives: How many to find for each query.
        teacher: A cross-encoder, or its name or path. Its scores then rank and filter the candidates.
        output: A folder or a `.parquet` file. With one, the same call resumes, and reuses what new options allow.
        range_min: Skip so many of the best candidates that pass the other rules.
        range_max: Look no further than this rank. By default enough for the other rules.
        absolute_margin: A negative scores at least so much below the query's worst positive.
        relative_margin: The same, as a share of that positive's score.
        max_score: A negative scores at most this.
        min_score: A negative scores at least this.
        sampling_strategy: Take the best candidates that remain, or draw among them.
        seed: For that draw.
        keep_negatives: Put the negatives that `pairs` has already before the mined ones, and score them too.
        output_format: "list" has a column `negatives`. The others are upstream's, for its own Trainer.
        query_column: By default `query`, `anchor` or `question`.
        positive_column: By default `positive`, `answer` or `pos`.
        corpus_columns: They are joined by a space. By default "text".
        query_prompt: By default the model's query prompt. "" means none.
        corpus_prompt: By default the model's document prompt.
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
        trust_remote_code: Let a model that is given by name run its own code.
        show_progress_bar: By default, when logging is at INFO or below.
    """
    with ExitStack() as stack:
        group, accelerator = stack.enter_context(on_ranks(accelerator))
        limits = absolute_margin, relative_margin, max_score, min_score
        rules = Rules(num_negatives, range_min, range_max, *limits, sampling_strategy, seed)
        if output_format not in LAYOUTS:
            raise ValueError(f"output_format must be one of {', '.join(LAYOUTS)}, got {output_format!r}.")
        show = logger.isEnabledFor(logging.INFO) if show_progress_bar is None else show_progress_bar
        reading = Reading(format, encoding, quoted)
        if group.is_main:  # the other ranks get their texts from it
            given = Pairs(pairs, reading, query_column, positive_column)
            passages = Passages(corpus, reading, names_of("corpus_columns", corpus_columns))
        encoder = loaded(model, trust_remote_code, device="cpu")
        judge = None if teacher is None else loaded(teacher, trust_remote_code, CrossEncoder, device="cpu")
        judged_by = None if judge is None else described(judge)
        faiss = None if faiss_index is None else Faiss(faiss_index, faiss_parameters)
        if faiss is not None:
            faiss.empty(encoder.get_embedding_dimension())
        if len(set(group.all_gather_object((rules, judged_by, faiss)))) > 1:
            raise ValueError("The ranks have different teachers or options.")
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="st-accelerated-")))
        place = group.broadcast_object(lambda: Output(scratch / "output" if output is None else output))
        work = place.work

        def begin() -> Any:
            place.check()
            work.mkdir(parents=True, exist_ok=True)
            stack.enter_context(file_lock(work / "lock", RuntimeError(f"Another job is mining into {output}."), False))
            place.begin()
            return store_texts(work, given.read(keep_negatives), passages)

        summary = alone(group, begin)
        texts = stack.enter_context(closing(Texts(work)))
        rules, k = rules.completed(summary.most_positives, judge is not None)
        sized: dict[str, Any] = {} if batch_size is None else {"batch_size": batch_size}
        with workers(encoder, None, devices, runtime, accelerator) as pool:
            options: dict[str, Any] = {
                "pool": pool,
                "accelerator": accelerator,
                "overwrite": overwrite,
                "show_progress_bar": show,
            }
            embed: Any = partial(encode_corpus, encoder, id_column="id", normalize_embeddings=True, **options, **sized)
            embed(work / "queries", work / "query-vectors", prompt=query_prompt, encode_as="query")
            embed(work / "passages", work / "passage-vectors", prompt=corpus_prompt)
        queries, documents = Vectors(work / "query-vectors"), Vectors(work / "passage-vectors")

        searched = [summary.digest, queries.tag, documents.tag, str(k), encoder.similarity_fn_name, repr(faiss)]
        results = Results(work / f"found-{digest_items(searched)}")
        mine, missing = results.share(summary.queries, group)
        index = None
        if faiss is not None and missing:
            path = work / f"{digest_items([summary.digest, documents.tag, faiss.description])}.faiss"
            alone(group, partial(faiss.build, documents, path))
            index = faiss.read(path)
        own = [launcher.device_of(accelerator)] if accelerator else devices_for(devices, Runtime(runtime))
        distinct = list(dict.fromkeys(map(torch.device, own)))
        with progress(group, show, "Searching", missing, "query", brief=True) as advance:
            search(encoder, queries, documents, mine, k, index, distinct, texts, results, advance)
        if judge is not None:
            found, results = results, Results(work / f"scored-{digest_items([*searched, judged_by])}")
            mine, missing = results.share(summary.queries, group)
            with progress(group, show, "Scoring", missing, "query") as advance:
                rescore(judge, found.of_queries(mine), texts, results, advance, devices, accelerator, sized)

        def end() -> Any:
            # A Dataset that was returned earlier reopens its file when it is pickled, so other rows get another name.
            made_of = results.folder.name, repr(rules), output_format, given.columns
            arrow = work / f"rows-{digest_items(made_of)}.arrow"
            if len(results.missing(summary.queries)):
                raise RuntimeError(f"Some results are missing from {work}. The ranks must share it. Run the job again.")
            with closing(results.in_order(scratch)) as ordered:
                return arrow, place.write(ordered, texts, rules, given.columns, output_format, arrow)

        arrow, report = alone(group, end)
        logger.info(f"Mined {report}")
        rows = Dataset.from_file(str(arrow), in_memory=output is None)
        rows.report = report
        group.sync()  # before the main process removes a temporary output
        return rows
