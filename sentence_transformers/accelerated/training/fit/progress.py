"""`fit`'s start-up line and progress bar."""

from __future__ import annotations

import sys
import time

from tqdm.auto import tqdm

from ...data.scheduler import MultiTaskScheduler
from ...utils.logging import logger
from .arguments import FitArguments


class TrainingProgress:
    """Announces the run and shows its progress, on the ranks that speak: one on each machine."""

    def __init__(
        self, scheduler: MultiTaskScheduler, args: FitArguments, processes: int, accumulation: int, speaks: bool
    ) -> None:
        is_shown = speaks and args.show_progress_bar
        if speaks:
            line = _describe_size(scheduler, processes, accumulation)
            if is_shown:
                tqdm.write(line, file=sys.stderr)
            else:
                logger.info(line)
            _warn_of_length(scheduler, args)
        self._scheduler = scheduler
        self._bar = tqdm(total=scheduler.total_steps, initial=scheduler.step, unit="step", disable=not is_shown)
        self._started = time.perf_counter()
        self._rows = 0

    def update(self, loss: float, learning_rate: float, rows: int) -> None:
        """Count one step."""
        self._bar.total = self._scheduler.last_step
        self._rows += rows
        speed = self._rows / (time.perf_counter() - self._started)
        self._bar.set_description(f"Epoch {self._scheduler.epoch:.2f}", refresh=False)
        self._bar.set_postfix_str(f"loss={loss:.4g}, lr={learning_rate:.3g}, rows/s={speed:.1f}", refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


def _describe_size(scheduler: MultiTaskScheduler, processes: int, accumulation: int) -> str:
    batch_sizes = [
        str(loader.global_batch * accumulation) if loader.global_batch else "varying" for loader in scheduler.loaders
    ]
    where = f"{processes} processes" if processes > 1 else "1 process"
    line = f"Training on {where}: global batch {' and '.join(dict.fromkeys(batch_sizes))}"
    if accumulation > 1:
        line += f" ({accumulation} batches accumulated)"
    line += f", {scheduler.total_steps} total steps"
    if scheduler.step > 0:
        line += f", resuming after step {scheduler.step}"
    return f"{line}."


def _warn_of_length(scheduler: MultiTaskScheduler, args: FitArguments) -> None:
    if not scheduler.running:
        logger.warning("The checkpoint is from the end of this run, so there is nothing left to train.")
    elif args.scheduler.lower() != "constantlr" and args.warmup_steps > scheduler.total_steps:
        logger.warning(
            f"The warm-up (warmup_steps={args.warmup_steps:g}) outlasts the run ({scheduler.total_steps} steps), "
            f"so the learning rate never passes {scheduler.total_steps / args.warmup_steps:.1%} of its peak."
        )
