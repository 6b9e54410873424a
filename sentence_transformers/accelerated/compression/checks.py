"""What the compression functions ask of their `model` argument."""

from __future__ import annotations

from torch import nn


def check_is_model(function: str, model: object) -> None:
    """Refuse what is no sequence of sentence-transformers modules, such as a name or a bare transformers network."""
    if not isinstance(model, nn.Sequential):
        raise TypeError(
            f"{function} takes a SentenceTransformer, not a {type(model).__name__}. "
            "Load the model with SentenceTransformer(name_or_path)."
        )


def class_path(value: object) -> str:
    """The full name of a value's class. Adapter libraries call their layers `Linear` too."""
    return f"{type(value).__module__}.{type(value).__name__}"
