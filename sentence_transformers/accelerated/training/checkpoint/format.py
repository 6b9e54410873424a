"""`fit`'s checkpoints on disk. A folder `checkpoint-<step>` holds the model, a state file and a manifest."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, cast

import torch

from ...digests import digest_file
from ...utils.io import atomic_write, files_under, flush_tree, when_unused, write_json
from ...utils.logging import logger
from ...utils.stored_format import Content
from .fit_state import CHECKPOINT_FORMAT, FitState, find_missing_keys

MANIFEST = "checkpoint.json"
STATE = "training_state.pt"
_STOCKS_STATE = "trainer_state.json"
_MANIFEST_ERRORS = (FileNotFoundError, ValueError, KeyError, TypeError)


class DamagedCheckpointError(ValueError):
    """A checkpoint's files are missing, or are not those that were written."""


class CheckpointFolder(NamedTuple):
    """A checkpoint, with the fields in the order by which checkpoints are sorted."""

    sequence: float  # counts the checkpoints written in the parent folder; infinite if the manifest does not tell
    step: int
    path: Path


def step_of(folder: Path) -> int | None:
    """Return the step that a checkpoint's name gives, or None for any other name."""
    match = re.fullmatch(r"checkpoint-(\d+)", folder.name)
    return int(match[1]) if match else None


def folders_in(parent: Path) -> list[CheckpointFolder]:
    """List the checkpoints in `parent`, oldest first.

    The step alone does not tell the newest: a run may have started anew in the folder, or from an earlier step.
    """
    found = []
    for path in parent.glob("checkpoint-*"):
        step = step_of(path)
        if step is not None and _is_checkpoint(path):
            found.append(CheckpointFolder(_read_sequence(path), step, path))
    return sorted(found)


def _own_folders_in(parent: Path) -> list[CheckpointFolder]:
    return [folder for folder in folders_in(parent) if math.isfinite(folder.sequence)]


def _is_checkpoint(folder: Path) -> bool:
    """Whether a folder holds more than the user's own files, which stay when a checkpoint is removed."""
    return any((folder / name).exists() for name in (MANIFEST, STATE, _STOCKS_STATE, "modules.json"))


def _read_manifest(folder: Path) -> Content:
    return json.loads((folder / MANIFEST).read_text(encoding="utf-8"))


def _read_sequence(folder: Path) -> float:
    """Read a checkpoint's sequence number. Stock's count as the oldest, and those of unknown age as the newest."""
    try:
        return int(_read_manifest(folder)["sequence"])
    except _MANIFEST_ERRORS:
        return -math.inf if (folder / _STOCKS_STATE).exists() else math.inf


def keep_newest(parent: Path, limit: int) -> None:
    """Remove all but the newest `limit` checkpoints. Only those known to be ours are counted or removed."""
    for folder in _own_folders_in(parent)[:-limit]:
        remove(folder.path)


def write_checkpoint(parent: Path, step: int, save_model: Callable[[str], None], state: FitState) -> None:
    """Write a checkpoint. The folder gets its name only once everything in it is on disk."""
    remove_leftovers(parent)
    final = parent / f"checkpoint-{step}"
    try:
        with atomic_write(parent, final.name) as drafts:
            draft = drafts / final.name
            save_model(str(draft))
            with (draft / STATE).open("wb") as file:  # through Python, so that a full disk is reported as one
                torch.save(state, file)
            digests = {name.as_posix(): digest_file(draft / name) for name in files_under(draft)}
            sequence = 1 + max((folder.sequence for folder in _own_folders_in(parent)), default=0)
            manifest = {**CHECKPOINT_FORMAT.header(), "step": step, "sequence": sequence, "files": digests}
            write_json(draft / MANIFEST, manifest)
            if final.exists():
                flush_tree(draft)
                remove(final)  # the new files then join any of the user's
    except Exception as error:  # safetensors and torch report a full disk in types of their own
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"Could not write {str(final)!r}: {cause}. The earlier checkpoints are intact.") from error


def remove(folder: Path) -> None:
    """Remove the files that the checkpoint's manifest names. Other files stay, and with them the folder."""
    try:
        listed = {Path(name) for name in _read_manifest(folder)["files"]}
    except (OSError, *_MANIFEST_ERRORS):
        listed = {Path(STATE)}
    present = set(files_under(folder))
    if present <= {*listed, Path(MANIFEST)} and not folder.is_symlink():
        removed = folder.with_name(f".{folder.name}.removed")
        when_unused(os.rename, folder, removed)
        when_unused(shutil.rmtree, removed)
        return
    ours = present & listed
    for name in ours:
        (folder / name).unlink()
    (folder / MANIFEST).unlink(missing_ok=True)
    for subfolder in {name.parent for name in ours} - {Path()}:
        with suppress(OSError):
            (folder / subfolder).rmdir()


def remove_leftovers(parent: Path) -> None:
    """Remove the drafts that a killed run has left."""
    for path in parent.glob(".checkpoint-*"):
        if re.fullmatch(r"\.checkpoint-\d+\.(tmp|removed)", path.name):
            shutil.rmtree(path, ignore_errors=True)


def verify_checkpoint(folder: Path) -> None:
    """Refuse a checkpoint that is stock's, is from a later release, or differs from its manifest."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no checkpoint at {str(folder)!r}.")
    if not (folder / MANIFEST).exists() and (folder / _STOCKS_STATE).exists():
        raise ValueError(
            f"{str(folder)!r} was written by stock's Trainer, whose data position fit cannot continue. Finish that "
            "run with SENTENCE_TRANSFORMERS_ACCELERATED=0, or load the folder with SentenceTransformer(path) and "
            "train on from its weights with a new checkpoint_path."
        )
    with _reporting_damage(folder):
        manifest = _read_manifest(folder)
        version = int(manifest["version"])
        digests = dict(manifest["files"])
    CHECKPOINT_FORMAT.check_version(version, folder)
    checked = {STATE, *digests} - {"README.md"}  # the model card is there to be edited
    with _reporting_damage(folder):
        changed = sorted(name for name in checked if digest_file(folder / name) != digests[name])
    if changed:
        raise _damage_error(folder, f"{', '.join(changed)} changed")


@contextmanager
def _reporting_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except _MANIFEST_ERRORS as error:
        raise _damage_error(folder, str(error)) from error


def _damage_error(folder: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {str(folder)!r} is damaged: {cause}.")


def find_newest_intact(parent: Path) -> Path | None:
    """Return the newest checkpoint that is not damaged, or None if there is no checkpoint at all."""
    found = folders_in(parent)
    for folder in reversed(found):
        try:
            verify_checkpoint(folder.path)
        except DamagedCheckpointError as error:
            logger.warning(f"{error} It is skipped.")
        else:
            return folder.path
    if found:
        raise DamagedCheckpointError(f"Every checkpoint in {str(parent)!r} is damaged. Move them away to start anew.")
    logger.warning(f"No checkpoint in {str(parent)!r} to resume from; training starts at the beginning.")
    return None


def read_state(folder: Path) -> FitState:
    """Load a checkpoint's training state in the current format. A missing key is an error."""
    stored = torch.load(folder / STATE, map_location="cpu", weights_only=True)
    state = CHECKPOINT_FORMAT.migrate(stored, _read_manifest(folder)["version"], folder)
    missing = find_missing_keys(state)
    if missing:
        raise _damage_error(folder, f"its state lacks {missing}")
    return cast(FitState, state)
