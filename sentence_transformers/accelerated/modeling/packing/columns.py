"""Embedding all columns of a training batch in one pass through the backbone."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ...utils.compat import embed_columns as stock_embed_columns
from ..features import Features, padded_rows

_UPSTREAM_LOSSES = "sentence_transformers.sentence_transformer.losses."


@dataclass
class Together:
    """The columns that the model is about to get, one after the other.

    With the first, the backbone packs and runs them all. It keeps their outputs, each in its own column's shape, so
    that prompts and pooling stay each column's own.
    """

    columns: list[Features]
    current: int = 0
    outputs: list[Any] | None = None


together: ContextVar[Together | None] = ContextVar("together", default=None)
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
    return any(model is each for each in _merging.get())


@wraps(stock_embed_columns)
def embed_columns(model: nn.Module, features_list: Iterable[Features], separate_first: bool = True) -> list[Tensor]:
    columns = list(features_list)
    # MatryoshkaLoss repeats this call and replays the model's outputs by their order, so the features must not decide.
    return embed_each(model, columns) if merges_columns(model) else stock_embed_columns(model, columns, separate_first)


def embed_each(model: nn.Module, columns: list[Features]) -> list[Tensor]:
    """Call the model on each column. They may have different numbers of rows."""
    keys = {frozenset(key for key, value in column.items() if isinstance(value, Tensor)) for column in columns}
    merge = merges_columns(model) and len(keys) == 1 and all(map(padded_rows, columns))
    announced, vectors = Together(list(map(dict, columns))), []
    token = together.set(announced if merge else None)
    try:
        for announced.current, column in enumerate(columns):
            vectors.append(model(column)["sentence_embedding"])
    finally:
        together.reset(token)
    return vectors


def modules_that_embed_columns() -> list[ModuleType]:
    """Return the modules of upstream's losses that have imported `embed_columns`."""
    losses = (module for name, module in list(sys.modules.items()) if name.startswith(_UPSTREAM_LOSSES))
    return [module for module in losses if vars(module).get("embed_columns") is stock_embed_columns]
