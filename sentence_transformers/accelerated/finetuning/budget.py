"""Fitting a run into `max_minutes`: what its stages will cost, and how much of the data there is time for."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from sentence_transformers import CrossEncoder
from sentence_transformers.base.model import BaseModel

from ..readers.pairs.pair_reader import Pair
from .recipe import Recipe

# The shares of the time that scoring may take, before and after together, and that a corpus may take of the rest.
_FOR_HELD_OUT_TEST = 0.2
_FOR_GIVEN_TEST = 0.8
_FOR_CORPUS = 0.25
_FEWEST_PAIRS = 160
_CHARACTERS_A_TOKEN = 4
_CHARACTERS_OF_ANY_TEXT = 12  # for its special tokens
_PROBE_SECONDS = 0.15
_PROBED_PAIRS = (4, 16, 32, 64, 256, 1024, 4096)
_SAVED_BYTES_A_SECOND = 1.5e8
_COPIES_IN_A_CHECKPOINT = 4  # of the weights, with Adam's state
_MOST_MINUTES_WITHOUT_CHECKPOINTS = 2
_SECONDS_TO_REPORT = 1.5


class Shares(NamedTuple):
    """How much of each input a run uses."""

    test: float = 1.0  # of a held-out one
    pairs: float = 1.0
    corpus: float = 1.0


class Costs(NamedTuple):
    """The seconds that each stage would take on all the data."""

    scoring: float  # once
    pairs: float  # for mining, one epoch and validation
    corpus: float
    saving: float


@dataclass(frozen=True)
class Speed:
    """How fast a model reads texts, measured on the user's own."""

    most_characters: int | None  # that it reads of one text
    seconds_a_character: float = 1.0

    @classmethod
    def measure(cls, model: BaseModel, pairs: Iterable[Pair], ranks: int) -> Speed:
        """Time ever larger samples, until one is long enough to tell. The first only warms up."""
        counter = cls(_CHARACTERS_A_TOKEN * model.max_seq_length if _has_length(model) else None)
        sample = [(pair.query, str(pair.positive)) for pair in islice(pairs, _PROBED_PAIRS[-1])]
        for count in _PROBED_PAIRS:
            texts = [text for pair in sample[:count] for text in pair]
            began = time.perf_counter()
            if isinstance(model, CrossEncoder):
                model.predict(sample[:count], show_progress_bar=False)
            else:
                model.encode_document(texts, show_progress_bar=False)
            seconds = time.perf_counter() - began
            if count > _PROBED_PAIRS[0] and (seconds > _PROBE_SECONDS or count >= len(sample)):
                break
        return cls(counter.most_characters, seconds / counter.estimate_seconds(texts) / ranks)

    def estimate_seconds(self, texts: Iterable[str]) -> float:
        """Return the time of one forward pass over the texts."""
        characters = sum(min(len(text), self.most_characters or len(text)) + _CHARACTERS_OF_ANY_TEXT for text in texts)
        return characters * self.seconds_a_character


def _has_length(model: BaseModel) -> bool:
    return isinstance(model.max_seq_length, int)


def is_worth_checkpoints(recipe: Recipe) -> bool:
    """Whether a run is long enough for checkpoints to save more time than they take."""
    return recipe.max_minutes is None or recipe.max_minutes > _MOST_MINUTES_WITHOUT_CHECKPOINTS


def estimate_saving_seconds(model: BaseModel, recipe: Recipe) -> float:
    """Return the time from the last step to the end, apart from scoring."""
    size = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    copies = 1  # the chosen model
    if recipe.lora is None:
        copies += 1 + _COPIES_IN_A_CHECKPOINT if is_worth_checkpoints(recipe) else 1
    return copies * size / _SAVED_BYTES_A_SECOND + _SECONDS_TO_REPORT


def choose_shares(seconds: float, costs: Costs, pair_count: int, is_test_held_out: bool) -> Shares:
    """Use as much of the data as can be scored twice, mined, and trained on once. Refuse a time that is too short."""
    test_share = min(1.0, _FOR_HELD_OUT_TEST * seconds / (2 * costs.scoring)) if is_test_held_out else 1.0
    fixed_seconds = 2 * costs.scoring * test_share + costs.saving
    if fixed_seconds > _FOR_GIVEN_TEST * seconds:
        advice = "Raise it." if is_test_held_out else "Raise it, or give a smaller `evaluation`."
        raise ValueError(
            f"`max_minutes` is too short. After loading, {max(seconds, 0):.0f} seconds are left, and scoring and "
            f"saving alone would take about {max(fixed_seconds, costs.saving):.0f}. {advice}"
        )
    seconds -= fixed_seconds
    corpus_seconds = min(costs.corpus, max(_FOR_CORPUS * seconds, (seconds - costs.pairs) / 2))
    pair_share = max((seconds - corpus_seconds) / costs.pairs, _FEWEST_PAIRS / pair_count)
    return Shares(test_share, min(1.0, pair_share), corpus_seconds / costs.corpus if costs.corpus else 1.0)
