"""Reading a folder in BEIR's layout as a `RetrievalSet`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..readers.documents import join_text
from ..readers.options import DEFAULT_OPTIONS, ReadOptions
from ..readers.pairs.cells import is_number
from ..readers.rows import Fault, raise_fault
from ..readers.shards import find_shards
from ..readers.tables import TableReader
from .retrieval_set import RetrievalSet

RowT = TypeVar("RowT")

TEST_QRELS = ("qrels.tsv", "qrels/test.tsv", "qrels/dev.tsv")
TRAINING_QRELS = ("qrels/train.tsv",)
_NO_HEADER = ReadOptions(header=False)


class _Judgement(NamedTuple):
    query_id: str
    passage_id: str
    gain: float


def read_beir_folder(folder: Path, qrels_names: Sequence[str] = TEST_QRELS) -> RetrievalSet:
    """Read `corpus.jsonl`, `queries.jsonl`, and the first of the qrels that exists: by default test, or else dev."""
    corpus_file = _find_file(folder, "corpus.jsonl")
    queries_file = _find_file(folder, "queries.jsonl")
    qrels_file = _find_file(folder, *qrels_names)

    gains = defaultdict[str, dict[str, float]](dict)
    judged_ids = set()
    for judgement in _read_judgements(qrels_file):  # of two for the same pair, the later one counts
        judged_ids.add(judgement.query_id)
        if judgement.gain > 0:
            gains[judgement.query_id][judgement.passage_id] = judgement.gain
        elif judgement.query_id in gains:
            gains[judgement.query_id].pop(judgement.passage_id, None)
            if not gains[judgement.query_id]:
                del gains[judgement.query_id]
    query_texts = _read_queries(queries_file)
    unknown_ids = gains.keys() - query_texts.keys()
    if unknown_ids:
        raise ValueError(
            f"{qrels_file} names the query {min(unknown_ids)!r}, which is not in {queries_file.name}. "
            "Add the query, or remove its lines."
        )
    if not gains:
        raise ValueError(f"{qrels_file} calls no passage relevant. Give the relevant ones a score above 0.")

    return RetrievalSet(
        queries=[query_texts[query_id] for query_id in gains],
        gains=list(gains.values()),
        read_passages=partial(_read_rows, corpus_file, _parse_passage, ["_id", "text"], optional=["title"]),
        query_ids=list(gains),
        unanswerable=len((judged_ids & query_texts.keys()) - gains.keys()),
    )


def read_wrong_answers(folder: Path, qrels_names: Sequence[str]) -> dict[str, list[str]]:
    """Return the ids of the passages that the qrels have judged and found not relevant, by the query's id."""
    gains = {(query, passage): gain for query, passage, gain in _read_judgements(_find_file(folder, *qrels_names))}
    wrong_answers = defaultdict[str, list[str]](list)
    for (query, passage), gain in gains.items():
        if gain <= 0:
            wrong_answers[query].append(passage)
    return dict(wrong_answers)


def has_file(folder: Path, *names: str) -> bool:
    """Whether the folder has one of these files, compressed or not."""
    return any((folder / f"{name}{suffix}").is_file() for name in names for suffix in ("", ".gz"))


def _read_queries(path: Path) -> dict[str, str]:
    texts: dict[str, str] = {}
    for query_id, text in _read_rows(path, _parse_query, ["_id", "text"]):
        if texts.setdefault(query_id, text) != text:
            raise ValueError(f"{path} gives two queries the id {query_id!r:.80}. Give each its own.")
    return texts


def _find_file(folder: Path, *names: str) -> Path:
    """Return the first of the files that exists, compressed or not."""
    for name in names:
        for path in (folder / name, folder / f"{name}.gz"):
            if path.is_file():
                return path
    raise FileNotFoundError(
        f"{folder} has no {' or '.join(names)}. Name a folder with a corpus, queries and qrels as `evaluation`."
    )


def _read_judgements(path: Path) -> Iterator[_Judgement]:
    numbered_columns = _find_numbered_columns(path)
    if numbered_columns is None:
        return _read_rows(path, _parse_judgement, ["query-id", "corpus-id", "score"])
    return _read_rows(path, _parse_judgement, numbered_columns, options=_NO_HEADER)


def _find_numbered_columns(qrels_file: Path) -> list[str] | None:
    """Return the columns of the query, the passage and the gain if the qrels have no header, or else None.

    Such qrels have BEIR's three columns, or TREC's four, of which the second is not used.
    """
    (shard,) = find_shards(qrels_file)
    numbers = TableReader((), options=_NO_HEADER).column_names(shard)
    if len(numbers) not in (3, 4):
        return None
    columns = [numbers[0], numbers[-2], numbers[-1]]
    first_batch = TableReader(columns, options=_NO_HEADER).first_batch(shard)
    if first_batch is None:
        return None
    first_gain = first_batch.columns[-1][0]
    return columns if is_number(first_gain) else None


def _parse_judgement(query_id: str, passage_id: str, score: str) -> _Judgement:
    if not math.isfinite(float(score)):
        raise ValueError(f"the score is {score!r}, in place of a finite number.")
    return _Judgement(query_id.strip(), passage_id.strip(), float(score))


def _parse_query(query_id: object, text: object) -> tuple[str, str]:
    return join_text([query_id], ["_id"]).strip(), join_text([text], ["text"])


def _parse_passage(text_id: object, text: object, title: object = None) -> tuple[str, str]:
    return join_text([text_id], ["_id"]).strip(), join_text([title, text], ["title", "text"])


def _read_rows(
    path: Path,
    parse: Callable[..., RowT],
    columns: list[str],
    optional: Sequence[str] = (),
    options: ReadOptions = DEFAULT_OPTIONS,
) -> Iterator[RowT]:
    """Yield what `parse` makes of each row's values. An error of `parse` gets the row's place in the file."""
    (shard,) = find_shards(path)
    reader = TableReader(columns, optional=optional, options=options)
    for batch in reader.batches(shard, raise_fault):
        for row, line, values in batch.by_row():
            try:
                parsed = parse(*values)
            except ValueError as error:
                raise ValueError(str(Fault(shard.name, row, line, str(error)))) from None
            yield parsed
