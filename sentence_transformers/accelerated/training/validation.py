"""The losses of `validation_objectives`, with each row counted once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor

from .backends.base import Backend
from .feed import Feed
from .figures import Losses, added, mean_over_ranks, named
from .loaders import Batching, opened
from .negatives import with_drawn_negatives
from .objectives import Objective
from .precision import Precision
from .randomness import Stream, seed_batch
from .scope import models_in
from .task import Task
from .tuning import Tuning
from .weights import Weights


class Validation:
    """Every run sees the same batches and random draws, so that two figures differ by the weights alone.

    It uses the user's own model, which holds the whole weights during an evaluation on every back end.
    """

    def __init__(
        self,
        objectives: list[Objective],
        model: SentenceTransformer,
        tunings: Mapping[SentenceTransformer, Tuning],
        plain: Backend,
        precision: Precision,
        batching: Batching,
    ) -> None:
        self._batching, self._compared = batching, False
        self._objectives, self._team, self._device = objectives, plain.team, plain.weights.device
        for objective in objectives:
            _check_loss(objective, plain.weights)
            objective.loss.to(self._device)
            with opened(objective.loader, self._batching) as source:
                length = Feed(source, objective.title, Stream.seeded(), self._team, resumable=False).length
            if not length:
                problem = "has no length, so it might never end" if length is None else "is empty"
                raise ValueError(f"The loader of {objective.title} {problem}. Pass a DataLoader over a list of rows.")
        others = {each for objective in objectives for each in models_in(objective.loss)} - tunings.keys()
        tunings = {**tunings, **{each: Tuning(each, each) for each in others}}
        self._tasks = [Task(objective, model, tunings, plain, precision) for objective in objectives]

    def __bool__(self) -> bool:
        return bool(self._objectives)

    def run(self) -> dict[str, float]:
        pairs = zip(self._objectives, self._tasks)
        losses = {objective.name: self._losses(objective, task) for objective, task in pairs}
        self._compared = True
        return named("validation", losses)

    def _losses(self, objective: Objective, task: Task) -> Losses:
        sizes: list[int] = []

        def summed(feed: Feed) -> Iterator[dict[str, Tensor]]:
            if not self._compared:
                feed.compare_ranks()
            feed.start_pass()
            while batches := with_drawn_negatives(feed.take(1), objective.negatives, seed=None):
                for batch in task.with_even_widths(batches):
                    seed_batch(self._device, self._team.rank, "validation", len(sizes))
                    sizes.append(sum(map(len, batch)))
                    yield task.evaluate(batch, weight=sizes[-1])

        stream = Stream.seeded("validation", self._team.rank)
        with (
            opened(objective.loader, self._batching) as source,
            closing(Feed(source, objective.title, stream, self._team, resumable=False)) as feed,
            torch.no_grad(),
        ):
            sums = mean_over_ranks(self._team.all_gather(added(summed(feed))))
        if not sizes:
            raise ValueError(f"The loader of {objective.title} gave no rows. It must be readable more than once.")
        return {key: value / sum(sizes) for key, value in sums.items()}


def _check_loss(objective: Objective, weights: Weights) -> None:
    held = set(map(id, objective.loss.parameters()))
    if held and held.isdisjoint(map(id, weights.root["model"].parameters())):
        raise ValueError(f"The loss of {objective.title} does not hold this model.")
    in_models = {id(p) for model in models_in(objective.loss) for p in model.parameters()}
    if held - in_models - set(map(id, weights.root.parameters())):
        raise ValueError(
            f"The loss of {objective.title} has weights of its own that are never trained. Pass the same loss object "
            "as in train_objectives."
        )
