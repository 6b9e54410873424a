"""Runs of earlier formats, which go on with the defaults that they began with.

Those up to format 3 validated nothing. Those of formats 1 and 2 also recorded less about their model, scored by
cosine, and did not look for leaks.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from sentence_transformers import SentenceTransformer

from ...digests import digest_items
from ...encoding.api import create_windowed_call
from ...jobs.arrow_files import open_arrow_writer
from ...mining.teacher import identify_teacher
from ...readers.pairs.pair_reader import Pair, PairReader
from ...retrieval.retrieval_set import RetrievalSet
from ...training.fit.metrics import METRICS, SETTINGS
from ...utils.fingerprint import vocabulary_digest
from ...utils.stored_format import Content
from ..data.holding_out import hold_out_queries
from ..data.inputs import digest_pairs
from ..models import RunModels
from ..recipe import Recipe
from ..training.defaults import USUAL_MOMENTUM, Settings, choose_warmup_steps
from ..training.scale import ScoreScale
from .folder import CURVES, RunFolder

_KNOWN_NEGATIVE_COLUMN = re.compile(r"negative(_\d+)?|negatives|neg")
_MODEL_FILE = re.compile(
    r"README\.md|modules\.json|(config|config_sentence_transformers|sentence_\w+_config|router_config)\.json"
    r"|(adapter_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|(pre)?processor_config|vocab)\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|pytorch_model\.bin|chat_template\.jinja"
    r"|vocab\.txt|merges\.txt|(spiece|spm|tokenizer|sentencepiece\.bpe)\.model"
    r"|(generation|wordembedding|whitespacetokenizer|phrasetokenizer|cnn|lstm)_config\.json"
)
_ROWS_COPIED_AT_ONCE = 256
_DEFAULTS = {
    "epochs": 1,
    "learning_rate": 5e-5,
    "temperature": 0.05,
    "num_negatives": 1,
    "negatives_per_row": 1,
    "teacher_weight": 1.0,
    "teacher_temperature": 1.0,
}


def fill_defaults(recipe: Recipe) -> Recipe:
    """Return the recipe that the same arguments stood for up to format 3."""
    defaults: Content = {name: value for name, value in _DEFAULTS.items() if getattr(recipe, name) is None}
    return replace(recipe, select="last", **defaults)


def keep_schedule(settings: Settings, recipe: Recipe, scale: ScoreScale | None) -> Settings:
    """Return the settings with the schedule, the momentum and the temperature of formats up to 4."""
    temperature = settings.temperature
    if scale is not None and recipe.temperature is None:
        temperature = min(max(round(scale.spread / 2, 3), 0.025), 0.05)
    return replace(
        settings,
        scheduler="warmuplinear",
        warmup_steps=choose_warmup_steps(recipe, settings.epochs, settings.steps_per_epoch),
        momentum=USUAL_MOMENTUM,
        temperature=temperature,
    )


def translate_settings(
    settings: Content, stored_settings: Content, models: RunModels, retrieval_set: RetrievalSet, pairs: PairReader
) -> Content:
    """Return today's settings as those formats would have recorded them, to be compared with the stored ones."""
    translated = dict(settings)
    translated["model"] = models.stored_weights
    translated["teacher"] = None if models.teacher is None else digest_items([identify_teacher(models.teacher)])
    translated["data"] = digest_pairs(_read_known_columns(pairs))
    if not retrieval_set.has_ids and stored_settings["evaluation"] != settings["evaluation"]:
        translated["evaluation"] = _digest_held_out_set(pairs)
    return translated


def _digest_held_out_set(pairs: PairReader) -> str:
    """Hash the held-out set as those releases built it: each passage was its own id, and the passages were sorted."""
    held_out = hold_out_queries(partial(_read_known_columns, pairs))  # whose passages include the negatives
    texts = dict(held_out.read_passages())
    gains_by_text = []
    for gains in held_out.gains:
        gains_by_text.append({texts[passage_id]: gain for passage_id, gain in gains.items()})
    passages = [(text, text) for text in sorted(texts.values())]
    return RetrievalSet(held_out.queries, gains_by_text, lambda: passages).digest()


def _was_known(negative_column: str) -> bool:
    return _KNOWN_NEGATIVE_COLUMN.fullmatch(negative_column.strip().casefold()) is not None


def _read_known_columns(pairs: PairReader) -> Iterator[Pair]:
    """Yield the pairs with the negatives whose columns those releases knew."""
    known = copy.copy(pairs)
    known.layouts = []
    for shard, layout in pairs.layouts:
        negatives = tuple(column for column in layout.negatives if _was_known(column))
        known.layouts.append((shard, replace(layout, negatives=negatives)))
    return known.read(with_negatives=True)


def read_trained_pairs(pairs: PairReader, retrieval_set: RetrievalSet) -> Iterator[Pair]:
    """Yield the pairs that those releases trained on. They spared only held-out queries, in their exact spelling."""
    spared = set() if retrieval_set.has_ids else set(retrieval_set.queries)
    return (pair for pair in pairs.read(with_negatives=False) if pair.query not in spared)


def read_prompts(model: SentenceTransformer) -> dict[str, str]:
    """Return the prompts of `encode_query` and `encode_document`, with which those runs trained."""
    prompts = {}
    for role in ("query", "document"):
        call = create_windowed_call(model, None, role, {})
        prompts[role] = call.options.prompt or ""
    return prompts


def have_same_modules(model: SentenceTransformer, saved: SentenceTransformer) -> bool:
    """Compare what training does not change. Those runs recorded only their model's weights."""
    return _describe_structure(model) == _describe_structure(saved)


def _describe_structure(model: SentenceTransformer) -> list[object]:
    first_module, *later_modules = model
    structure: list[object] = [
        model.max_seq_length,
        getattr(first_module, "query_length", None),
        getattr(first_module, "document_length", None),
        model.similarity_fn_name,
        model.truncate_dim,
        read_prompts(model),
        vocabulary_digest(model),
    ]
    for module in later_modules:
        config = module.get_config_dict() if hasattr(module, "get_config_dict") else {}
        structure.append((type(module).__name__, config))
    return structure


def list_run_files(folder: RunFolder) -> list[str]:
    """Recognise a run's files by their names. The run's own list also has whatever the user added while it trained."""
    files = [METRICS, SETTINGS]
    if not folder.has_model:
        return files
    files.append(CURVES)
    for module_folder in _list_module_folders(folder.path):
        for path in module_folder.glob("*"):
            if _MODEL_FILE.fullmatch(path.name) and path.is_file():
                files.append(path.relative_to(folder.path).as_posix())
    return files


def _list_module_folders(model_folder: Path) -> set[Path]:
    """Return the folders of a saved model and of its modules, with those of a router's modules."""
    modules = json.loads((model_folder / "modules.json").read_bytes())
    folders = {model_folder / module["path"] for module in modules}
    folders.add(model_folder)
    routed_folders: set[Path] = set()
    for folder in folders:
        router_config = folder / "router_config.json"
        if router_config.exists():
            module_names = json.loads(router_config.read_bytes())["types"]
            routed_folders.update(folder / name for name in module_names)
    return folders | routed_folders


def restore_rows(folder: RunFolder, were_mined: bool) -> Path:
    """Return an Arrow file of the rows on which an unfinished run began to train."""
    source = folder.mined / "negatives.parquet" if were_mined else folder.pairs
    if not source.exists():
        raise FileNotFoundError(f"The run in {folder.path} cannot go on without {source}. Name a new folder.")
    if not were_mined:
        return source
    arrow_file = folder.rows
    with pq.ParquetFile(source) as file, open_arrow_writer(arrow_file, file.schema_arrow.remove_metadata()) as writer:
        for batch in file.iter_batches(_ROWS_COPIED_AT_ONCE):
            writer.write(batch)
    return arrow_file
