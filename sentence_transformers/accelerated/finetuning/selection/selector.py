"""Following a model through its training, and leaving it with the best weights that validation finds."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from sentence_transformers import CrossEncoder
from sentence_transformers.base.model import BaseModel

from ...curves import Curve
from ...encoding.engines.ranks import run_with_shared_encoding
from ...jobs.context import JobContext
from ...modeling.autocast import AutocastForward
from .blending import WeightBlender
from .decision import Choice, cautious_gain, choose_share, estimate_gain, suspect_cause
from .evidence import Measurement
from .validation import Validation

T = TypeVar("T")

_SHARES = (1.0, 0.75, 0.5, 0.25)
_GAIN_DIGITS = 3  # a smaller gain does not keep a run going


def run_with_all_ranks(context: JobContext, model: BaseModel, work: Callable[[], T]) -> T:
    """Run `work` on the main process. The other ranks encode for it, unless the model scores pairs."""
    if context.group.size == 1 or isinstance(model, CrossEncoder):
        return context.run_on_main(work)
    return run_with_shared_encoding(model, context.group, work)


class Selector:
    """Measures the starting model when it is made. All ranks make it, and only the main process has a `validation`."""

    def __init__(self, context: JobContext, model: BaseModel, validation: Validation | None) -> None:
        self._checkpoints: dict[int, Measurement] = {}  # by step, on the main process
        self._context = context
        self._model = model
        self._validation = validation
        began = time.monotonic()
        self._start = self._measure()
        self.seconds_a_measurement = time.monotonic() - began

    def _measure_on_main(self) -> Measurement:
        assert self._validation is not None
        return self._validation.measure(self._model)

    def _measure(self) -> Measurement:
        return run_with_all_ranks(self._context, self._model, self._measure_on_main)

    def evaluate(self, model: BaseModel, steps: int, **_: object) -> float:
        """Serve as `fit`'s evaluator, whose score is by how much the held-out loss has fallen."""
        measurement = self._measure_on_main()
        if not isinstance(vars(model).get("forward"), AutocastForward):  # which would make it unlike the blends'
            self._checkpoints[steps] = measurement
        return round(estimate_gain(self._start, measurement).mean, _GAIN_DIGITS)

    def choose(self, blender: WeightBlender, gains: Curve, was_cut_short: bool) -> Choice:
        """Try blends of the best checkpoint, which the model holds, and leave the model with the chosen one."""
        blender.note_trained()
        step = max(gains, key=gains.__getitem__)
        known = self._context.group.broadcast_object(lambda: self._checkpoints.get(step))
        candidates: dict[float, Measurement] = {}
        best_gain = 0.0
        for share in _SHARES:
            blender.apply(share)
            candidates[share] = known if share == 1 and known is not None else self._measure()
            gain = cautious_gain(self._start, candidates[share])
            if gain < best_gain and choose_share(self._start, candidates):  # the peak is behind
                break
            best_gain = max(best_gain, gain)
        share = choose_share(self._start, candidates)
        blender.apply(share)
        return Choice(
            share=share,
            step=step,
            last_step=max(gains),
            suspicion="" if share else suspect_cause(self._start, was_cut_short),
            validation=self._describe(candidates),
        )

    def _describe(self, candidates: dict[float, Measurement]) -> dict[str, object]:
        blends = []
        for share, candidate in {0.0: self._start, **candidates}.items():
            gain = estimate_gain(self._start, candidate)
            blends.append(
                {
                    "share": share,
                    "score": float(candidate.scores.mean()),
                    "loss": float(candidate.losses.mean()),
                    "gain": {"mean": gain.mean, "standard_error": gain.standard_error},
                }
            )
        return {
            "size": len(self._start.losses),
            "pairs_rank_above_random": self._start.is_above_random,
            "blends": blends,
        }
