"""The rows and the loss for each kind of model and data."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.losses import CoSENTLoss, MatryoshkaLoss
from sentence_transformers.util import pairwise_dot_score, pairwise_euclidean_sim
from torch import nn

from ...jobs.arrow_files import read_arrow_rows, write_arrow_rows
from ...losses import GatheredInBatchNegativesLoss, InBatchPlusHardNegativesLoss
from ...losses.pair_scores import PairScoreLoss
from ..models import list_smaller_sizes
from ..recipe import Recipe
from .defaults import Settings
from .similarity_loss import OwnSimilarityLoss

_LABELLED_SCHEMA = pa.schema({"query": pa.string(), "passage": pa.string(), "label": pa.float32()})


def write_graded_pairs(rows: Path, target: Path) -> None:
    """Write each pair with its grade, scaled to lie between 0 and 1."""
    write_arrow_rows(target, _scale_grades(rows), _LABELLED_SCHEMA)


def write_labelled_pairs(rows: Path, target: Path, most_negatives: int | None) -> int:
    """Write each positive with the label 1 and each negative with 0. Return how many positives are left out.

    Those are the ones without a negative. Their retriever has put them below all its candidates, so they are likely
    mismatched, and a reranker would never be shown them.
    """
    has_negatives = [bool(row["negatives"]) for row in read_arrow_rows(rows)]
    if not any(has_negatives):
        raise ValueError(
            "A reranker needs negatives, and no query has any. Give some, or mine them with `num_negatives` above 0 "
            "and a lower `relative_margin`."
        )
    write_arrow_rows(target, _label_passages(rows, most_negatives), _LABELLED_SCHEMA)
    return has_negatives.count(False)


def _scale_grades(rows: Path) -> Iterator[tuple[str, str, float]]:
    grades = np.fromiter((row["scores"][0] for row in read_arrow_rows(rows)), np.float64)
    scaled = (grades - grades.min()) / (np.ptp(grades) or 1)
    for row, label in zip(read_arrow_rows(rows), scaled.tolist()):
        yield row["query"], row["positive"], label


def _label_passages(rows: Path, most_negatives: int | None) -> Iterator[tuple[str, str, float]]:
    for row in read_arrow_rows(rows):
        if row["negatives"]:
            yield row["query"], row["positive"], 1.0
        for negative in row["negatives"][:most_negatives]:
            yield row["query"], negative, 0.0


def build_reranker_loss(model: CrossEncoder, rows: Dataset, is_graded: bool) -> nn.Module:
    """Return a binary cross-entropy, in which all positives together weigh as much as all negatives."""
    if is_graded:
        return PairScoreLoss(model, None, None)
    positives = float(rows.data["label"].to_numpy().sum())
    weight = torch.tensor((len(rows) - positives) / positives)
    return PairScoreLoss(model, nn.BCEWithLogitsLoss(pos_weight=weight), None)


def build_dense_loss(
    recipe: Recipe, settings: Settings, model: SentenceTransformer, is_graded: bool, typical_length: float | None
) -> nn.Module:
    """Return a loss on cosines, or, given the typical length of the model's vectors, on its own similarity."""
    assert settings.temperature is not None
    if is_graded:
        loss = _build_graded_loss(model, settings.temperature, typical_length)
    else:
        loss = _build_contrastive_loss(recipe, settings, model, typical_length)
    sizes = list_smaller_sizes(recipe, model)
    return MatryoshkaLoss(model, loss, [model.get_embedding_dimension(), *sizes]) if sizes else loss


def _build_graded_loss(model: SentenceTransformer, temperature: float, typical_length: float | None) -> nn.Module:
    if typical_length is None:
        return CoSENTLoss(model, 1 / temperature)
    if model.similarity_fn_name == "dot":
        return CoSENTLoss(model, 1 / (temperature * typical_length**2), pairwise_dot_score)
    return CoSENTLoss(model, 1 / (temperature * typical_length), pairwise_euclidean_sim)


def _build_contrastive_loss(
    recipe: Recipe, settings: Settings, model: SentenceTransformer, typical_length: float | None
) -> nn.Module:
    options: dict[str, Any] = {
        "include_hard_negatives": True,
        "false_negative_margin": recipe.false_negative_margin,
        "temperature": settings.temperature,
        "mini_batch_size": recipe.mini_batch_size,
        "mini_batch_num_tokens": recipe.mini_batch_num_tokens,
        "symmetric": recipe.symmetric,
    }
    hard_term = recipe.hard_term
    if settings.teacher is not None:
        options.update(settings.teacher._asdict())
        # A negative that the teacher has masked must not come back among the candidates of the batch.
        options["include_hard_negatives"] = settings.teacher.teacher_margin is None
        hard_term = True
    if typical_length is not None:
        return OwnSimilarityLoss(model, typical_length, hard_term, **options)
    if hard_term:
        return InBatchPlusHardNegativesLoss(model, **options)
    return GatheredInBatchNegativesLoss(model, **options)
