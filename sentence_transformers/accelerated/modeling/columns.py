"""Embedding all columns of a small training batch in one forward pass."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import ModuleType

from torch import Tensor, nn

from ..utils.compat import embed_columns as stock_embed_columns
from .features import Features

_MOST_TOKENS = 2048  # with padding. Larger columns fill a forward pass each.
_UPSTREAM_LOSSES = "sentence_transformers.sentence_transformer.losses."
_merging: ContextVar[tuple[nn.Module, ...]] = ContextVar("merging", default=())


@contextmanager
def merging_columns(model: nn.Module) -> Iterator[None]:
    """Merge columns for this model, which packs. A DDP wrapper is left out: its ranks must make equally many passes."""
    token = _merging.set((*_merging.get(), model))
    try:
        yield
    finally:
        _merging.reset(token)


@wraps(stock_embed_columns)
def embed_columns(model: nn.Module, features_list: Iterable[Features], separate_first: bool = True) -> list[Tensor]:
    columns = list(features_list)
    merge = any(model is each for each in _merging.get()) and _are_small_and_alike(columns)
    return stock_embed_columns(model, columns, separate_first and not merge)


def _are_small_and_alike(columns: list[Features]) -> bool:
    if len(columns) < 2 or not all(isinstance(column.get("attention_mask"), Tensor) for column in columns):
        return False
    masks = [column["attention_mask"] for column in columns]
    if len(masks) * max(mask.numel() for mask in masks) > _MOST_TOKENS or len({len(mask) for mask in masks}) > 1:
        return False
    first, *others = settings = [
        {key: None if getattr(value, "shape", None) == mask.shape else value for key, value in column.items()}
        for column, mask in zip(columns, masks)
    ]
    plain = all(isinstance(value, str | int | None) for each in settings for value in each.values())
    return plain and all(each == first for each in others)


def modules_that_embed_columns() -> list[ModuleType]:
    """Return the modules of upstream's losses that have imported `embed_columns`."""
    losses = (module for name, module in list(sys.modules.items()) if name.startswith(_UPSTREAM_LOSSES))
    return [module for module in losses if vars(module).get("embed_columns") is stock_embed_columns]
