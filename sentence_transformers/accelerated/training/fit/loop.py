"""The training loop. `setup` builds its parts."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import NoReturn

from sentence_transformers.base.model import BaseModel

from ...data.scheduler import MultiTaskScheduler
from ...utils.logging import logger
from ..backends.base import Backend
from ..checkpoint.best_model import OutputFolder
from ..checkpoint.manager import CheckpointManager
from ..time_limit import TimeLimit
from .arguments import FitArguments
from .evaluation import Evaluation
from .learning_rates import LRScheduler
from .metrics import MetricsLogger, RunningMetrics
from .progress import TrainingProgress
from .recovery import Rollback, StopRequest
from .updater import Updater


@dataclass(frozen=True)
class TrainingLoop:
    """One call of `fit`, which every rank runs alike."""

    model: BaseModel
    args: FitArguments
    backend: Backend
    scheduler: MultiTaskScheduler
    lr_scheduler: LRScheduler
    updater: Updater
    rollback: Rollback
    evaluation: Evaluation
    metrics: RunningMetrics
    metrics_logger: MetricsLogger
    progress: TrainingProgress
    checkpoints: CheckpointManager
    output: OutputFolder
    stop_request: StopRequest
    time_limit: TimeLimit

    def train(self) -> None:
        """Take steps until the run ends, and save the model."""
        self._evaluate_if_due()  # a stop by signal comes before that step's evaluation
        while self.scheduler.running and not self.evaluation.early_stopping.should_stop:
            self._take_step()
            self._log_if_due()
            self._stop_if_diverged()
            self._stop_if_signalled()
            self._evaluate_if_due()
            if self.checkpoints.is_due(self.scheduler.step):
                self.checkpoints.save(self.scheduler.step)
        self._finish()

    def _take_step(self) -> None:
        began = time.perf_counter()
        objective, batches = self.scheduler.next_step()
        if not batches:
            return
        learning_rate = self._set_learning_rates()
        update = self.updater.update(objective, batches, self.scheduler.step, self._follow_unfreezing)
        self.metrics.add(objective, update, learning_rate, seconds=time.perf_counter() - began)
        self.time_limit.follow(self.scheduler)
        self.rollback.observe(objective, update.loss, self.scheduler.step, last=not self.scheduler.running)
        self.progress.update(update.loss, learning_rate, update.rows)

    def _set_learning_rates(self) -> float:
        return self.lr_scheduler.apply(self.scheduler.step - 1, self.scheduler.last_step)

    def _follow_unfreezing(self) -> None:
        self._set_learning_rates()
        self.rollback.add_unfrozen_weights()
        self.evaluation.early_stopping.add_unfrozen_weights()

    def _log_if_due(self) -> None:
        if self.metrics.is_due(self.scheduler.step, last=not self.scheduler.running):
            self.metrics_logger.log(self.scheduler.step, self.scheduler.epoch, self.metrics.take())

    def _evaluate_if_due(self) -> None:
        scheduler = self.scheduler
        every = self.args.evaluation_steps
        if scheduler.epoch_ended or not scheduler.running or (every and scheduler.step % every == 0):
            scores = self.evaluation.run(scheduler.epoch, scheduler.step)
            self.metrics_logger.log(scheduler.step, scheduler.epoch, scores)

    def _stop_if_diverged(self) -> None:
        step = self.scheduler.step
        error = self.updater.abort_reason(step, last=not self.scheduler.running) or self.rollback.abort_reason(step)
        if error is not None:
            self._stop(error)

    def _stop_if_signalled(self) -> None:
        requested_exit = self._requested_exit()
        if requested_exit is None:
            return
        step = self.scheduler.step
        self.checkpoints.save(step)
        if self.backend.group.is_main:
            message = f"Stopped by a signal after step {step}; resume_from_checkpoint=True goes on."
            logger.warning(message, extra={"stopped_after_step": step})  # for a command to give its own advice
        self._stop(requested_exit)

    def _requested_exit(self) -> BaseException | None:
        """Return the exception that a signal asks for. Only a run with checkpoints listens for signals."""
        return None if self.args.checkpoint_path is None else self.stop_request.agree_on_exit()

    def _stop(self, error: BaseException) -> NoReturn:
        self.backend.close()
        raise error

    def _finish(self) -> None:
        self._warn_if_data_ran_out()
        self.checkpoints.save(self.scheduler.step)
        self.evaluation.early_stopping.restore_best(self.scheduler.step)
        self.backend.close()
        if not self.evaluation.saved_a_model:
            self.output.save(self.model.save)
        self.metrics_logger.create_files()
        self.output.publish()
        requested_exit = self._requested_exit()
        if requested_exit is not None:
            raise requested_exit  # a signal during the last saves must still end the script

    def _warn_if_data_ran_out(self) -> None:
        scheduler = self.scheduler
        ended_short = scheduler.step < scheduler.last_step and not self.evaluation.early_stopping.should_stop
        if ended_short and self.backend.group.is_main:
            cause = f"the loader of {scheduler.exhausted.name} ran out" if scheduler.exhausted else "a loader was short"
            logger.warning(f"Training ends after {scheduler.step} of {scheduler.total_steps} planned steps: {cause}.")
