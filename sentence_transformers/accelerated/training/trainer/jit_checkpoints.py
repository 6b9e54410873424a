"""`enable_jit_checkpoint` on several ranks, each of which hears of a signal at its own time, or not at all."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

from ...utils.patching import override
from ..step.collectives import true_on_any_rank
from .call import TrainerCall

if TYPE_CHECKING:
    from transformers.trainer_jit_checkpoint import CheckpointManager as JitManager

_BEFORE_THE_UPDATE = "on_pre_optimizer_step"
_EVENTS = ("on_step_begin", _BEFORE_THE_UPDATE, "on_step_end", "on_epoch_end")


def agree_on_jit_checkpoints(callbacks: list[TrainerCallback], call: TrainerCall) -> None:
    """Have all ranks write the checkpoint at the same event, until the call ends."""
    for callback in callbacks:
        manager = getattr(callback, "jit_manager", None)
        if manager is None:
            continue
        for event in _EVENTS:
            handler = partial(_handle_event, call, manager, event, getattr(callback, event))
            call.cleanup.enter_context(override(callback, event, handler))


def _handle_event(
    call: TrainerCall, manager: JitManager, event: str, stocks_handler: Callable[..., object], *args: Any, **kwargs: Any
) -> object:
    # If the forward passes of a step change state other than gradients, as in batch norm, the step is finished first.
    if event == _BEFORE_THE_UPDATE and call.steps is not None and call.steps.weights.buffers():
        return None
    if not true_on_any_rank(manager.is_checkpoint_requested, call.group):
        return None
    manager.is_checkpoint_requested = True
    if not call.group.is_main:
        manager.execute_jit_checkpoint = partial(_join_checkpoint, manager)
    return stocks_handler(*args, **kwargs)


def _join_checkpoint(manager: JitManager) -> None:
    """Take part without stock's marker file, which ranks that share the folder would each try to remove."""
    manager.is_checkpoint_requested = False
    manager.trainer._save_checkpoint(manager.trainer.model, trial=None)
