"""The arguments of one call of `fine_tune`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sentence_transformers import CrossEncoder, SentenceTransformer

from ..readers.options import ReadOptions
from ..readers.pairs.columns import NamedColumns
from ..storage.folder import Location
from .recipe import Recipe


@dataclass(frozen=True)
class FineTuningOptions:
    """What a run is given. `fine_tune` describes each option."""

    model: SentenceTransformer | CrossEncoder | Location
    data: object
    output: Location
    recipe: Recipe
    evaluation: Location | None
    corpus: object
    corpus_columns: Sequence[str] | None
    teacher: CrossEncoder | Location | None
    retriever: SentenceTransformer | Location | None
    max_seq_length: int | None
    columns: NamedColumns | None
    reading: ReadOptions
    overwrite: bool
    report_to: Sequence[str]
    trust_remote_code: bool
    show_progress_bar: bool
    say: Callable[[str], object]
    started_at: float

    def __post_init__(self) -> None:
        if not isinstance(self.recipe, Recipe):
            raise TypeError(f"recipe must be a Recipe, such as Recipe(epochs=2), got {self.recipe!r:.80}.")
        if self.teacher is not None and self.recipe.num_negatives == 0:
            raise ValueError(
                "A teacher scores the mined negatives, so `num_negatives` cannot be 0. Raise it, or leave out "
                "`teacher`."
            )
