"""Embedding all columns of a training batch in one pass through the backbone."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from types import ModuleType

from torch import Tensor, nn
from transformers.utils import ModelOutput

from ...utils.compat.upstream import embed_columns as stock_embed_columns
from ..features import Features, count_padded_rows, tensor_keys

_UPSTREAM_LOSSES = "sentence_transformers.sentence_transformer.losses."


@dataclass
class MergedColumns:
    """The columns that the model is about to get, one after the other.

    When it gets the first column, the backbone packs and runs them all. It keeps their outputs here, each in its own
    column's shape, so that prompts and pooling stay each column's own.
    """

    columns: list[Features]
    current: int = 0
    outputs: list[ModelOutput] | None = None


merged_columns: ContextVar[MergedColumns | None] = ContextVar("merged_columns", default=None)
_merging: ContextVar[tuple[nn.Module, ...]] = ContextVar("merging", default=())


@contextmanager
def merging_columns(model: nn.Module) -> Iterator[None]:
    """Merge columns for this model, which packs. A DDP wrapper is left out: it expects a pass for each call."""
    token = _merging.set((*_merging.get(), model))
    try:
        yield
    finally:
        _merging.reset(token)


def merges_columns(model: nn.Module) -> bool:
    """Whether this thread is within `merging_columns` for the model."""
    return any(model is each for each in _merging.get())


@wraps(stock_embed_columns)
def embed_columns(model: nn.Module, features_list: Iterable[Features], separate_first: bool = True) -> list[Tensor]:
    columns = list(features_list)
    # MatryoshkaLoss repeats this call and replays the model's outputs by their order, so the features must not decide.
    if merges_columns(model):
        return embed_each(model, columns)
    return stock_embed_columns(model, columns, separate_first)


def embed_each(model: nn.Module, columns: list[Features]) -> list[Tensor]:
    """Call the model on each column. The columns may have different numbers of rows."""
    merged = None
    if merges_columns(model) and _can_merge(columns):
        merged = MergedColumns([dict(column) for column in columns])
    vectors = []
    token = merged_columns.set(merged)
    try:
        for index, column in enumerate(columns):
            if merged is not None:
                merged.current = index
            vectors.append(model(column)["sentence_embedding"])
    finally:
        merged_columns.reset(token)
    return vectors


def _can_merge(columns: list[Features]) -> bool:
    """Whether all columns are padded batches with the same kinds of tensors."""
    key_sets = {frozenset(tensor_keys(column)) for column in columns}
    return len(key_sets) == 1 and all(count_padded_rows(column) for column in columns)


def modules_that_embed_columns() -> list[ModuleType]:
    """Return the modules of upstream's losses that have imported `embed_columns`."""
    losses = (module for name, module in list(sys.modules.items()) if name.startswith(_UPSTREAM_LOSSES))
    return [module for module in losses if vars(module).get("embed_columns") is stock_embed_columns]
