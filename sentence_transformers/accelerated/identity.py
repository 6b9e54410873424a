"""The hashes of a model that files of format 1 hold."""

from __future__ import annotations

from sentence_transformers import SentenceTransformer

from .digests import digest_items, digest_tensors


def vocabulary_digest(model: SentenceTransformer) -> str | None:
    """Hash the first tokenizer's words, if it maps them to ids."""
    vocabulary = getattr(getattr(model[0], "tokenizer", None), "get_vocab", lambda: dict[str, int]())()
    return digest_items(sorted(vocabulary, key=vocabulary.__getitem__)) if isinstance(vocabulary, dict) else None


def parameters_digest(model: SentenceTransformer) -> str:
    """Hash all parameters, in any order."""
    return digest_items(sorted(digest_tensors([parameter]) for parameter in model.parameters()))


def lasting_digest(model: SentenceTransformer) -> str:
    """Hash the parameters without those that differ from one load to the next: int8 scales and poolers."""
    kept = (p for name, p in model.named_parameters() if not name.endswith("_scale") and ".pooler." not in name)
    return digest_items(sorted(digest_tensors([parameter]) for parameter in kept))
