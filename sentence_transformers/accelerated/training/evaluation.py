"""Scoring the model and keeping the best. The evaluator runs on the main process, and all ranks encode for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from sentence_transformers import SentenceTransformer

from ..encoding.service import with_shared_encoding
from ..log import logger
from .arguments import Settings
from .backends.base import Backend
from .callback_changes import sharing_changes
from .output import Output
from .precision import Precision
from .validation import Validation

_SCORE = "evaluator/score"


class Evaluation:
    def __init__(
        self,
        evaluator: Any,
        validation: Validation,
        callback: Callable[[float, Any, int], None] | None,
        model: SentenceTransformer,
        output: Output,
        backend: Backend,
        precision: Precision,
        settings: Settings,
        after_evaluating: Callable[[], None],
    ) -> None:
        self._after_evaluating = after_evaluating
        self._evaluator, self._callback, self._model, self._output = evaluator, callback, model, output
        self._backend, self._team = backend, (team := backend.team)
        self._validation, self._precision = validation, precision
        self._warned = False
        self._has_evaluator, self._save_best = team.from_main(lambda: (evaluator is not None, settings.save_best_model))
        self._resumable = settings.uses_checkpoints
        self.best_score: float | None = None
        self.best_step: int | None = None
        self._last_step = 0

    @property
    def saved_a_model(self) -> bool:
        return self._save_best and self.best_step is not None

    def run(self, epoch: float, step: int) -> dict[str, float]:
        """The figures to log; none if this step has been evaluated already."""
        if not (self._has_evaluator or self._validation) or step == self._last_step:
            return {}
        self._last_step = step
        with self._backend.whole_model(), self._precision.evaluating(self._model):
            figures = self._validation.run()
            with sharing_changes(self._backend):
                if self._has_evaluator:
                    scores, sign = with_shared_encoding(self._model, self._team, lambda: self._scores(epoch, step))
                    figures |= scores
                    score = scores.get(_SCORE)
                else:
                    score, sign = figures["validation/loss"], -1
                if score is not None:
                    self._report(score, sign, epoch, step)
            self._after_evaluating()
        return figures

    def _report(self, score: float, sign: int, epoch: float, step: int) -> None:
        if not math.isnan(score) and (self.best_score is None or sign * score > sign * self.best_score):
            self.best_score, self.best_step = score, step
            self._model.best_score = score
            if self._save_best:
                self._model.model_card_data.best_model_step = step
                self._output.save(self._model.save)
                if self._resumable:
                    self._output.note_score(score, step)
        if self._team.is_main and self._callback is not None:
            self._callback(score, epoch, step)
        self._team.sync()

    def _scores(self, epoch: float, step: int) -> tuple[dict[str, float], int]:
        """The evaluator's score, or without one all its metrics; and the sign under which higher is better."""
        self._model.eval()
        result = self._evaluator(self._model, output_path=self._output.evaluation_folder(), epoch=epoch, steps=step)
        sign = 1 if getattr(self._evaluator, "greater_is_better", True) else -1
        metrics = result if isinstance(result, Mapping) else {"evaluator": result}
        primary = getattr(self._evaluator, "primary_metric", None) if isinstance(result, Mapping) else None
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
        return {**best, "last_step": self._last_step, "output": self._output.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_step = state["last_step"]
        if state["best_score"] is None:
            return
        if self._save_best and not self._output.take_over(state["output"]):
            if self._team.is_main:
                logger.warning(f"The best model so far, of step {state['best_step']}, is gone. The next one is saved.")
            return
        # The interrupted run may have saved a better model after its last checkpoint.
        noted = self._output.noted_score() if self._save_best else None
        self.best_score, self.best_step = noted or (state["best_score"], state["best_step"])
        self._model.best_score = self.best_score


def _primary_name(metrics: Mapping[str, Any], primary: str | None) -> str | None:
    """Stock puts "eval_" before each name, and takes one that ends in the primary metric or else in "evaluator"."""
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
