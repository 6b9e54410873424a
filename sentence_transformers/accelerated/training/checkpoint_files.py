"""The checkpoint format. A folder `checkpoint-<step>` holds the model, a state file and a manifest."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..digests import digest_file
from ..files import files_under, flush, flush_tree, write_json
from ..log import logger

FORMAT = "sentence-transformers-accelerated checkpoint"
VERSION = 1
MANIFEST = "checkpoint.json"
STATE = "training_state.pt"


class DamagedCheckpointError(ValueError):
    pass


def folders_in(parent: Path) -> list[tuple[int, Path]]:
    """The steps and folders of the checkpoints in `parent`, oldest first."""
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in parent.glob("checkpoint-*"))
    return sorted((int(match[1]), path) for match, path in matches if match and path.is_dir())


def write(parent: Path, step: int, save_model: Callable[[str], None], state: dict[str, Any]) -> None:
    """The folder gets its name only once everything in it is on disk."""
    for leftover in parent.glob(".checkpoint-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    draft, final = parent / f".checkpoint-{step}.draft", parent / f"checkpoint-{step}"
    try:
        save_model(str(draft))
        with (draft / STATE).open("wb") as file:  # through Python, so that a full disk is reported as one
            torch.save(state, file)
        digests = {name.as_posix(): digest_file(draft / name) for name in files_under(draft)}
        write_json(draft / MANIFEST, {"format": FORMAT, "version": VERSION, "step": step, "files": digests})
        flush_tree(draft)
        if final.exists():
            remove(final)
        draft.rename(final)
        flush(parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.removed")))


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
    for _, folder in reversed(found):
        try:
            verify(folder)
        except DamagedCheckpointError as error:
            logger.warning(f"{error} It is passed over.")
        else:
            return folder
    if found:
        raise DamagedCheckpointError(f"Every checkpoint in {str(parent)!r} is damaged. Move them away to start anew.")
    logger.warning(f"No checkpoint in {str(parent)!r} to resume from; training starts at the beginning.")
    return None


def read_state(folder: Path) -> dict[str, Any]:
    return torch.load(folder / STATE, map_location="cpu", weights_only=True)
