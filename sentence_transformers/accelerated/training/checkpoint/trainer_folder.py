"""The folders of a Trainer's checkpoints, which appear whole or not at all, and never replace another run's."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from sentence_transformers.base.trainer import BaseTrainer
from transformers.trainer import TRAINER_STATE_NAME

from ...distributed.process_group import ProcessGroup
from ...distributed.saving import has_own_save
from ...utils.compat.hf_transformers import CHECKPOINT_WRITERS
from ...utils.io import files_under, flush, flush_tree, when_unused, write_json
from ...utils.logging import logger
from ...utils.model_settings import is_from_library
from ...utils.patching import override
from .format import remove_leftovers, step_of
from .replacing import find_stale_weights
from .trainer_state import STATE_FILE, TrainerExtraState, write_state


@contextmanager
def writing_atomically(
    trainer: BaseTrainer, final: Path, state: TrainerExtraState | None, group: ProcessGroup
) -> Iterator[None]:
    """Have stock write the checkpoint `final` under a hidden name, and rename it after its last file.

    A subclass's own writers run as on stock: on every rank, and into the folder itself. The other files join theirs,
    and `trainer_state.json`, without which nothing resumes from the folder, comes last.
    """
    draft = final.with_name(f".{final.name}.tmp")
    saves = trainer.args.should_save
    own_writers = _find_own_writers(trainer)

    def write_into_draft(write: Callable[..., None], folder: str, *args: Any, **kwargs: Any) -> None:
        if saves:
            write(str(draft), *args, **kwargs)
        group.sync()  # a failure must be heard before stock's own barrier

    def finish(path: str) -> None:
        if trainer.state.best_global_step == trainer.state.global_step:  # stock looked for the folder in vain
            trainer.state.best_model_checkpoint = str(Path(path).parent)
        type(trainer.state).save_to_json(trainer.state, str(draft / TRAINER_STATE_NAME))
        if state is not None:
            write_state(draft, state)
        _publish_draft(draft, final, has_model="save_model" not in own_writers)

    with ExitStack() as stack:
        if saves:
            remove_leftovers(final.parent)
            draft.mkdir(parents=True)
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
        if own_writers:
            final.mkdir(parents=True, exist_ok=True)
            (final / TRAINER_STATE_NAME).unlink(missing_ok=True)
            group.sync()
        for name in CHECKPOINT_WRITERS:
            if name not in own_writers:
                stack.enter_context(override(trainer, name, partial(write_into_draft, getattr(trainer, name))))
        stack.enter_context(override(trainer.state, "save_to_json", finish))
        yield
    trainer.state.best_model_checkpoint = group.broadcast_object(lambda: trainer.state.best_model_checkpoint)


def _find_own_writers(trainer: BaseTrainer) -> set[str]:
    """Name the Trainer's methods that write into a checkpoint, and that run a user's code."""
    own = {name for name in CHECKPOINT_WRITERS if not is_from_library(getattr(trainer, name))}
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if not is_from_library(trainer._save) or has_own_save(model):
        own.add("save_model")
    return own


def _publish_draft(draft: Path, final: Path, has_model: bool) -> None:
    flush_tree(draft)
    if final.exists():
        _move_into(final, draft, has_model)
    else:
        when_unused(os.rename, draft, final)
    flush(final.parent)


def _move_into(final: Path, draft: Path, has_model: bool) -> None:
    """Move a checkpoint's files into a folder that exists, and keep the other files there."""
    stale = find_stale_weights(final, draft) if has_model else set()
    for name in (Path(TRAINER_STATE_NAME), Path(STATE_FILE), *stale):
        (final / name).unlink(missing_ok=True)
    for file in files_under(draft):
        if file != Path(TRAINER_STATE_NAME):
            (final / file).parent.mkdir(parents=True, exist_ok=True)
            when_unused(os.replace, draft / file, final / file)
    flush_tree(final)
    when_unused(os.replace, draft / TRAINER_STATE_NAME, final / TRAINER_STATE_NAME)
    flush(final)


def _list_whole_checkpoints(folder: str | Path) -> list[Path]:
    """List the checkpoints in a folder that were written to their end, by their steps."""
    steps = {}
    for path in Path(folder).glob("checkpoint-*"):
        step = step_of(path)
        if step is not None and (path / TRAINER_STATE_NAME).is_file():
            steps[path] = step
    return sorted(steps, key=lambda path: steps[path])


def find_last_checkpoint(folder: str) -> str | None:
    """Stand in for stock's `get_last_checkpoint`, which also takes a folder that holds only a callback's file."""
    whole = _list_whole_checkpoints(folder)
    return str(whole[-1]) if whole else None


def set_aside_earlier_run(folder: Path) -> None:
    """Move an earlier run's checkpoints to a subfolder, where a new run neither replaces nor resumes them."""
    earlier = _list_whole_checkpoints(folder)
    if not earlier:
        return
    number = 1
    while (folder / f"earlier-run-{number}").exists():
        number += 1
    target = folder / f"earlier-run-{number}"
    target.mkdir()
    for checkpoint in earlier:
        when_unused(os.rename, checkpoint, target / checkpoint.name)
        _point_at_moved_best(target / checkpoint.name / TRAINER_STATE_NAME, earlier)
    logger.warning(
        f"This run starts anew, so the earlier run's checkpoints have moved to {str(target)!r}. To continue that run, "
        "pass one of them as resume_from_checkpoint. Otherwise you can delete the folder."
    )


def _point_at_moved_best(file: Path, moved: list[Path]) -> None:
    """Have a moved checkpoint name its own run's best model, and not what a new run writes under that path."""
    with suppress(json.JSONDecodeError):  # a damaged checkpoint only moves
        state = json.loads(file.read_text(encoding="utf-8"))
        best = Path(state.get("best_model_checkpoint") or "").resolve()
        if best in moved:
            state["best_model_checkpoint"] = str(file.parents[1] / best.name)
            write_json(file, state)
