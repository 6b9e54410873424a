"""Building the parts of the training loop, in the order that they need."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from accelerate import Accelerator
from sentence_transformers.base.model import BaseModel

from ...data.batches import Batching
from ...data.loader import Loader, open_loader
from ...data.scheduler import MultiTaskScheduler
from ...distributed import launcher
from ...distributed.process_group import ProcessGroup
from ...utils import rng
from ...utils.logging import logger
from ..backends.base import Backend
from ..backends.choice import choose_backend, shards_weights
from ..checkpoint.best_model import OutputFolder
from ..checkpoint.manager import CheckpointManager, ResumableParts
from ..checkpoint.model_card import describe_run
from ..step.objective import Objective
from ..step.precision import Precision
from ..step.preparation import PreparedModels, StepPreparation
from ..step.train_step import TrainStep
from ..step.weights import Weights, join_modules
from ..time_limit import TimeLimit
from .arguments import FitArguments
from .evaluation import Evaluation, Evaluator, ScoreCallback
from .learning_rates import LRScheduler, check_schedule, freezing_by_pattern
from .loop import TrainingLoop
from .metrics import MetricsLogger, RunningMetrics
from .objectives import FitObjectives
from .progress import TrainingProgress
from .prompts import prompts_to_save, read_saved_prompts, with_roles
from .recovery import Rollback, StopRequest
from .updater import Updater
from .validation import Validation


@dataclass(frozen=True)
class LoopBuilder:
    """Builds the training loop from `fit`'s checked arguments. `cleanup` closes whatever is opened for the run."""

    model: BaseModel
    args: FitArguments
    accelerator: Accelerator
    group: ProcessGroup
    cleanup: ExitStack

    def build(
        self, objectives: FitObjectives, evaluator: Evaluator | None, callback: ScoreCallback | None
    ) -> TrainingLoop:
        time_limit = TimeLimit(self.args.max_minutes, self.group)

        # First come the checks that can refuse the run, while nothing has been changed.
        start_backend = choose_backend(self.accelerator, self.model, objectives.training, self.args.optimizer_options)
        preparation = StepPreparation(self.model, self.accelerator, self.group, self.cleanup, self.args.use_amp)
        weights = self._place_weights(preparation, objectives.training)
        output = OutputFolder(self.args.output_path, weights, self.group)
        checkpoints = CheckpointManager(self.args, self.model, self.group, self.cleanup)
        batching = Batching(self.group.size, self.accelerator.split_batches, checkpoints.scales_samplers)
        scheduler = self._open_loaders(objectives.training, batching)
        objectives = self._choose_prompts(objectives, checkpoints.uses_saved_prompts)
        checkpoints.check_fits(weights, objectives.training, scheduler)

        # Then comes what needs the whole weights, before the back end shards them.
        prepared = self._prepare_models(preparation, weights)
        if not checkpoints.resumes:
            for loader in scheduler.loaders:
                loader.compare_ranks()
        check_schedule(self.model, self.args)
        validation = Validation(objectives.validation, prepared, self.group, batching)
        metrics_logger = MetricsLogger(self.accelerator, output.path, self.group, objectives)
        self.model.prompts.update(prompts_to_save(objectives.training, self.args))
        describe_run(self.model, weights.losses, scheduler.loaders, self.args)

        backend = start_backend(weights, self.group, prepared.precision, self.args.optimizer_options)
        steps = _build_steps(prepared, backend, objectives.training, scheduler.loaders)
        parts = ResumableParts(
            scheduler=scheduler,
            updater=Updater(backend, steps, scheduler.seed),
            rollback=Rollback(backend, [step.title for step in steps], self.args),
            evaluation=Evaluation(evaluator, validation, callback, output, backend, prepared.precision, self.args),
            metrics=RunningMetrics([objective.name for objective in objectives.training], self.args.logging_steps),
            metrics_logger=metrics_logger,
        )
        checkpoints.restore(backend, parts)
        parts.rollback.start(scheduler.step)
        lr_scheduler = LRScheduler(self.model, backend.optimizer, self.args)
        self._warn_of_short_run(objectives.training, scheduler.total_steps)
        self._record_run(scheduler, prepared.precision, metrics_logger)
        return TrainingLoop(
            model=self.model,
            args=self.args,
            backend=backend,
            lr_scheduler=lr_scheduler,
            progress=self._start_progress_bar(scheduler),
            checkpoints=checkpoints,
            output=output,
            stop_request=self._listen_for_signals(),
            time_limit=time_limit,
            **parts._asdict(),
        )

    @property
    def _accumulation(self) -> int:
        return launcher.accumulation_of(self.accelerator)

    def _place_weights(self, preparation: StepPreparation, objectives: list[Objective]) -> Weights:
        root = join_modules(self.model, [objective.loss for objective in objectives])
        self.cleanup.enter_context(freezing_by_pattern(root, self.args.learning_rates))
        return preparation.place_weights(objectives, shards=shards_weights(self.accelerator))

    def _prepare_models(self, preparation: StepPreparation, weights: Weights) -> PreparedModels:
        self.cleanup.callback(self.model.eval)
        self.cleanup.callback(weights.root.zero_grad)
        return preparation.prepare_models(weights)

    def _open_loaders(self, objectives: list[Objective], batching: Batching) -> MultiTaskScheduler:
        """Open each objective's loader, and return the scheduler that takes steps from them."""
        self.cleanup.enter_context(rng.reseeding_afterwards())
        seed = self.group.broadcast_object(rng.draw_seed)
        loaders = []
        for index, objective in enumerate(objectives):
            # The first loader goes on from the script's own random state, and so shuffles as it would in a plain loop.
            if index == 0:
                stream = rng.RandomStream(rng.capture_state())
            else:
                stream = rng.RandomStream.seeded(seed, "loader", index, self.group.rank)
            loaders.append(self._open_loader(objective, batching, stream))
        return MultiTaskScheduler(
            loaders,
            epochs=self.args.epochs,
            steps_per_epoch=self.args.steps_per_epoch,
            max_steps=self.args.max_steps,
            proportional=self.args.objective_sampling == "proportional",
            weights=self.group.broadcast_object(lambda: [each.weight for each in objectives if each.weight]),
            accumulation=self._accumulation,
            seed=seed,
        )

    def _open_loader(self, objective: Objective, batching: Batching, stream: rng.RandomStream) -> Loader:
        opening = open_loader(
            objective.data,
            objective.title,
            objective.traits.needs,
            batching,
            stream,
            self.group,
            resumable=self.args.uses_checkpoints,
            survives_signals=self.args.checkpoint_path is not None,
        )
        return self.cleanup.enter_context(opening)

    def _choose_prompts(self, objectives: FitObjectives, uses_saved_prompts: bool) -> FitObjectives:
        saved = self.group.broadcast_object(lambda: read_saved_prompts(self.model)) if uses_saved_prompts else None
        return FitObjectives(
            training=with_roles(objectives.training, self.args, saved),
            validation=with_roles(objectives.validation, self.args, saved),
        )

    def _warn_of_short_run(self, objectives: list[Objective], total_steps: int) -> None:
        for wait in {objective.traits.steps_before_all_terms for objective in objectives}:
            if self.group.is_main and 0 < total_steps <= wait:
                logger.warning(f"The run ends before step {wait + 1}, at which progressive_steps adds the last layer.")

    def _record_run(self, scheduler: MultiTaskScheduler, precision: Precision, metrics_logger: MetricsLogger) -> None:
        """Record the run's size and precision in the model card and in the settings file."""
        facts = {
            "processes": self.group.size,
            "gradient_accumulation_steps": self._accumulation,
            "mixed_precision": precision.name,
            "total_steps": scheduler.total_steps,
        }
        self.model.model_card_data.all_hyperparameters.update(facts)
        metrics_logger.describe_run({**vars(self.args), **facts}, scheduler.loaders)

    def _start_progress_bar(self, scheduler: MultiTaskScheduler) -> TrainingProgress:
        progress = TrainingProgress(scheduler, self.args, self.group.size, self._accumulation, launcher.is_local_main())
        self.cleanup.callback(progress.close)
        return progress

    def _listen_for_signals(self) -> StopRequest:
        request = StopRequest(self.group)
        if self.args.checkpoint_path is not None:
            self.cleanup.enter_context(request.listening())
        return request


def _build_steps(
    prepared: PreparedModels, backend: Backend, objectives: list[Objective], loaders: Sequence[Loader]
) -> list[TrainStep]:
    return [
        prepared.build_step(objective, backend, rows_per_epoch=None if loader.drop_last else loader.row_count)
        for objective, loader in zip(objectives, loaders)
    ]
