"""The training loop, and the parts it is made of."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from accelerate import Accelerator
from sentence_transformers import SentenceTransformer

from .. import launcher
from ..collectives import Team
from ..log import logger
from . import randomness
from .arguments import Objective, Settings
from .checkpoints import Checkpoints
from .course import Course
from .evaluation import Evaluation
from .feed import Feed
from .loaders import opened
from .model_card import describe_run
from .optimizer import Schedule, make_optimizer
from .output import Output
from .precision import Precision
from .progress import Progress
from .randomness import Stream
from .task import Task
from .updater import Updater
from .weights import Weights


class Run:
    """One call of `fit`. What it opens is closed with `cleanup`."""

    def __init__(
        self,
        model: SentenceTransformer,
        objectives: list[Objective],
        evaluator: Any,
        callback: Callable[[float, Any, int], None] | None,
        settings: Settings,
        accelerator: Accelerator,
        team: Team,
        cleanup: ExitStack,
    ) -> None:
        self.model, self.settings, self.team = model, settings, team
        self.output = Output(settings.output_path, team)
        self.checkpoints = Checkpoints(settings, model, team)
        self.evaluation = Evaluation(evaluator, callback, model, self.output, team, settings.save_best_model)

        cleanup.enter_context(randomness.moving_on())
        seed = team.from_main(randomness.draw_seed)
        feeds = [_open_feed(objective, index, seed, team, cleanup) for index, objective in enumerate(objectives)]
        accumulation = accelerator.gradient_accumulation_steps
        self.course = Course(feeds, settings.epochs, settings.steps_per_epoch, accumulation)

        device = launcher.device_of(accelerator)
        losses = [objective.loss for objective in objectives]
        weights = Weights(model, losses, device)
        weights.copy_from_main(team)
        cleanup.callback(weights.root.zero_grad)
        cleanup.callback(model.eval)
        precision = Precision(accelerator, settings.use_amp)
        self.tasks = [Task(objective, model, team, precision, device) for objective in objectives]
        optimizer = make_optimizer(weights.trainable, settings, announce=team.is_main)
        self.updater = Updater(weights, optimizer, precision, accelerator, team, settings.max_grad_norm, seed)

        self.checkpoints.track(weights, self.course, updater=self.updater, evaluation=self.evaluation)
        self.schedule = Schedule(model, optimizer, settings, self.course.total_steps)
        facts = {"processes": team.size, "gradient_accumulation_steps": accumulation, "mixed_precision": precision.name}
        describe_run(model, losses, feeds, settings, **facts, total_steps=self.course.total_steps)
        self.progress = Progress(self.course, settings, team.size, accumulation, launcher.is_local_main())
        cleanup.callback(self.progress.close)

    def train(self) -> None:
        course, every = self.course, self.settings.evaluation_steps
        while course.running:
            index, batches = course.next_step()
            if batches:
                learning_rate = self.schedule.apply(course.step - 1)
                loss = self.updater.update(self.tasks[index], batches, course.step)
                self.progress.update(course.epoch, loss, learning_rate, sum(len(run) for b in batches for run in b))
            if course.epoch_ended or not course.running or (every and course.step % every == 0):
                self.evaluation.run(course.epoch, course.step)
            if self.checkpoints.is_due(course.step):
                self.checkpoints.save(course.step)
        self._finish()

    def _finish(self) -> None:
        course = self.course
        if course.step < course.total_steps and self.team.is_main:
            cause = f"the loader of {course.exhausted.name} ran out" if course.exhausted else "a loader was short"
            logger.warning(f"Training ends after {course.step} of {course.total_steps} planned steps: {cause}.")
        self.checkpoints.save(course.step)
        if not self.evaluation.saved_a_model:
            self.output.save(self.model)
        self.output.publish()


def _open_feed(objective: Objective, index: int, seed: int, team: Team, cleanup: ExitStack) -> Feed:
    # The first loader goes on from the script's own random state, and so shuffles as it would in a plain loop.
    stream = Stream.seeded(seed, "loader", index, team.rank) if index else Stream(randomness.capture())
    feed = Feed(cleanup.enter_context(opened(objective.loader, team.size)), objective.name, stream, team)
    cleanup.callback(feed.close)
    return feed
