"""Running the evaluator once, on the main process, while all ranks share its encoding."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from sentence_transformers import SentenceTransformer

from ..collectives import Team
from ..encoding.service import with_shared_encoding
from .output import Output


class Evaluation:
    def __init__(
        self,
        evaluator: Any,
        callback: Callable[[float, Any, int], None] | None,
        model: SentenceTransformer,
        output: Output,
        team: Team,
        save_best: bool,
    ) -> None:
        self._evaluator, self._callback, self._model, self._output, self._team = (
            evaluator,
            callback,
            model,
            output,
            team,
        )
        self.enabled, self._save_best = team.from_main(lambda: (evaluator is not None, save_best))
        self.best_score: float | None = None
        self.best_step: int | None = None
        self._last_step = 0

    @property
    def saved_a_model(self) -> bool:
        return self._save_best and self.best_step is not None

    def run(self, epoch: float, step: int) -> None:
        if not self.enabled or step == self._last_step:
            return
        self._last_step = step
        score, sign = with_shared_encoding(self._model, self._team, lambda: self._score(epoch, step))
        if not math.isnan(score) and (self.best_score is None or sign * score > sign * self.best_score):
            self.best_score, self.best_step = score, step
            self._model.best_score = score
            if self._save_best:
                self._model.model_card_data.best_model_step = step
                self._output.save(self._model)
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
        return {"best_score": self.best_score, "best_step": self.best_step, "last_step": self._last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_score, self.best_step, self._last_step = state["best_score"], state["best_step"], state["last_step"]
        if self.best_score is not None:
            self._model.best_score = self.best_score
