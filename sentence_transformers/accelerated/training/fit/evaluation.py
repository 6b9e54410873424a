"""Scoring the model by an evaluator or by validation losses, keeping the best, and syncing what callbacks change."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from sentence_transformers import CrossEncoder
from torch import Tensor

from ...data.loader import Loader, open_loader
from ...data.sources import Batching
from ...encoding.engines.ranks import with_shared_encoding
from ...losses.traits import models_in
from ...modeling.optimize import optimize
from ...utils.logging import logger
from ...utils.rng import Stream, seed_batch
from ..backends.base import Backend
from ..checkpoint.best_model import Output
from ..step.model_changes import syncing_changes
from ..step.precision import Precision
from ..step.step_losses import Losses, StepLosses
from ..step.train_step import Optimizations, TrainStep
from ..step.weights import Weights
from .arguments import FitArguments, Objective
from .early_stopping import EarlyStopping
from .metrics import named

_SCORE = "evaluator/score"


class Validation:
    """Computes the validation losses, always on the same batches and random draws, so that only the weights vary.

    Validation runs the user's own model, which holds the whole weights during an evaluation on every back end.
    """

    def __init__(
        self,
        objectives: list[Objective],
        optimizations: Optimizations,
        plain: Backend,
        precision: Precision,
        batching: Batching,
    ) -> None:
        self._batching, self._compared = batching, False
        self._group, self._device = plain.group, plain.weights.device
        for objective in objectives:
            _check_loss(objective, plain.weights)
            objective.loss.to(plain.weights.model.device)
            with open_loader(
                objective.loader, objective.title, objective.traits.needs, batching, Stream.seeded(), self._group
            ) as loader:
                length = loader.length
            if not length:
                problem = "has no length, so it might never end" if length is None else "is empty"
                raise ValueError(f"The loader of {objective.title} {problem}. Pass a Dataset or a DataLoader.")
        others = {each for objective in objectives for each in models_in(objective.loss)} - optimizations.keys()
        self.optimizations = {**optimizations, **{each: optimize(each) for each in others}}
        self._steps = [TrainStep(objective, self.optimizations, plain, precision) for objective in objectives]

    def __bool__(self) -> bool:
        return bool(self._steps)

    def run(self) -> dict[str, float]:
        for step in self._steps:
            step.objective.loss.to(self._device)
        losses = {step.objective.name: self._losses(step) for step in self._steps}
        self._compared = True
        return named("validation", losses)

    def _losses(self, step: TrainStep) -> Losses:
        objective = step.objective
        sizes: list[int] = []

        def summed(loader: Loader) -> Iterator[dict[str, Tensor]]:
            if not self._compared:
                loader.compare_ranks(trains=False)
            loader.start_pass()
            while batches := loader.take(1):
                for batch in step.global_batches(batches, seed=None):
                    seed_batch(self._device, self._group.rank, "validation", len(sizes))
                    sizes.append(len(batch))
                    yield step.evaluate(batch, weight=sizes[-1])

        stream = Stream.seeded("validation", self._group.rank)
        with (
            open_loader(
                objective.loader, objective.title, objective.traits.needs, self._batching, stream, self._group
            ) as loader,
            torch.no_grad(),
        ):
            (sums := StepLosses(summed(loader), self._group)).fetch()
        if not sizes:
            raise ValueError(f"The loader of {objective.title} gave no rows. It must be readable more than once.")
        return {key: value / sum(sizes) for key, value in sums.means.items()}


def _check_loss(objective: Objective, weights: Weights) -> None:
    held = set(map(id, objective.loss.parameters()))
    if held and held.isdisjoint(map(id, weights.model.parameters())):
        raise ValueError(f"The loss of {objective.title} does not hold this model.")
    in_models = {id(p) for model in models_in(objective.loss) for p in model.parameters()}
    if held - in_models - set(map(id, weights.root.parameters())):
        raise ValueError(
            f"The loss of {objective.title} has weights of its own that are never trained. Pass the same loss object "
            "as in train_objectives."
        )


@dataclass(eq=False)
class Evaluation:
    evaluator: Any
    validation: Validation
    callback: Callable[[float, Any, int], None] | None
    output: Output
    backend: Backend
    precision: Precision
    args: FitArguments

    def __post_init__(self) -> None:
        self._group, self._model = self.backend.group, self.backend.weights.model
        self._has_evaluator = self._group.broadcast_object(lambda: self.evaluator is not None)
        self._warned = False
        self.best_score: float | None = None
        self.best_step: int | None = None
        self._last_step = 0
        self.early_stopping = EarlyStopping(self.args.early_stopping_patience, self.backend)

    @property
    def saved_a_model(self) -> bool:
        return self.args.save_best_model and self.best_step is not None

    def run(self, epoch: float, step: int) -> dict[str, float]:
        """Evaluate and return the metrics to log. There are none if this step has been evaluated already."""
        if not (self._has_evaluator or self.validation) or step == self._last_step:
            return {}
        self._last_step = step
        with self.backend.whole_model(runs=True), self.precision.evaluating(self._model):
            if self.validation and self._model.device.type != self.backend.weights.device.type:
                raise ValueError("validation_objectives need the whole model on one device, which has no room for it.")
            metrics = self.validation.run()
            with syncing_changes(self.backend):
                if self._has_evaluator:
                    scores, sign = self._on_main(lambda: self._scores(epoch, step))
                    metrics |= scores
                    score = scores.get(_SCORE)
                else:
                    score, sign = metrics["validation/loss"], -1
                if score is not None:
                    self._report(score, sign, epoch, step)
            for optimizations in self.validation.optimizations.values():
                optimizations.refresh()  # the callback may have changed the model
        if score is not None:
            self.early_stopping.observe(sign * score, step)
        return metrics

    def _on_main(self, work: Callable[[], Any]) -> Any:
        if isinstance(self._model, CrossEncoder):
            return self._group.broadcast_object(work)
        return with_shared_encoding(self._model, self._group, work)

    def _report(self, score: float, sign: int, epoch: float, step: int) -> None:
        if not math.isnan(score) and (self.best_score is None or sign * score > sign * self.best_score):
            self.best_score, self.best_step = score, step
            self._model.best_score = score
            if self.args.save_best_model:
                self._model.model_card_data.best_model_step = step
                self.output.save(self._model.save)
                if self.args.uses_checkpoints:
                    self.output.note_score(score, step)
        if self._group.is_main and self.callback is not None:
            self.callback(score, epoch, step)
        self._group.sync()

    def _scores(self, epoch: float, step: int) -> tuple[dict[str, float], int]:
        """Run the evaluator. Return its score (or else all its metrics), and the sign under which higher is better."""
        self._model.eval()
        result = self.evaluator(self._model, output_path=self.output.evaluation_folder(), epoch=epoch, steps=step)
        sign = 1 if getattr(self.evaluator, "greater_is_better", True) else -1
        metrics = result if isinstance(result, Mapping) else {"evaluator": result}
        primary = getattr(self.evaluator, "primary_metric", None) if isinstance(result, Mapping) else None
        name = _primary_name(metrics, primary)
        if name is not None and (score := _number(metrics[name])) is not None:
            return {_SCORE: score}, sign
        if not self._warned:
            self._warned = True
            logger.warning(
                f"The evaluator gives no score: its primary_metric, {primary!r}, names no number among "
                f"{list(metrics)}. The metrics are logged, the callback is not called, and the last model is saved."
            )
        return {f"evaluator/{key}": value for key in metrics if (value := _number(metrics[key])) is not None}, sign

    def state_dict(self) -> dict[str, Any]:
        best = {"best_score": self.best_score, "best_step": self.best_step}
        parts = {"output": self.output.state_dict(), "early_stopping": self.early_stopping.state_dict()}
        return {**best, "last_step": self._last_step, **parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_step = state["last_step"]
        self.early_stopping.load_state_dict(state.get("early_stopping"))
        if state["best_score"] is None:
            return
        if self.args.save_best_model and not self.output.take_over(state["output"]):
            if self._group.is_main:
                logger.warning(f"The best model so far, of step {state['best_step']}, is gone. The next one is saved.")
            return
        # The interrupted run may have saved a better model after its last checkpoint.
        noted = self.output.noted_score() if self.args.save_best_model else None
        self.best_score, self.best_step = noted or (state["best_score"], state["best_step"])
        self._model.best_score = self.best_score


def _primary_name(metrics: Mapping[str, Any], primary: str | None) -> str | None:
    """Find the score as stock does: a name that, after "eval_", ends in the primary metric or else in "evaluator"."""
    if primary in metrics:
        return primary
    if primary is None and len(metrics) == 1:
        return next(iter(metrics))
    return next((name for name in metrics if f"eval_{name}".endswith(primary or "evaluator")), None)


def _number(value: Any) -> float | None:
    try:
        return math.nan if value is None else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None
