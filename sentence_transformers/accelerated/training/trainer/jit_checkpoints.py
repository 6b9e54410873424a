"""`enable_jit_checkpoint` on several ranks, each of which hears of a signal at its own time, or not at all."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...distributed.process_group import ProcessGroup
from ...utils.patching import override

_BEFORE_THE_UPDATE = "on_pre_optimizer_step"
_EVENTS = ("on_step_begin", _BEFORE_THE_UPDATE, "on_step_end", "on_epoch_end")


def agree_on_jit_checkpoints(
    callbacks: list[Any], has_changed_state: Callable[[], bool], group: ProcessGroup, cleanup: ExitStack
) -> None:
    """Have all ranks write the checkpoint at the same event, until `cleanup`.

    If the forward passes of a step change state other than gradients, as in batch norm, the step is finished first.
    """

    def handle(manager: Any, event: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if event == _BEFORE_THE_UPDATE and has_changed_state():
            return None
        if not any(flag for (flag,) in group.sync(manager.is_checkpoint_requested)):
            return None
        manager.is_checkpoint_requested = True
        if not group.is_main:
            manager.execute_jit_checkpoint = partial(_join_checkpoint, manager)
        return stock(*args, **kwargs)

    for callback in callbacks:
        manager = getattr(callback, "jit_manager", None)
        for event in _EVENTS if manager is not None else ():
            cleanup.enter_context(override(callback, event, partial(handle, manager, event, getattr(callback, event))))


def _join_checkpoint(manager: Any) -> None:
    """Take part without stock's marker file, which ranks that share the folder would each try to remove."""
    manager.is_checkpoint_requested = False
    manager.trainer._save_checkpoint(manager.trainer.model, trial=None)
