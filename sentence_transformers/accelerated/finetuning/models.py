"""Loading the model and the teacher of a run, and getting them ready for it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import nn

from ..jobs.context import JobContext
from ..mining.teacher import check_teacher
from ..storage.folder import Location
from ..utils.checks import checked_count
from ..utils.fingerprint import lasting_digest
from .recipe import Recipe
from .training import check_trainable


@dataclass(frozen=True)
class RunModels:
    """The model that a run trains, and its teacher."""

    model: SentenceTransformer
    teacher: CrossEncoder | None
    stored_weights: str  # their digest, before half precision was converted to fp32
    was_half_precision: bool


def load_run_models(
    context: JobContext,
    recipe: Recipe,
    given_model: SentenceTransformer | Location,
    given_teacher: CrossEncoder | Location | None,
    max_seq_length: int | None,
) -> RunModels:
    """Load both models on the CPU, and refuse one that the recipe cannot use."""
    model = context.load_model(given_model)
    check_trainable(recipe, model)
    if max_seq_length is not None:
        _set_max_seq_length(model, max_seq_length)
    stored_weights = lasting_digest(model)
    was_half_precision = convert_half_to_fp32(model)
    teacher = None
    if given_teacher is not None:
        teacher = context.load_cross_encoder(given_teacher)
        prepare_teacher(teacher, max_seq_length)
    return RunModels(model, teacher, stored_weights, was_half_precision)


def prepare_teacher(teacher: CrossEncoder, max_seq_length: int | None) -> None:
    """Make the teacher give logits, for no more of a pair than the student reads."""
    check_teacher(teacher)
    teacher.activation_fn = nn.Identity()
    if max_seq_length is not None:
        teacher.max_seq_length = min(teacher.max_seq_length, 2 * max_seq_length)


def convert_half_to_fp32(model: SentenceTransformer) -> bool:
    """Convert a model in half precision as training would, so that both of its scores are of one kind.

    Return whether the model was converted. One with frozen weights in half precision is not.
    """
    half = [weight for weight in model.parameters() if weight.dtype in (torch.float16, torch.bfloat16)]
    if not half or not all(weight.requires_grad for weight in half):
        return False
    model.float()
    return True


def _set_max_seq_length(model: SentenceTransformer, tokens: int) -> None:
    checked_count("max_seq_length", tokens, least=3)
    positions = _count_positions(model[0])
    if positions is not None and tokens > positions:
        raise ValueError(f"`max_seq_length` is {tokens}, but the model has {positions} positions. Lower it.")
    model.max_seq_length = tokens


def _count_positions(transformer: nn.Module) -> int | None:
    """Return how many tokens a model's first module can read, or None if it states no limit."""
    config = getattr(transformer, "config", None)
    positions = getattr(config, "max_position_embeddings", None)
    network = getattr(transformer, "model", None)
    embeddings = getattr(network, "embeddings", None)
    padding_index = getattr(embeddings, "padding_idx", None)
    if positions is None or padding_index is None:
        return positions
    return positions - (padding_index + 1)  # RoBERTa's positions begin after the padding's
