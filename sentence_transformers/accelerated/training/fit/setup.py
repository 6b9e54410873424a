"""Building the parts of the training loop, in the order that they need."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from accelerate import Accelerator
from sentence_transformers import SentenceTransformer

from ...data.loader import open_loader
from ...data.scheduler import MultiTaskScheduler
from ...data.sources import Batching
from ...distributed import launcher
from ...distributed.process_group import ProcessGroup
from ...distributed.saving import forget_saves
from ...losses.traits import models_in
from ...modeling.cpu.allocator import memory_kept
from ...modeling.optimize import optimize
from ...utils import rng
from ...utils.logging import logger
from ..backends.base import Backend
from ..backends.choice import backend_for, shards_weights
from ..checkpoint.best_model import Output
from ..checkpoint.manager import Checkpoints, ResumableParts
from ..checkpoint.model_card import describe_run
from ..step.master_weights import required_autocast
from ..step.precision import Precision
from ..step.train_step import Optimizations, TrainStep, Updater
from ..step.weights import Weights, root_of
from .arguments import FitArguments, Objective, trained_prompts
from .evaluation import Evaluation, Validation
from .loop import TrainingLoop
from .metrics import MetricsLogger, Progress, RunningMetrics
from .optim import LRScheduler, frozen_by_pattern
from .prompts import roles_of, saved_prompts
from .recovery import Rollback, StopRequest


@dataclass(frozen=True)
class Setup:
    """Builds the training loop from `fit`'s checked arguments. `cleanup` closes whatever is opened for the run."""

    model: SentenceTransformer
    objectives: list[Objective]
    held_out: list[Objective]
    evaluator: Any
    callback: Callable[[float, Any, int], None] | None
    args: FitArguments
    accelerator: Accelerator
    group: ProcessGroup
    cleanup: ExitStack

    def build_loop(self) -> TrainingLoop:
        model, args, group, accelerator = self.model, self.args, self.group, self.accelerator
        # First come the checks that can refuse the run, while nothing has been changed.
        make_backend = backend_for(accelerator, model, self.objectives, args)
        weights = self._weights()
        output = Output(args.output_path, weights, group)
        checkpoints = Checkpoints(args, model, group, self.cleanup)
        batching = Batching(group.size, accelerator.split_batches, checkpoints.scales_samplers)
        scheduler = self._scheduler(batching)
        saved = group.broadcast_object(lambda: saved_prompts(model)) if checkpoints.uses_saved_prompts else None
        for objectives in (self.objectives, self.held_out):
            objectives[:] = [replace(each, roles=roles_of(each, args, saved)) for each in objectives]
        checkpoints.check_fits(weights, self.objectives, scheduler)

        # Then come the steps that need the whole weights, before the back end shards them.
        optimizations = self._prepare_models(weights)
        for loader in () if checkpoints.resumes else scheduler.loaders:
            loader.compare_ranks()
        precision = Precision(accelerator, args.use_amp, required_autocast(model))
        LRScheduler.check(model, args)
        validation = Validation(self.held_out, optimizations, Backend(weights, group), precision, batching)
        metrics_logger = MetricsLogger(accelerator, output.path, group, self.objectives, self.held_out)
        model.prompts.update(trained_prompts(self.objectives, args))
        describe_run(model, weights.losses, scheduler.loaders, args)

        backend: Backend = make_backend(weights, group, accelerator, precision, args)
        steps = [TrainStep(each, optimizations, backend, precision) for each in self.objectives]
        for step, loader in zip(steps, scheduler.loaders):
            step.gathering_loss.rows_in_a_pass = None if loader.drop_last else loader.row_count
        parts = ResumableParts(
            scheduler=scheduler,
            updater=Updater(backend, steps, scheduler.seed),
            rollback=Rollback(backend, [step.title for step in steps], args),
            evaluation=Evaluation(self.evaluator, validation, self.callback, output, backend, precision, args),
            metrics=RunningMetrics([each.name for each in self.objectives], args.logging_steps),
            metrics_logger=metrics_logger,
        )
        checkpoints.restore(backend, parts)
        parts.rollback.start(scheduler.step)
        return TrainingLoop(
            model=model,
            args=args,
            backend=backend,
            lr_scheduler=LRScheduler(model, backend.optimizer, args),
            progress=self._announce(scheduler, precision, metrics_logger),
            checkpoints=checkpoints,
            output=output,
            stop_request=self._stop_request(),
            **parts._asdict(),
        )

    def _weights(self) -> Weights:
        root = root_of(self.model, [each.loss for each in self.objectives])
        self.cleanup.enter_context(frozen_by_pattern(root, self.args.learning_rates))
        return Weights(
            self.model, self.objectives, launcher.device_of(self.accelerator), shards=shards_weights(self.accelerator)
        )

    def _scheduler(self, batching: Batching) -> MultiTaskScheduler:
        args, group = self.args, self.group
        self.cleanup.enter_context(rng.moving_on())
        seed = group.broadcast_object(rng.draw_seed)
        loaders = []
        for index, objective in enumerate(self.objectives):
            # The first loader goes on from the script's own random state, and so shuffles as it would in a plain loop.
            stream = rng.Stream.seeded(seed, "loader", index, group.rank) if index else rng.Stream(rng.capture())
            options = {"resumable": args.uses_checkpoints, "survives_signals": args.checkpoint_path is not None}
            opening = open_loader(
                objective.loader, objective.title, objective.traits.needs, batching, stream, group, **options
            )
            loaders.append(self.cleanup.enter_context(opening))
        return MultiTaskScheduler(
            loaders,
            epochs=args.epochs,
            steps_per_epoch=args.steps_per_epoch,
            max_steps=args.max_steps,
            proportional=args.objective_sampling == "proportional",
            weights=group.broadcast_object(lambda: [each.weight for each in self.objectives if each.weight]),
            accumulation=launcher.accumulation_of(self.accelerator),
            seed=seed,
        )

    def _prepare_models(self, weights: Weights) -> Optimizations:
        weights.convert_to_fp32()
        weights.copy_from_main(self.group)
        forget_saves()
        self.cleanup.callback(self.model.eval)
        self.cleanup.callback(weights.root.zero_grad)
        compile_options = launcher.compile_options_of(self.accelerator)
        optimizations = {
            each: optimize(each, weights.root, compile_options, weights.device) for each in models_in(weights.root)
        }
        if weights.device.type == "cpu":
            self.cleanup.enter_context(memory_kept(huge_pages=True))
        return optimizations

    def _announce(self, scheduler: MultiTaskScheduler, precision: Precision, metrics_logger: MetricsLogger) -> Progress:
        """Warn of what the losses need, record the run's size, and start the progress bar."""
        if self.group.is_main:
            self._warn_of_losses(scheduler.total_steps)
        size, accumulation = self.group.size, launcher.accumulation_of(self.accelerator)
        facts = {"processes": size, "gradient_accumulation_steps": accumulation, "mixed_precision": precision.name}
        self.model.model_card_data.all_hyperparameters.update(facts, total_steps=scheduler.total_steps)
        metrics_logger.describe(self.args, scheduler, facts)
        progress = Progress(scheduler, self.args, size, accumulation, launcher.is_local_main())
        self.cleanup.callback(progress.close)
        return progress

    def _warn_of_losses(self, total_steps: int) -> None:
        for wait in {each.traits.steps_before_all_terms for each in self.objectives}:
            if wait >= total_steps > 0:
                logger.warning(f"The run ends before step {wait + 1}, at which progressive_steps adds the last layer.")

    def _stop_request(self) -> StopRequest:
        request = StopRequest(self.group)
        if self.args.checkpoint_path is not None:
            self.cleanup.enter_context(request.listening())
        return request
