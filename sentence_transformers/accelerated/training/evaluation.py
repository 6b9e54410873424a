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
from .output import Output
from .validation import Validation


class Evaluation:
    def __init__(
        self,
        evaluator: Any,
        validation: Validation,
        callback: Callable[[float, Any, int], None] | None,
        model: SentenceTransformer,
        output: Output,
        backend: Backend,
        settings: Settings,
    ) -> None:
        self._evaluator, self._callback, self._model, self._output = evaluator, callback, model, output
        self._backend, self._team = backend, (team := backend.team)
        self._validation = validation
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
        with self._backend.whole_model():
            figures = self._validation.run()
            if self._has_evaluator:
                score, sign = with_shared_encoding(self._model, self._team, lambda: self._score(epoch, step))
                figures["evaluator/score"] = score
            else:
                score, sign = figures["validation/loss"], -1
            self._report(score, sign, epoch, step)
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

    def _score(self, epoch: float, step: int) -> tuple[float, int]:
        self._model.eval()
        result = self._evaluator(self._model, output_path=self._output.evaluation_folder(), epoch=epoch, steps=step)
        if isinstance(result, Mapping):
            metric = getattr(self._evaluator, "primary_metric", None)
            names = [name for name in result if name == metric] or [n for n in result if n.endswith(metric or "")]
            if not names or (metric is None and len(names) > 1):
                raise ValueError(f"The evaluator's primary_metric must name one of {list(result)}, got {metric!r}.")
            result = result[names[0]]
        sign = 1 if getattr(self._evaluator, "greater_is_better", True) else -1
        return math.nan if result is None else float(result), sign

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
