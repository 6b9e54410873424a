"""Runs of formats 1 and 2, which recorded less about their model, scored by cosine, and did not look for leaks."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from sentence_transformers import CrossEncoder, SentenceTransformer

from ..digests import digest_items
from ..encoding.api import streaming_call
from ..jobs.arrow_files import writing_arrow
from ..mining.teacher import described
from ..readers.pairs.inputs import Pair, Pairs
from ..training.fit.metrics import METRICS, SETTINGS
from ..utils.fingerprint import vocabulary_digest
from .folder import CURVES, RunFolder, State
from .retrieval import Task, held_out

_NEGATIVES = re.compile(r"negative(_\d+)?|negatives|neg")
_MODEL_FILE = re.compile(
    r"README\.md|modules\.json|(config|config_sentence_transformers|sentence_\w+_config|router_config)\.json"
    r"|(adapter_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|(pre)?processor_config|vocab)\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|pytorch_model\.bin|chat_template\.jinja"
    r"|vocab\.txt|merges\.txt|(spiece|spm|tokenizer|sentencepiece\.bpe)\.model"
    r"|(generation|wordembedding|whitespacetokenizer|phrasetokenizer|cnn|lstm)_config\.json"
)


def prompts_of(model: SentenceTransformer) -> dict[str, str]:
    """Return the prompts of `encode_query` and `encode_document`, with which those runs trained."""
    return {role: streaming_call(model, None, role, {}).options.prompt or "" for role in ("query", "document")}


def _was_known(column: str) -> bool:
    return bool(_NEGATIVES.fullmatch(column.strip().casefold()))


def missed_negatives(pairs: Pairs) -> bool:
    """Whether the pairs have a column of negatives that those releases did not read."""
    return not all(_was_known(name) for _, layout in pairs.layouts for name in layout.negatives)


def pairs_as_read(pairs: Pairs) -> Iterator[Pair]:
    """Yield the pairs with the negatives whose columns those releases knew."""
    known = copy.copy(pairs)
    known.layouts = []
    for shard, layout in pairs.layouts:
        negatives = tuple(filter(_was_known, layout.negatives))
        known.layouts.append((shard, replace(layout, negatives=negatives)))
    return known.read(with_negatives=True)


def changed_settings(
    state: State, settings: dict[str, Any], weights: str, teacher: CrossEncoder | None, task: Task, pairs: Pairs
) -> list[str]:
    """List the stored settings that differ from today's, in the terms of the run's own format."""
    now = settings | {"model": weights, "teacher": teacher and digest_items([described(teacher)])}
    now["data"] = digest_items(pairs_as_read(pairs))
    if not task.has_ids and state["settings"]["evaluation"] != settings["evaluation"]:
        task = held_out(partial(pairs_as_read, pairs))  # whose passages include the negatives
        texts = dict(task.passages())  # which were their own ids
        gains = [{texts[name]: gain for name, gain in each.items()} for each in task.gains]
        now["evaluation"] = Task(
            task.queries, gains, lambda: ((text, text) for text in sorted(texts.values()))
        ).digest()
    return [name for name, value in state["settings"].items() if now.get(name) != value]


def has_same_modules(model: SentenceTransformer, saved: SentenceTransformer) -> bool:
    """Compare what training does not change. Those runs recorded only their model's weights."""

    def outline(each: SentenceTransformer) -> list[Any]:
        modules: list[Any] = [
            (type(module).__name__, getattr(module, "get_config_dict", dict)()) for module in list(each)[1:]
        ]
        length = each.max_seq_length, getattr(each[0], "query_length", None), getattr(each[0], "document_length", None)
        return [modules, length, each.similarity_fn_name, each.truncate_dim, prompts_of(each), vocabulary_digest(each)]

    return outline(model) == outline(saved)


def files_of(folder: RunFolder) -> list[str]:
    """List a run's files by their names. The run's own list also has whatever the user added while it trained."""
    files = [METRICS, SETTINGS]
    if not folder.has_model:
        return files
    modules = json.loads((folder.path / "modules.json").read_bytes())
    places = {folder.path, *(folder.path / module["path"] for module in modules)}
    for router in [place / "router_config.json" for place in places if (place / "router_config.json").exists()]:
        places.update(router.parent / name for name in json.loads(router.read_bytes())["types"])
    found = (path for place in places for path in place.glob("*") if _MODEL_FILE.fullmatch(path.name))
    return [*files, CURVES, *sorted(path.relative_to(folder.path).as_posix() for path in found if path.is_file())]


def trained_pairs(pairs: Iterable[Pair], task: Task) -> Iterator[Pair]:
    spared = set(() if task.has_ids else task.queries)
    return (pair for pair in pairs if pair.query not in spared)


def rows_file(folder: RunFolder, is_mined: bool) -> Path:
    """Return an Arrow file of the rows on which an unfinished run began to train."""
    source = folder.work / "mined" / "negatives.parquet" if is_mined else folder.pairs
    if not source.exists():
        raise FileNotFoundError(f"The run in {folder.path} cannot go on without {source}. Name a new folder.")
    if not is_mined:
        return source
    path = folder.work / "rows.arrow"
    with pq.ParquetFile(source) as file, writing_arrow(path, file.schema_arrow.remove_metadata()) as stream:
        for batch in file.iter_batches(256):
            stream.write(batch)
    return path
