"""Finding out whether a model has its own version of one of `SentenceTransformer`'s methods."""

from __future__ import annotations

from typing import Any

from sentence_transformers import SentenceTransformer

# What stock's pool calls in the parent and in a worker, and what a worker's `_inference` does with each batch.
POOL_METHODS = ("_multi_process", "_multi_process_worker")
BATCH_METHODS = ("_inference", "preprocess")


def _function(owner: Any, name: str) -> Any:
    method = getattr(owner, name, None)
    return getattr(method, "__func__", method)


def overrides(model: SentenceTransformer, *names: str) -> bool:
    """Whether a subclass or an instance attribute replaces one of these methods."""
    return any(_function(model, name) is not _function(SentenceTransformer, name) for name in names)
