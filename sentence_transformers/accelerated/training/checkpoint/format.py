"""The checkpoint format. A folder `checkpoint-<step>` holds the model, a state file and a manifest."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ...digests import digest_file
from ...utils.io import atomic_write, files_under, flush_tree, when_unused, write_json
from ...utils.logging import logger

FORMAT = "sentence-transformers-accelerated checkpoint"
VERSION = 3
MANIFEST = "checkpoint.json"
STATE = "training_state.pt"
_STATE_KEYS = (
    *("identity", "pretrained", "first_settings", "uses_saved_prompts", "fingerprint", "scales_samplers"),
    *("parameters", "parts", "backend", "rollback_copies"),
)
# The key under "parts" of each of the training loop's `ResumableParts`.
PART_KEYS = {
    "scheduler": "course",
    "updater": "updater",
    "rollback": "rollback",
    "evaluation": "evaluation",
    "metrics": "meter",
    "metrics_logger": "journal",
}


class DamagedCheckpointError(ValueError):
    pass


def folders_in(parent: Path) -> list[tuple[float, int, Path]]:
    """List the checkpoints in `parent` as (sequence number, step, folder), oldest first.

    The step alone does not tell the newest: a run may have started anew in the folder, or from an earlier step.
    """
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in parent.glob("checkpoint-*"))
    return sorted((_sequence(path), int(match[1]), path) for match, path in matches if match and _is_checkpoint(path))


def _is_checkpoint(folder: Path) -> bool:
    """Whether a folder holds more than the user's own files, which stay when a checkpoint is removed."""
    return any((folder / name).exists() for name in (MANIFEST, STATE, "trainer_state.json", "modules.json"))


def _sequence(folder: Path) -> float:
    """Read a checkpoint's sequence number. Stock's count as the oldest, and those of unknown age as the newest."""
    try:
        return int(json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["sequence"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return -math.inf if (folder / "trainer_state.json").exists() else math.inf


def keep_newest(parent: Path, limit: int) -> None:
    """Remove all but the newest `limit` checkpoints. Only those known to be ours are counted or removed."""
    for folder in [folder for sequence, _, folder in folders_in(parent) if math.isfinite(sequence)][:-limit]:
        remove(folder)


def write(parent: Path, step: int, save_model: Callable[[str], None], state: dict[str, Any]) -> None:
    """Write a checkpoint. The folder gets its name only once everything in it is on disk."""
    remove_leftovers(parent)
    final = parent / f"checkpoint-{step}"
    try:
        with atomic_write(parent, final.name) as drafts:
            save_model(str(draft := drafts / final.name))
            with (draft / STATE).open("wb") as file:  # through Python, so that a full disk is reported as one
                torch.save(state, file)
            digests = {name.as_posix(): digest_file(draft / name) for name in files_under(draft)}
            sequence = 1 + max((number for number, _, _ in folders_in(parent) if math.isfinite(number)), default=0)
            about = {"format": FORMAT, "version": VERSION, "step": step, "sequence": sequence}
            write_json(draft / MANIFEST, {**about, "files": digests})
            if final.exists():
                flush_tree(draft)
                remove(final)  # the new files then join any of the user's
    except Exception as error:  # safetensors and torch report a full disk in types of their own
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"Could not write {str(final)!r}: {cause}. The earlier checkpoints are intact.") from error


def remove(folder: Path) -> None:
    """Remove the files that the checkpoint's manifest names. Other files stay, and with them the folder."""
    try:
        names = {Path(name) for name in json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        names = {Path(STATE)}
    present = set(files_under(folder))
    if present <= {*names, Path(MANIFEST)} and not folder.is_symlink():
        removed = folder.with_name(f".{folder.name}.removed")
        when_unused(os.rename, folder, removed)
        when_unused(shutil.rmtree, removed)
        return
    for name in present & names:
        (folder / name).unlink()
    (folder / MANIFEST).unlink(missing_ok=True)
    for subfolder in {name.parent for name in present & names} - {Path()}:
        with suppress(OSError):
            (folder / subfolder).rmdir()


def remove_leftovers(parent: Path) -> None:
    """Remove the drafts that a killed run has left."""
    for path in parent.glob(".checkpoint-*"):
        if re.fullmatch(r"\.checkpoint-\d+\.(tmp|removed)", path.name):
            shutil.rmtree(path, ignore_errors=True)


def verify(folder: Path) -> None:
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no checkpoint at {str(folder)!r}.")
    if not (folder / MANIFEST).exists() and (folder / "trainer_state.json").exists():
        raise ValueError(
            f"{str(folder)!r} was written by stock's Trainer, whose data position fit cannot continue. Finish that "
            "run with SENTENCE_TRANSFORMERS_ACCELERATED=0, or load the folder with SentenceTransformer(path) and "
            "train on from its weights with a new checkpoint_path."
        )
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        version, digests = int(manifest["version"]), dict(manifest["files"])
        # The model card is there to be edited.
        checked = (digests.keys() | {STATE}) - {"README.md"} if version <= VERSION else set()
        changed = sorted(name for name in checked if digest_file(folder / name) != digests[name])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(f"The checkpoint {str(folder)!r} is damaged: {error}.") from error
    if version > VERSION:
        raise ValueError(
            f"{str(folder)!r} has checkpoint format {version}, and this release reads up to {VERSION}. "
            "Upgrade sentence-transformers-accelerated."
        )
    if changed:
        raise DamagedCheckpointError(f"The checkpoint {str(folder)!r} is damaged: {', '.join(changed)} changed.")


def newest_intact(parent: Path) -> Path | None:
    found = folders_in(parent)
    for _, _, folder in reversed(found):
        try:
            verify(folder)
        except DamagedCheckpointError as error:
            logger.warning(f"{error} It is skipped.")
        else:
            return folder
    if found:
        raise DamagedCheckpointError(f"Every checkpoint in {str(parent)!r} is damaged. Move them away to start anew.")
    logger.warning(f"No checkpoint in {str(parent)!r} to resume from; training starts at the beginning.")
    return None


def read_state(folder: Path) -> dict[str, Any]:
    """Load a checkpoint's training state in the current format. A missing key is an error."""
    state = torch.load(folder / STATE, map_location="cpu", weights_only=True)
    version = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["version"]
    if version == 1:
        state = _from_format_1(state)
    if version <= 2:  # such a run took no prompts from the model, and goes on as it began
        state |= {"pretrained": None, "first_settings": None, "uses_saved_prompts": False}
    missing = [key for key in _STATE_KEYS if key not in state]
    missing += [f"parts/{key}" for key in PART_KEYS.values() if key not in state.get("parts", {})]
    if missing:
        raise DamagedCheckpointError(f"The checkpoint {str(folder)!r} is damaged: its state lacks {missing}.")
    return state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a state of format 1, with defaults for the keys that all or only its early checkpoints lack."""
    late_keys = ("order or names of objectives", "prompts", "teacher", "mining corpus")
    early_run: dict[str, Any] = {key: [] for key in late_keys}
    work = {"rows": 0.0, "tokens": 0.0, "seconds": 0.0}
    early_parts = {"meter": {"window": [{}, {}, [], work, {}]}, "journal": {"path": None, "lines": 0}}
    added = {"trained_origin": None, "fingerprint": None, "parameters": None, "scales_samplers": False}
    completed = {"identity": early_run | state.get("identity", {}), "parts": early_parts | state.get("parts", {})}
    return added | state | completed
