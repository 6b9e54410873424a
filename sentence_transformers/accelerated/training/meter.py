"""Means of the training figures since they were last logged."""

from __future__ import annotations

import math
from statistics import fmean
from typing import Any

from .figures import named
from .updater import Update


class Meter:
    def __init__(self, names: list[str], every: int) -> None:
        self._names, self._every = names, every
        self._reset()

    def _reset(self) -> None:
        self._sums: dict[str, dict[str, float]] = {}  # of each loss times its rows
        self._rows: dict[str, int] = {}
        self._norms: list[float] = []
        self._work = {"rows": 0.0, "tokens": 0.0, "seconds": 0.0}
        self._latest: dict[str, float] = {}

    def add(self, objective: int, update: Update, learning_rate: float, seconds: float) -> None:
        for key, amount in (("rows", update.rows), ("tokens", update.tokens), ("seconds", seconds)):
            self._work[key] += amount
        self._latest = {"train/lr": learning_rate, "train/loss_scale": update.loss_scale}
        if math.isnan(update.loss):  # skipped, and warned of
            return
        name = self._names[objective]
        self._rows[name] = self._rows.get(name, 0) + update.rows
        sums = self._sums.setdefault(name, {})
        for key, value in update.losses.items():
            sums[key] = sums.get(key, 0.0) + value * update.rows
        self._norms += [] if update.gradient_norm is None else [update.gradient_norm]

    def is_due(self, step: int, last: bool) -> bool:
        return bool(self._every and self._latest) and (last or step % self._every == 0)

    def take(self) -> dict[str, float]:
        means = {
            name: {key: each / rows for key, each in self._sums[name].items()} for name, rows in self._rows.items()
        }
        figures = named("train", means) | self._latest
        if self._norms:
            figures["train/grad_norm"] = fmean(self._norms)
        figures |= {f"train/{key}_per_second": self._work[key] / self._work["seconds"] for key in ("rows", "tokens")}
        self._reset()
        return figures

    def state_dict(self) -> dict[str, Any]:
        return {"window": [self._sums, self._rows, self._norms, self._work, self._latest]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums, self._rows, self._norms, self._work, self._latest = state["window"]
