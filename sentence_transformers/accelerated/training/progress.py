"""What a run shows on the terminal, once a machine."""

from __future__ import annotations

import sys
import time

from tqdm.auto import tqdm

from ..log import logger
from .arguments import Settings
from .course import Course


class Progress:
    def __init__(self, course: Course, settings: Settings, processes: int, accumulation: int, speaks: bool) -> None:
        shown = speaks and settings.show_progress_bar
        sizes = dict.fromkeys(str(f.global_batch * accumulation) if f.global_batch else "varying" for f in course.feeds)
        line = (
            f"Training on {processes} process{'es' * (processes > 1)}: global batch {' and '.join(sizes)}"
            f"{f' ({accumulation} batches accumulated)' * (accumulation > 1)}, {course.total_steps} total steps"
            f"{f', resuming after step {course.step}' * (course.step > 0)}."
        )
        if shown:
            tqdm.write(line, file=sys.stderr)
        elif speaks:
            logger.info(line)
        if speaks and not course.running:
            logger.warning("The checkpoint is from the end of this run, so there is nothing left to train.")
        elif speaks and settings.scheduler.lower() != "constantlr" and settings.warmup_steps > course.total_steps:
            logger.warning(
                f"The warm-up (warmup_steps={settings.warmup_steps:g}) outlasts the run ({course.total_steps} steps), "
                f"so the learning rate never passes {course.total_steps / settings.warmup_steps:.1%} of its peak."
            )
        self._bar = tqdm(total=course.total_steps, initial=course.step, unit="step", disable=not shown)
        self._started = time.perf_counter()
        self._rows = 0

    def update(self, course: Course, loss: float, learning_rate: float, rows: int) -> None:
        self._bar.total = course.total_steps
        self._rows += rows
        speed = self._rows / (time.perf_counter() - self._started)
        self._bar.set_description(f"Epoch {course.epoch:.2f}", refresh=False)
        self._bar.set_postfix_str(f"loss={loss:.4g}, lr={learning_rate:.3g}, rows/s={speed:.1f}", refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
