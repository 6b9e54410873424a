"""What a Trainer's mixins share for the length of one call of `train` or `evaluate`."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field

from ...distributed.process_group import ProcessGroup
from ..checkpoint.trainer_state import LoaderPosition, TrainerExtraState
from .loader import GlobalBatchLoader
from .steps import TrainerSteps


@dataclass(frozen=True)
class StepStart:
    """Where a step began. A checkpoint that is written before its update resumes from there."""

    global_step: int
    batches_trained: int
    position: LoaderPosition


@dataclass
class TrainerCall:
    """The state of the outermost call of `train` or `evaluate`. An evaluation during training shares it."""

    group: ProcessGroup
    own_methods: set[str]  # that get a batch, and that the user has replaced
    cleanup: ExitStack = field(default_factory=ExitStack)
    steps: TrainerSteps | None = None  # from the moment at which stock prepares the model
    train_loader: GlobalBatchLoader | None = None
    resumed_from: str | None = None
    resumed_state: TrainerExtraState | None = None
    step_start: StepStart | None = None  # of the running step
    has_new_loss: bool = False  # from a prediction step, and not yet gathered
