"""The training loop, and the parts it is made of."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

from accelerate import Accelerator
from sentence_transformers import SentenceTransformer

from .. import launcher
from ..collectives import Team
from ..log import logger
from ..speed.memory import memory_kept
from . import randomness
from .arguments import Settings
from .backends.base import Backend
from .backends.choice import backend_for
from .checkpoints import Checkpoints
from .course import Course
from .evaluation import Evaluation
from .feed import open_feed
from .journal import Journal
from .loaders import Batching
from .meter import Meter
from .model_card import add_facts, describe_run
from .objectives import Objective
from .optimizer import Schedule
from .output import Output
from .precision import Precision
from .progress import Progress
from .rates import frozen_by_pattern
from .rollback import Rollback
from .scope import models_in
from .signals import StopRequest
from .task import Task
from .tuning import Tuning
from .updater import Updater
from .validation import Validation
from .weights import Weights, root_of


class Run:
    """One call of `fit`. What it opens is closed with `cleanup`."""

    def __init__(
        self,
        model: SentenceTransformer,
        objectives: list[Objective],
        held_out: list[Objective],
        evaluator: Any,
        callback: Callable[[float, Any, int], None] | None,
        settings: Settings,
        accelerator: Accelerator,
        team: Team,
        cleanup: ExitStack,
    ) -> None:
        self.model, self.settings, self.team = model, settings, team
        losses = [objective.loss for objective in objectives]
        make_backend = backend_for(accelerator, model, losses, settings)
        cleanup.enter_context(frozen_by_pattern(root_of(model, losses), settings.learning_rates))
        weights = Weights(model, losses, launcher.device_of(accelerator))
        self.output = Output(settings.output_path, weights, team)
        self.checkpoints = Checkpoints(settings, model, team, cleanup)

        cleanup.enter_context(randomness.moving_on())
        seed = team.from_main(randomness.draw_seed)
        batching = Batching(team.size, accelerator.split_batches, self.checkpoints.scales_samplers)
        feeds = [
            open_feed(each, index, seed, settings, batching, team, cleanup) for index, each in enumerate(objectives)
        ]
        accumulation = launcher.accumulation_of(accelerator)
        odds = team.from_main(lambda: [each.weight for each in objectives if each.weight])
        self.course = Course(feeds, settings, odds, accumulation, seed)
        self.checkpoints.check_fits(weights, objectives, self.course)

        weights.copy_from_main(team)
        for feed in () if self.checkpoints.resumes else feeds:
            feed.compare_ranks()
        cleanup.callback(model.eval)
        cleanup.callback(weights.root.zero_grad)
        self.tunings = tunings = {
            each: Tuning(each, weights.root, launcher.compile_options_of(accelerator))
            for each in models_in(weights.root)
        }
        if weights.device.type == "cpu":
            cleanup.enter_context(memory_kept(huge_pages=True))
        precision = Precision(accelerator, settings.use_amp)
        Schedule.check(model, settings)
        validation = Validation(held_out, model, tunings, Backend(weights, team), precision, batching)
        self.journal = Journal(accelerator, self.output.path, team)
        model.prompts.update({each.name: each.prompt for each in objectives if each.prompt})
        describe_run(model, losses, feeds, settings)  # losses may read their weights for it
        self.journal.note_objectives(objectives, held_out)
        self.backend: Backend = make_backend(weights, team, accelerator, precision, settings)
        tasks = [Task(objective, model, tunings, self.backend, precision) for objective in objectives]
        self.rollback = Rollback(self.backend, [task.title for task in tasks], settings)
        self.updater = Updater(self.backend, tasks, seed, on_unfreeze=self._follow_unfreezing)
        self.evaluation = Evaluation(
            evaluator, validation, callback, model, self.output, self.backend, precision, settings, self._probe_again
        )
        self.meter = Meter([objective.name for objective in objectives], settings.logging_steps)

        names = ("course", "updater", "rollback", "evaluation", "meter", "journal")
        parts = {name: getattr(self, name) for name in names}
        self.checkpoints.track(self.backend, self.rollback.copies, **parts)
        for wait in {getattr(part, "steps_before_all_terms", 0) for part in weights.root.modules()}:
            if team.is_main and wait >= self.course.total_steps > 0:
                logger.warning(f"The run ends before step {wait + 1}, at which progressive_steps adds the last layer.")
        self.rollback.start(self.course.step)
        self.schedule = Schedule(model, self.backend.optimizer, settings)
        facts = {"processes": team.size, "gradient_accumulation_steps": accumulation, "mixed_precision": precision.name}
        add_facts(model, **facts, total_steps=self.course.total_steps)
        self.journal.describe(settings, self.course, facts)
        self.progress = Progress(self.course, settings, team.size, accumulation, launcher.is_local_main())
        cleanup.callback(self.progress.close)
        self.stop_request = StopRequest(team)
        if settings.checkpoint_path is not None:
            cleanup.enter_context(self.stop_request.listening())

    def train(self) -> None:
        course = self.course
        self._evaluate_if_due()  # a stop by signal comes before that step's evaluation
        while course.running:
            self._step()
            if self.meter.is_due(course.step, last=not course.running):
                self.journal.log(course.step, course.epoch, self.meter.take())
            if error := self.updater.hopeless(course.step, not course.running) or self.rollback.hopeless(course.step):
                self._stop(error)
            self._stop_if_asked()
            self._evaluate_if_due()
            if self.checkpoints.is_due(course.step):
                self.checkpoints.save(course.step)
        self._finish()

    def _step(self) -> None:
        course, began = self.course, time.perf_counter()
        objective, batches = course.next_step()
        if batches:
            learning_rate = self.schedule.apply(course.step - 1, course.total_steps)
            update = self.updater.update(objective, batches, course.step)
            self.meter.add(objective, update, learning_rate, time.perf_counter() - began)
            self.rollback.observe(objective, update.loss, course.step, last=not course.running)
            self.progress.update(course, update.loss, learning_rate, update.rows)

    def _probe_again(self) -> None:
        for tuning in self.tunings.values():
            tuning.refresh()

    def _follow_unfreezing(self) -> None:
        self.schedule.apply(self.course.step - 1, self.course.total_steps)
        self.rollback.add_unfrozen_weights()

    def _evaluate_if_due(self) -> None:
        course, every = self.course, self.settings.evaluation_steps
        if course.epoch_ended or not course.running or (every and course.step % every == 0):
            self.journal.log(course.step, course.epoch, self.evaluation.run(course.epoch, course.step))

    def _stop_if_asked(self) -> None:
        if self.settings.checkpoint_path is not None and (exit_with := self.stop_request.agreed()):
            self.checkpoints.save(self.course.step)
            if self.team.is_main:
                logger.warning(
                    f"Stopped by a signal after step {self.course.step}; resume_from_checkpoint=True goes on."
                )
            self._stop(exit_with)

    def _stop(self, error: BaseException) -> NoReturn:
        self.backend.close()
        raise error

    def _finish(self) -> None:
        course = self.course
        if course.step < course.total_steps and self.team.is_main:
            cause = f"the loader of {course.exhausted.name} ran out" if course.exhausted else "a loader was short"
            logger.warning(f"Training ends after {course.step} of {course.total_steps} planned steps: {cause}.")
        self.checkpoints.save(course.step)
        self.backend.close()
        if not self.evaluation.saved_a_model:
            self.output.save(self.model.save)
        self.journal.open()
        self.output.publish()
        if self.settings.checkpoint_path is not None and (exit_with := self.stop_request.agreed()):
            raise exit_with  # a signal during the last saves must still end the script
