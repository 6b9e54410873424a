"""Noticing that a model has changed."""

from __future__ import annotations

from typing import Any

from sentence_transformers import SentenceTransformer

from .digests import digest_items, digest_tensors

_PLAIN = (str, int, float, bool, type(None))
_IRRELEVANT = ("training", "name_or_path", "model_name_or_path")


def vocabulary_digest(model: SentenceTransformer) -> str | None:
    vocabulary: Any = getattr(getattr(model[0], "tokenizer", None), "get_vocab", dict)()
    return digest_items(sorted(vocabulary, key=vocabulary.__getitem__)) if isinstance(vocabulary, dict) else None


def parameters_digest(model: SentenceTransformer) -> str:
    """For storing: it depends neither on the order of the parameters nor on buffers, which libraries rearrange."""
    return digest_items(sorted(digest_tensors([parameter]) for parameter in model.parameters()))


def lasting_digest(model: SentenceTransformer) -> str:
    """Without what differs from one load to the next: int8 scales, and a pooler that the checkpoint lacks."""
    kept = (p for name, p in model.named_parameters() if not name.endswith("_scale") and ".pooler." not in name)
    return digest_items(sorted(digest_tensors([parameter]) for parameter in kept))


def model_digest(model: SentenceTransformer) -> str:
    """The settings that users change on a loaded model, and the weights: version counters miss `.data`."""
    tokenizer = getattr(model[0], "tokenizer", None)
    settings: list[Any] = [model.max_seq_length, getattr(model[0], "processing_kwargs", None)]
    settings += [getattr(tokenizer, name, None) for name in ("padding_side", "truncation_side", "pad_token_id")]
    settings.append(len(tokenizer) if hasattr(tokenizer, "added_tokens_decoder") else None)  # type: ignore[arg-type]
    for module in list(model.modules())[1:]:
        settings.append(type(module).__name__)
        settings += [item for item in sorted(vars(module).items()) if _is_setting(*item)]
    return digest_items([digest_tensors([*model.parameters(), *model.buffers()]), repr(settings)])


def _is_setting(name: str, value: Any) -> bool:
    """Private attributes are mostly caches; LoRA's choice of adapters is the exception."""
    if name in _IRRELEVANT or (name.startswith("_") and "adapter" not in name):
        return False
    values = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else [value]
    return all(isinstance(each, _PLAIN) for each in values)
