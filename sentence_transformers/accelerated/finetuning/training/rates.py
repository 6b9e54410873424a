"""The learning rate of a transformer's token embeddings."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

_MOST_EMBEDDING_RATE_FACTOR = 20
_MOST_EMBEDDING_NOISE = 6e-3  # the rate times the root of the steps


def check_has_token_embeddings(model: nn.Module) -> None:
    if next(_find_token_embeddings(model), None) is None:
        raise ValueError(
            "`embedding_learning_rate` is for a transformer's token embeddings, and none were found in this model. "
            "Set the rate of all its weights with `learning_rate`."
        )


def name_embedding_rates(model: nn.Module, rate: float) -> dict[str, float]:
    """Return the `learning_rates` of `fit` that give the token embeddings this rate."""
    embedding_ids = {id(parameter) for parameter in _find_token_embeddings(model)}
    rates = {}
    for name, parameter in model.named_parameters():
        if id(parameter) in embedding_ids and parameter.requires_grad:
            ending = ".".join(name.split(".")[-2:])  # such as word_embeddings.weight
            rates[f".{ending}"] = rate
    return rates


def default_embedding_rate(learning_rate: float, steps: int) -> float:
    # A short run meets a token in few steps, so its row hardly moves at the rate of the other weights. Adam's noise
    # adds up as the root of the steps, and the limit keeps that sum the same in a long run.
    noise_limit = _MOST_EMBEDDING_NOISE / math.sqrt(max(1, steps))
    raised_rate = min(_MOST_EMBEDDING_RATE_FACTOR * learning_rate, noise_limit)
    return max(learning_rate, raised_rate)


def _find_token_embeddings(model: nn.Module) -> Iterator[nn.Parameter]:
    for module in model.modules():
        if not isinstance(module, PreTrainedModel):
            continue
        try:
            table = module.get_input_embeddings()
        except (NotImplementedError, AttributeError):  # it reads no tokens, or holds models that do
            continue
        if isinstance(table, nn.Embedding):
            yield from table.parameters()
