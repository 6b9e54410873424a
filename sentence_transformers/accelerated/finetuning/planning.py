"""Planning a new run: how much of its data fits into the time, and whether mining is worth its cost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from ..retrieval.retrieval_set import RetrievalSet
from .budget import Costs, Shares, Speed, choose_shares, estimate_saving_seconds
from .data.inputs import RunInputs
from .models import RunModels
from .recipe import Recipe
from .selection.reported_scores import RERANKED_PASSAGES

_FEWEST_PAIRS_TO_MINE = 4000
# In forward passes over the same texts.
_COST_OF_TRAINING = 3.0
_COST_OF_VALIDATION = 0.5
# A pair that is not mined costs nothing until it is trained on, so a few too many are better than too few.
_SPARE_PAIRS = 1.5


class WorkPlan(NamedTuple):
    shares: Shares
    epochs_in_time: float | None  # None without a time limit
    skips_mining: bool


@dataclass(frozen=True)
class WorkPlanner:
    """Plans on the main process."""

    recipe: Recipe
    models: RunModels
    inputs: RunInputs
    test_set: RetrievalSet
    ranks: int

    def plan(self, num_negatives: int | None, count_seconds_left: Callable[[], float | None]) -> WorkPlan:
        """Plan a run that is asked to mine so many negatives. With a time limit, this measures the model's speed."""
        pair_count = self.inputs.pairs.counts().pairs
        if self.recipe.max_minutes is None:
            return WorkPlan(Shares(), None, self._skips_mining(num_negatives, pair_count))

        costs = self._estimate_costs(mines=num_negatives != 0)
        seconds = count_seconds_left() or 0

        def fit_into_time(passes: float) -> Shares:
            all_costs = costs._replace(pairs=costs.pairs * passes)
            return choose_shares(seconds, all_costs, pair_count, self.inputs.evaluation is None)

        shares = fit_into_time(self._count_mining_passes(num_negatives) + self._count_epoch_passes(num_negatives))
        skips_mining = self._skips_mining(num_negatives, pair_count * shares.pairs)
        if skips_mining:
            num_negatives = 0
            shares = fit_into_time(self._count_epoch_passes(0) / _SPARE_PAIRS)

        pair_seconds = costs.pairs * shares.pairs
        seconds -= 2 * costs.scoring * shares.test + costs.corpus * shares.corpus + costs.saving
        seconds -= pair_seconds * self._count_mining_passes(num_negatives)
        epochs = max(seconds, 0) / (pair_seconds * self._count_epoch_passes(num_negatives))
        return WorkPlan(shares, epochs, skips_mining)

    def _skips_mining(self, num_negatives: int | None, pair_count: float) -> bool:
        """Whether mining would only reorder rows that are so few that random batches serve as well."""
        are_few = pair_count < _FEWEST_PAIRS_TO_MINE
        return num_negatives is None and are_few and next(iter(self.inputs.passages), None) is None

    def _estimate_costs(self, mines: bool) -> Costs:
        """Estimate each stage's seconds. Those of the pairs are for one forward pass."""
        inputs = self.inputs
        model = self.models.model
        queries = self.test_set.queries
        speed = Speed.measure(model, inputs.pairs.read(with_negatives=False), self.ranks)
        pair_seconds = [speed.estimate_seconds(pair[:2]) for pair in inputs.pairs.read(with_negatives=False)]
        if inputs.pairs.is_graded and inputs.evaluation is None:
            scoring = len(queries) * fmean(pair_seconds)
        else:
            scoring = speed.estimate_seconds(queries)
            scoring += speed.estimate_seconds(text for _, text in self.test_set.read_passages())
            if self.models.is_reranker:
                scoring += RERANKED_PASSAGES * len(queries) * fmean(pair_seconds)
        corpus = speed.estimate_seconds(inputs.passages) if mines else 0.0
        return Costs(scoring, sum(pair_seconds), corpus, estimate_saving_seconds(model, self.recipe))

    def _count_mining_passes(self, num_negatives: int | None) -> float:
        """Return what mining costs, in forward passes over the pairs."""
        if num_negatives == 0:
            return 0
        if self.models.teacher is None or num_negatives is None:
            return 1
        return 2 + num_negatives

    def _count_epoch_passes(self, num_negatives: int | None) -> float:
        """Return what one epoch with its validation costs, in forward passes over the pairs."""
        trained_negatives = num_negatives or 0
        if not self.models.is_reranker:
            trained_negatives = min(trained_negatives, self.recipe.negatives_per_row or trained_negatives)
        return _COST_OF_VALIDATION + _COST_OF_TRAINING * (1 + trained_negatives)
