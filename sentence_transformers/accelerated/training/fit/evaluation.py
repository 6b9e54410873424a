"""Scoring the model by an evaluator or by validation losses, and keeping the best one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypedDict

from sentence_transformers import CrossEncoder

from ...encoding.engines.ranks import run_with_shared_encoding
from ...utils.logging import logger
from ..backends.base import Backend
from ..checkpoint.best_model import OutputFolder, OutputFolderState
from ..step.model_changes import syncing_changes
from ..step.precision import Precision
from .arguments import FitArguments
from .early_stopping import EarlyStopping, EarlyStoppingState
from .validation import Validation

# Is called with (model, output_path=, epoch=, steps=), and returns a score or a dict of metrics.
Evaluator = Callable[..., object]
ScoreCallback = Callable[[float, float, int], None]  # takes the score, the epoch and the step


class _Verdict(NamedTuple):
    """What an evaluator or the validation losses say of the model."""

    score: float | None
    sign: int  # under which a higher score is better
    metrics: dict[str, float]  # the evaluator's, to log


class EvaluationState(TypedDict):
    best_score: float | None
    best_step: int | None
    last_step: int
    output: OutputFolderState
    early_stopping: EarlyStoppingState  # older checkpoints lack it


@dataclass(eq=False)
class Evaluation:
    """Evaluates the model, saves it if it is the best so far, and calls the user's callback."""

    evaluator: Evaluator | None
    validation: Validation
    callback: ScoreCallback | None
    output: OutputFolder
    backend: Backend
    precision: Precision
    args: FitArguments

    def __post_init__(self) -> None:
        self._group = self.backend.group
        self._model = self.backend.weights.model
        self._has_evaluator = self._group.broadcast_object(lambda: self.evaluator is not None)
        self._has_warned = False
        self._last_step = 0
        self.best_score: float | None = None
        self.best_step: int | None = None
        self.early_stopping = EarlyStopping(self.args.early_stopping_patience, self.backend)

    @property
    def saved_a_model(self) -> bool:
        return self.args.save_best_model and self.best_step is not None

    def run(self, epoch: float, step: int) -> dict[str, float]:
        """Evaluate and return the metrics to log. There are none if this step has been evaluated already."""
        if not (self._has_evaluator or self.validation.has_objectives) or step == self._last_step:
            return {}
        self._last_step = step
        with self.backend.whole_model(runs=True), self.precision.casting(self._model):
            if self.validation.has_objectives and self._model.device.type != self.backend.weights.device.type:
                raise ValueError("validation_objectives need the whole model on one device, which has no room for it.")
            losses = self.validation.run()
            with syncing_changes(self.backend):
                if self._has_evaluator:
                    verdict = self._run_evaluator_on_main(epoch, step)
                else:
                    verdict = _Verdict(losses["validation/loss"], sign=-1, metrics={})
                if verdict.score is not None:
                    self._keep_if_best(verdict.score, verdict.sign, step)
                    self._call_back(verdict.score, epoch, step)
            self.validation.refresh_speedups()  # the callback may have changed the model
        if verdict.score is not None:
            self.early_stopping.observe(verdict.sign * verdict.score, step)
        return {**losses, **verdict.metrics}

    def _run_evaluator_on_main(self, epoch: float, step: int) -> _Verdict:
        """Run the evaluator on the main process. The other ranks encode for it, unless the model scores pairs."""
        work = partial(self._run_evaluator, epoch, step)
        if isinstance(self._model, CrossEncoder):
            return self._group.broadcast_object(work)
        return run_with_shared_encoding(self._model, self._group, work)

    def _run_evaluator(self, epoch: float, step: int) -> _Verdict:
        """Return the evaluator's score as the one metric to log, or else all its metrics without a score."""
        assert self.evaluator is not None
        self._model.eval()
        result = self.evaluator(self._model, output_path=self.output.evaluation_folder(), epoch=epoch, steps=step)
        sign = 1 if getattr(self.evaluator, "greater_is_better", True) else -1
        if isinstance(result, Mapping):
            metrics = result
            primary = getattr(self.evaluator, "primary_metric", None)
        else:
            metrics = {"evaluator": result}
            primary = None
        score = _find_score(metrics, primary)
        if score is not None:
            return _Verdict(score, sign, {"evaluator/score": score})
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The evaluator gives no score: its primary_metric, {primary!r}, names no number among "
                f"{list(metrics)}. The metrics are logged, the callback is not called, and the last model is saved."
            )
        numbers = {f"evaluator/{name}": _to_number(value) for name, value in metrics.items()}
        return _Verdict(None, sign, {name: number for name, number in numbers.items() if number is not None})

    def _keep_if_best(self, score: float, sign: int, step: int) -> None:
        is_best = self.best_score is None or sign * score > sign * self.best_score
        if math.isnan(score) or not is_best:
            return
        self.best_score = score
        self.best_step = step
        self._model.best_score = score
        if self.args.save_best_model:
            self._model.model_card_data.best_model_step = step
            self.output.save(self._model.save)
            if self.args.uses_checkpoints:
                self.output.note_score(score, step)

    def _call_back(self, score: float, epoch: float, step: int) -> None:
        if self._group.is_main and self.callback is not None:
            self.callback(score, epoch, step)
        self._group.sync()

    def state_dict(self) -> EvaluationState:
        return EvaluationState(
            best_score=self.best_score,
            best_step=self.best_step,
            last_step=self._last_step,
            output=self.output.state_dict(),
            early_stopping=self.early_stopping.state_dict(),
        )

    def load_state_dict(self, state: EvaluationState) -> None:
        self._last_step = state["last_step"]
        self.early_stopping.load_state_dict(state.get("early_stopping"))
        if state["best_score"] is None:
            return
        if self.args.save_best_model and not self.output.take_over(state["output"]):
            if self._group.is_main:
                logger.warning(f"The best model so far, of step {state['best_step']}, is gone. The next one is saved.")
            return
        self.best_score = state["best_score"]
        self.best_step = state["best_step"]
        # The interrupted run may have saved a better model after its last checkpoint.
        noted = self.output.read_noted_score() if self.args.save_best_model else None
        if noted is not None:
            self.best_score, self.best_step = noted
        self._model.best_score = self.best_score


def _find_score(metrics: Mapping[str, object], primary: str | None) -> float | None:
    """Find the score as stock does: a name that, after "eval_", ends in the primary metric or else in "evaluator"."""
    if primary is not None and primary in metrics:
        return _to_number(metrics[primary])
    is_the_only_one = primary is None and len(metrics) == 1
    for name, value in metrics.items():
        if is_the_only_one or f"eval_{name}".endswith(primary or "evaluator"):
            return _to_number(value)
    return None


def _to_number(value: Any) -> float | None:
    """Convert a metric to a float. None counts as NaN, and what is no number gives None."""
    try:
        return math.nan if value is None else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None
