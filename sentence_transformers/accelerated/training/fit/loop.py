"""The training loop. `setup` builds its parts."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import NoReturn

from sentence_transformers import SentenceTransformer

from ...data.scheduler import MultiTaskScheduler
from ...utils.logging import logger
from ..backends.base import Backend
from ..checkpoint.best_model import Output
from ..checkpoint.manager import Checkpoints
from ..step.train_step import Updater
from .arguments import FitArguments
from .evaluation import Evaluation
from .metrics import MetricsLogger, Progress, RunningMetrics
from .optim import LRScheduler
from .recovery import Rollback, StopRequest


@dataclass(frozen=True)
class TrainingLoop:
    """One call of `fit`, which every rank runs alike."""

    model: SentenceTransformer
    args: FitArguments
    backend: Backend
    scheduler: MultiTaskScheduler
    lr_scheduler: LRScheduler
    updater: Updater
    rollback: Rollback
    evaluation: Evaluation
    metrics: RunningMetrics
    metrics_logger: MetricsLogger
    progress: Progress
    checkpoints: Checkpoints
    output: Output
    stop_request: StopRequest

    def train(self) -> None:
        scheduler = self.scheduler
        self._evaluate_if_due()  # a stop by signal comes before that step's evaluation
        while scheduler.running and not self.evaluation.early_stopping.stops:
            self._step()
            step, last = scheduler.step, not scheduler.running
            if self.metrics.is_due(step, last):
                self.metrics_logger.log(step, scheduler.epoch, self.metrics.take())
            if error := self.updater.abort_reason(step, last) or self.rollback.abort_reason(step):
                self._stop(error)
            self._stop_if_asked()
            self._evaluate_if_due()
            if self.checkpoints.is_due(step):
                self.checkpoints.save(step)
        self._finish()

    def _step(self) -> None:
        scheduler, began = self.scheduler, time.perf_counter()
        objective, batches = scheduler.next_step()
        if batches:
            learning_rate = self._set_learning_rates()
            update = self.updater.update(objective, batches, scheduler.step, self._follow_unfreezing)
            self.metrics.add(objective, update, learning_rate, time.perf_counter() - began)
            self.rollback.observe(objective, update.loss, scheduler.step, last=not scheduler.running)
            self.progress.update(scheduler, update.loss, learning_rate, update.rows)

    def _set_learning_rates(self) -> float:
        return self.lr_scheduler.apply(self.scheduler.step - 1, self.scheduler.total_steps)

    def _follow_unfreezing(self) -> None:
        self._set_learning_rates()
        self.rollback.add_unfrozen_weights()
        self.evaluation.early_stopping.add_unfrozen_weights()

    def _evaluate_if_due(self) -> None:
        scheduler, every = self.scheduler, self.args.evaluation_steps
        if scheduler.epoch_ended or not scheduler.running or (every and scheduler.step % every == 0):
            scores = self.evaluation.run(scheduler.epoch, scheduler.step)
            self.metrics_logger.log(scheduler.step, scheduler.epoch, scores)

    def _stop_if_asked(self) -> None:
        step = self.scheduler.step
        if self.args.checkpoint_path is not None and (exit_with := self.stop_request.agreed()):
            self.checkpoints.save(step)
            if self.backend.group.is_main:
                message = f"Stopped by a signal after step {step}; resume_from_checkpoint=True goes on."
                logger.warning(message, extra={"stopped_after_step": step})  # for a command to give its own advice
            self._stop(exit_with)

    def _stop(self, error: BaseException) -> NoReturn:
        self.backend.close()
        raise error

    def _finish(self) -> None:
        step, planned, exhausted = self.scheduler.step, self.scheduler.total_steps, self.scheduler.exhausted
        early_stopping = self.evaluation.early_stopping
        if step < planned and not early_stopping.stops and self.backend.group.is_main:
            cause = f"the loader of {exhausted.name} ran out" if exhausted else "a loader was short"
            logger.warning(f"Training ends after {step} of {planned} planned steps: {cause}.")
        self.checkpoints.save(step)
        early_stopping.restore_best(step)
        self.backend.close()
        if not self.evaluation.saved_a_model:
            self.output.save(self.model.save)
        self.metrics_logger.open()
        self.output.publish()
        if self.args.checkpoint_path is not None and (exit_with := self.stop_request.agreed()):
            raise exit_with  # a signal during the last saves must still end the script
