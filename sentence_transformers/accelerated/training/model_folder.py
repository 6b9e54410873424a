"""Replacing the model in a folder that also holds the user's files."""

from __future__ import annotations

import ctypes
import filecmp
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from ..files import files_under, flush, flush_tree

_WEIGHT_SUFFIXES = (".safetensors", ".bin")
# An earlier model's weights under one of these names could be loaded in place of the new ones.
_WEIGHT_FILES = (
    "model.safetensors*",
    "model-*-of-*.safetensors",
    "pytorch_model*.bin*",
    "adapter_model.*",
    "adapter_config.json",
)


def replace_model(folder: Path, save: Callable[[str], object]) -> list[Path]:
    """Whenever the process ends, the folder holds the old model or the new, never a mix. Returns the new files."""
    folder = folder.resolve()
    draft, twin = folder / ".model-draft", folder.with_name(f".{folder.name}.twin")
    try:
        shutil.rmtree(draft, ignore_errors=True)
        save(str(draft))
        flush_tree(draft)
        names = sorted(files_under(draft), key=lambda name: name.suffix in _WEIGHT_SUFFIXES)
        stale = {path.relative_to(folder) for pattern in _WEIGHT_FILES for path in folder.glob(pattern)} - set(names)
        changed = [
            name
            for name in names
            if not (folder / name).exists() or not filecmp.cmp(draft / name, folder / name, False)
        ]
        old_weights = [
            name for name in (*changed, *stale) if name.suffix in _WEIGHT_SUFFIXES and (folder / name).exists()
        ]
        several = len({*changed, *stale} - {Path("README.md")}) > 1
        if old_weights and several:
            if _exchanged(folder, twin, draft, changed, stale):
                return names
            stale |= set(old_weights)  # without them, what lies there in between cannot be loaded
        for name in stale:
            (folder / name).unlink()
        for name in changed:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(folder / name)
        for parent in {(folder / name).parent for name in changed}:
            flush(parent)
        return names
    finally:
        for leftover in (draft, twin):
            shutil.rmtree(leftover, ignore_errors=True)


def _exchanged(folder: Path, twin: Path, draft: Path, changed: list[Path], stale: set[Path]) -> bool:
    """Build the new state beside the folder from hard links, and swap the two in one step. That needs Linux."""
    if Path.cwd().is_relative_to(folder):
        return False
    try:
        shutil.rmtree(twin, ignore_errors=True)
        shutil.copytree(folder, twin, symlinks=True, copy_function=os.link, ignore=shutil.ignore_patterns(draft.name))
        for name in (*changed, *stale):
            (twin / name).unlink(missing_ok=True)
        for name in changed:
            (twin / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(draft / name, twin / name)
        flush_tree(twin)
        here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
        if ctypes.CDLL(None).renameat2(here, os.fsencode(twin), here, os.fsencode(folder), exchange):
            return False
    except (OSError, AttributeError):
        return False
    flush(folder.parent)
    return True
