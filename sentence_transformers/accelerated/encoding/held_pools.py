"""Keeping a pool that is an attribute of its own model, as in `self.pool = ...`, out of the model's identity."""

from __future__ import annotations

from typing import Any

from sentence_transformers import SentenceTransformer

from ..identity import model_digest
from ..overrides import twin


def is_pool(value: Any) -> bool:
    return isinstance(value, dict) and {"input", "output", "processes"} <= value.keys()


def digest_without_pools(model: SentenceTransformer) -> str:
    """Return `model_digest`, the same before and after an attribute that was unset or None gets a pool."""
    bare = twin(model)
    for name, value in list(vars(bare).items()):
        if is_pool(value) or (value is None and "pool" in name and not hasattr(type(model), name)):
            del vars(bare)[name]
    return model_digest(bare)
