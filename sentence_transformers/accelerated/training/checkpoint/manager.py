"""When `fit`'s checkpoints are written and removed, and how a run resumes from one."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from sentence_transformers.base.model import BaseModel

from ...data.scheduler import MultiTaskScheduler
from ...distributed.process_group import ProcessGroup
from ...utils.fingerprint import stored_fingerprint
from ...utils.io import file_lock, require_writable
from ..backends.base import Backend, BackendState
from ..fit.arguments import FitArguments
from ..fit.evaluation import Evaluation
from ..fit.metrics import MetricsLogger, RunningMetrics
from ..fit.recovery import Rollback
from ..fit.updater import Updater
from ..step.objective import Objective
from ..step.weights import Weights
from .best_model import join_own_save
from .fit_state import PART_KEYS, FitState, ParameterNames
from .format import find_newest_intact, folders_in, keep_newest, read_state, verify_checkpoint, write_checkpoint
from .origin import note_start
from .run_identity import RunIdentity


class ResumableParts(NamedTuple):
    """The parts of the training loop that have `state_dict` and `load_state_dict`, beside the back end."""

    scheduler: MultiTaskScheduler
    updater: Updater
    rollback: Rollback
    evaluation: Evaluation
    metrics: RunningMetrics
    metrics_logger: MetricsLogger


class CheckpointManager:
    """Saves and restores checkpoints. Only the main process touches files, so no shared file system is needed.

    A run calls `check_fits` before it changes the model, then `restore`, and from then on `save`.
    """

    def __init__(self, args: FitArguments, model: BaseModel, group: ProcessGroup, cleanup: ExitStack) -> None:
        """Lock the folder until `cleanup`, and read the checkpoint to resume from, if any."""
        self._args = args
        self._model = model
        self._group = group
        self._folder = args.checkpoint_path
        self._last_saved_step = 0
        # Only the main process has these three.
        self._identity: RunIdentity | None = None
        self._resumed_folder: Path | None = None
        self._resumed_state: FitState | None = None
        if args.uses_checkpoints and group.is_main:
            self._lock_folder(cleanup)
            self._resumed_folder = self._choose_checkpoint()
        if self._resumed_folder is not None:
            self._resumed_state = read_state(self._resumed_folder)

        state = self._resumed_state
        self.resumes = group.broadcast_object(lambda: state is not None)
        # A run that an earlier release began goes on without these two.
        self.scales_samplers = group.broadcast_object(lambda: state is None or state["scales_samplers"])
        self.uses_saved_prompts = group.broadcast_object(lambda: state is None or state["uses_saved_prompts"])

    def _lock_folder(self, cleanup: ExitStack) -> None:
        if self._folder is None:
            return
        require_writable(self._folder, "checkpoint_path")
        busy = RuntimeError(
            f"Another job is using the checkpoint_path {str(self._folder)!r}. Wait for it, or choose another."
        )
        cleanup.enter_context(file_lock(self._folder / ".lock", busy, required=False))

    def _choose_checkpoint(self) -> Path | None:
        wanted = self._args.resume_from_checkpoint
        if wanted is True:
            assert self._folder is not None
            return find_newest_intact(self._folder)
        checkpoint = wanted if isinstance(wanted, Path) else None
        if checkpoint is not None:
            verify_checkpoint(checkpoint)
        if self._folder is None:
            return checkpoint
        continues_in_place = checkpoint is not None and checkpoint.parent.samefile(self._folder)
        if not continues_in_place and folders_in(self._folder):
            raise FileExistsError(
                f"The checkpoint_path {str(self._folder)!r} holds an earlier run's checkpoints, which this run would "
                "replace. To continue that run, pass resume_from_checkpoint=True. To start anew, choose another "
                "checkpoint_path or delete them."
            )
        return checkpoint

    @property
    def _state(self) -> FitState:
        """The state to resume from, on the main process of a run that resumes."""
        assert self._resumed_state is not None
        return self._resumed_state

    def check_fits(self, weights: Weights, objectives: list[Objective], scheduler: MultiTaskScheduler) -> None:
        """Refuse a checkpoint of another run, before anything is changed. Then go to its place in the data."""
        if self._args.uses_checkpoints and self._group.is_main:
            self._identity = RunIdentity(weights, objectives, scheduler.loaders, self._args)
            if self._resumed_folder is not None:
                self._identity.continue_from(self._resumed_folder, self._state)
            note_start(self._model, self._identity.origin)
        if not self.resumes:
            return
        position = self._group.broadcast_object(lambda: self._state["parts"][PART_KEYS["scheduler"]])
        scheduler.load_state_dict(position, self._args.resume_on_other_rows)
        names = self._group.broadcast_object(lambda: self._state["parameters"])
        if names is not None:
            weights.add_trainable(names["trained"])
            weights.require_gradients(names["requiring_gradients"])

    def restore(self, backend: Backend, parts: ResumableParts) -> None:
        """Load the checkpoint to resume from, if any, into these parts. They are also what `save` stores."""
        self._backend = backend
        self._parts = parts
        if not self.resumes:
            return
        part_states = self._group.broadcast_object(lambda: self._state["parts"])
        for name, part in parts._asdict().items():
            if part is not parts.scheduler:  # which `check_fits` has restored
                part.load_state_dict(part_states[PART_KEYS[name]])
        backend.load_state_dict(self._state["backend"] if self._group.is_main else BackendState())
        if self._group.is_main:
            parts.evaluation.early_stopping.best_weights = self._state.get("best_weights", {})
            parts.rollback.copies.update(self._state["rollback_copies"])
        self._resumed_state = None  # which frees its tensors
        self._last_saved_step = parts.scheduler.step

    def is_due(self, step: int) -> bool:
        every = self._args.checkpoint_save_steps
        return every > 0 and step % every == 0

    def save(self, step: int) -> None:
        """Write a checkpoint, unless this step has one. All ranks call this together."""
        if self._folder is None or step == self._last_saved_step:
            return
        self._last_saved_step = step
        part_states = {PART_KEYS[name]: part.state_dict() for name, part in self._parts._asdict().items()}
        backend_state = self._backend.state_dict()
        with self._backend.whole_model():
            self._group.broadcast_object(self._backend.weights.check_finite)
            join_own_save(self._model, self._group)
            self._group.broadcast_object(lambda: self._write(step, part_states, backend_state))

    def _write(self, step: int, part_states: dict[str, object], backend_state: BackendState) -> None:
        assert self._folder is not None and self._identity is not None
        weights = self._backend.weights
        state = FitState(
            identity=self._identity.description,
            pretrained=self._identity.origin,
            first_settings=self._identity.first_settings,
            uses_saved_prompts=self.uses_saved_prompts,
            scales_samplers=self.scales_samplers,
            parameters=ParameterNames(
                trained=list(weights.trainable), requiring_gradients=weights.names_requiring_gradients()
            ),
            parts=part_states,
            backend=backend_state,
            rollback_copies=self._parts.rollback.copies,
            best_weights=self._parts.evaluation.early_stopping.best_weights,
            fingerprint=stored_fingerprint(self._model),
        )
        write_checkpoint(self._folder, step, self._model.save, state)
        if self._args.checkpoint_save_total_limit:
            keep_newest(self._folder, self._args.checkpoint_save_total_limit)
