"""Choosing the settings that a `Recipe` leaves open, by the model and the data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from datasets import Dataset
from sentence_transformers import CrossEncoder
from sentence_transformers.base.model import BaseModel
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from ..recipe import Recipe
from .rates import default_embedding_rate
from .scale import ScoreScale

_RATE = 1e-4  # for a model of `_RATE_WIDTH`; a wider one gets less
_RATE_WIDTH = 384
_RERANKER_RATE = 2e-5
_STATIC_RATE = 1e-2
_LORA_RATE_FACTOR = 10
_TEMPERATURE_BY_SPREAD = 0.65
_TEMPERATURES = (0.025, 0.07)  # the lowest and the highest
_MOST_EPOCHS = 10
_MOST_EPOCHS_OF_LARGE_DATA = 3
_STEPS_OF_LARGE_DATA = 1000  # in an epoch
_MOST_WARMUP_STEPS = 500
_STEPS_OF_A_SHORT_RUN = 24
USUAL_MOMENTUM = 0.9
_MOMENTUM_SPAN = 0.1  # the share of a run's steps that Adam's momentum may average
_VALIDATIONS_AN_EPOCH = 4
_STEPS_BETWEEN_VALIDATIONS = (20, 1000)  # the fewest and the most, apart from the one after each epoch
_FEWEST_STEPS_OF_PATIENCE = 20

_RERANKER_NEGATIVES = 3
_TEACHER_CANDIDATES = 15
_TEACHER_NEGATIVES_PER_ROW = 3
_TEACHER_WEIGHT = 1.0
# As shares of the range of the teacher's scores.
_TEACHER_TEMPERATURE = 0.15
_TEACHER_MARGIN = 0.4


class TeacherSettings(NamedTuple):
    """The arguments of the loss that concern a teacher's scores."""

    teacher_weight: float
    teacher_temperature: float
    teacher_margin: float | None


@dataclass(frozen=True)
class Settings:
    """The values with which a run trains."""

    epochs: float
    steps_per_epoch: int
    scheduler: str
    warmup_steps: int
    momentum: float  # Adam's first beta
    learning_rate: float
    embedding_learning_rate: float
    temperature: float | None  # a reranker has none
    negatives_per_row: int
    teacher: TeacherSettings | None

    @property
    def most_steps(self) -> int:
        return math.ceil(self.epochs * self.steps_per_epoch)

    @property
    def validation_steps(self) -> int:
        """The steps between two validations within an epoch, or 0 if the one at its end is enough."""
        fewest, most = _STEPS_BETWEEN_VALIDATIONS
        validations = min(self.steps_per_epoch // fewest, _VALIDATIONS_AN_EPOCH)
        return min(math.ceil(self.steps_per_epoch / validations), most) if validations > 1 else 0

    @property
    def patience(self) -> int:
        """How many validations in a row without a gain end the run."""
        if self.validation_steps:
            return _VALIDATIONS_AN_EPOCH
        return max(2, math.ceil(_FEWEST_STEPS_OF_PATIENCE / self.steps_per_epoch))


def choose_num_negatives(
    recipe: Recipe, is_reranker: bool, has_teacher: bool, has_scores: bool, is_graded: bool
) -> int | None:
    """Return how many negatives to mine for each query, or None to find them in the order of the rows."""
    if is_graded:
        return 0
    if recipe.num_negatives is not None:
        return recipe.num_negatives
    if is_reranker:
        return _RERANKER_NEGATIVES
    if has_teacher:
        return _TEACHER_CANDIDATES
    return 0 if has_scores else None  # a mined negative would have no score


def choose_settings(
    recipe: Recipe,
    model: BaseModel,
    rows: Dataset,
    scale: ScoreScale | None,
    learns_scores: bool = False,
    epochs_in_time: float | None = None,
) -> Settings:
    """Take each value from the recipe, or else choose it.

    `learns_scores` says that the rows' scores are a teacher's. `epochs_in_time` estimates how many fit the time.
    """
    steps_per_epoch = math.ceil(len(rows) / recipe.batch_size)
    epochs = recipe.epochs or _choose_epochs(recipe, steps_per_epoch)
    most_steps = math.ceil(epochs * steps_per_epoch)
    if epochs_in_time is not None:
        most_steps = min(most_steps, math.ceil(epochs_in_time * steps_per_epoch))
    # Without `epochs`, the run will probably end long before its last one.
    expected_steps = most_steps if recipe.epochs else steps_per_epoch
    warmup_steps = min(choose_warmup_steps(recipe, epochs, steps_per_epoch), expected_steps // 4)
    # A warm-up and a decay would leave a short run few steps at its full rate.
    if expected_steps < _STEPS_OF_A_SHORT_RUN:
        warmup_steps = 0
    decays = most_steps >= _STEPS_OF_A_SHORT_RUN

    learning_rate = recipe.learning_rate or _choose_learning_rate(recipe, model)
    embedding_rate = recipe.embedding_learning_rate
    if embedding_rate is None:
        embedding_rate = default_embedding_rate(learning_rate, expected_steps)
    teacher = _choose_teacher_settings(recipe, rows) if learns_scores and recipe.teacher_weight != 0 else None
    return Settings(
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        scheduler="warmuplinear" if decays else "warmupconstant",
        warmup_steps=warmup_steps,
        momentum=_choose_momentum(expected_steps),
        learning_rate=learning_rate,
        embedding_learning_rate=embedding_rate,
        temperature=None if scale is None else recipe.temperature or _choose_temperature(scale),
        negatives_per_row=recipe.negatives_per_row or (1 if teacher is None else _TEACHER_NEGATIVES_PER_ROW),
        teacher=teacher,
    )


def _choose_epochs(recipe: Recipe, steps_per_epoch: int) -> int:
    if recipe.select == "last":
        return 1
    return _MOST_EPOCHS if steps_per_epoch < _STEPS_OF_LARGE_DATA else _MOST_EPOCHS_OF_LARGE_DATA


def choose_warmup_steps(recipe: Recipe, epochs: float, steps_per_epoch: int) -> int:
    most_steps = math.ceil(epochs * steps_per_epoch)
    if recipe.epochs is not None:
        return most_steps // 10
    return min(max(2, steps_per_epoch // 4), _MOST_WARMUP_STEPS, most_steps - 1)


def _choose_momentum(steps: int) -> float:
    """Keep it low in a short run. At 0.9 a gradient takes some 20 steps to act, so the last batches would be lost."""
    averaged_steps = max(_MOMENTUM_SPAN * steps, 1)
    return min(round(1 - 1 / averaged_steps, 2), USUAL_MOMENTUM)


def _choose_learning_rate(recipe: Recipe, model: BaseModel) -> float:
    """Adam moves each weight by about the rate, which changes a layer's output the more, the wider the layer is."""
    if isinstance(model[0], StaticEmbedding):
        return _STATIC_RATE
    rate = _RERANKER_RATE if isinstance(model, CrossEncoder) else _RATE
    config = getattr(model.transformers_model, "config", None)
    rate *= _RATE_WIDTH / max(getattr(config, "hidden_size", 0), _RATE_WIDTH)
    return rate if recipe.lora is None else _LORA_RATE_FACTOR * rate


def _choose_temperature(scale: ScoreScale) -> float:
    """Round it, so that the last digits of the measurement do not matter."""
    lowest, highest = _TEMPERATURES
    return min(max(round(_TEMPERATURE_BY_SPREAD * scale.spread, 3), lowest), highest)


def _choose_teacher_settings(recipe: Recipe, rows: Dataset) -> TeacherSettings:
    """Scale by the range between the 1st and the 99th percentile, so that logits and probabilities both serve."""
    weight = recipe.teacher_weight or _TEACHER_WEIGHT
    if recipe.teacher_temperature is not None:
        return TeacherSettings(weight, recipe.teacher_temperature, None)
    scores = np.concatenate([chunk.flatten().to_numpy() for chunk in rows.data["scores"].chunks])
    lowest, highest = np.percentile(scores, [1, 99])
    score_range = float(f"{highest - lowest:.3g}") or 1.0
    return TeacherSettings(weight, _TEACHER_TEMPERATURE * score_range, _TEACHER_MARGIN * score_range)
