"""Replacing the model in a folder, so that a kill leaves the old model or the new one, and the user's other files."""

from __future__ import annotations

import ctypes
import filecmp
import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...utils.io import WEIGHT_SUFFIXES, atomic_write, files_under, flush, flush_tree, when_unused, write_json

_MODULES = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_ADAPTER = "adapter_config.json"
_NEW_MODEL = ".new-model"
_AT_FDCWD = -100  # this and the next are Linux's, for `renameat2`
_RENAME_EXCHANGE = 2
_WEIGHT_FILE = re.compile(
    r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?"
    r"|adapter_model\.(safetensors|bin)|adapter_config\.json"
)


def replace_model(folder: Path, save: Callable[[str], object]) -> list[Path]:
    """Replace the model in `folder`, and return the new files."""
    folder = folder.resolve()
    finish_replacing(folder)
    with atomic_write(folder, "model") as draft:
        save(str(draft))
        names = sorted(files_under(draft), key=lambda name: name.suffix in WEIGHT_SUFFIXES)
        stale = find_stale_weights(folder, draft)
        same = [name for name in names if _has_same_content(draft / name, folder / name)]
        changed = [name for name in names if name not in same]
        if _could_mix_models(folder, {*changed, *stale}):
            if not _try_exchanging(folder, draft, changed, stale):
                _switch_to(draft, folder)
                finish_replacing(folder)
            draft.mkdir()  # it has been moved away, and nothing is left to move
            return names
        for name in stale:
            (folder / name).unlink()
        for name in same:
            (draft / name).unlink()
    return names


def _has_same_content(new: Path, old: Path) -> bool:
    return old.exists() and filecmp.cmp(new, old, shallow=False)


def _could_mix_models(folder: Path, affected: set[Path]) -> bool:
    """Whether a kill between two of these files' replacements could leave a mix of the old model and the new."""
    has_old_weights = any(name.suffix in WEIGHT_SUFFIXES and (folder / name).exists() for name in affected)
    return has_old_weights and len(affected - {Path("README.md")}) > 1


def find_stale_weights(folder: Path, new_model: Path) -> set[Path]:
    """Return the weight files of the folder's model that the new one lacks, and that could be loaded in its place."""
    if (new_model / _ADAPTER).exists():
        base_model = _read_json(new_model / _ADAPTER).get("base_model_name_or_path")
        if base_model and Path(base_model).resolve() == folder.resolve():
            return set()
    names = (path.name for path in folder.iterdir() if _WEIGHT_FILE.fullmatch(path.name))
    return {Path(name) for name in names if not (new_model / name).exists()}


def _switch_to(draft: Path, folder: Path) -> None:
    """Make the folder load the new model from a subfolder, by replacing one file: `modules.json`.

    This works on any file system, also where the folder is a mount point.
    """
    flush_tree(draft)
    modules = _read_json(draft / _MODULES)
    for module in modules:
        module["path"] = f"{_NEW_MODEL}/{module['path']}".rstrip("/")
    if _has_other_settings(draft, folder):
        # Prompts are read from the folder itself. For a moment it loads no model, in place of a mix of the two.
        write_json(folder / _MODULES, modules)
        _copy_atomically(draft / _MODEL_SETTINGS, folder / _MODEL_SETTINGS)
    when_unused(os.rename, draft, folder / _NEW_MODEL)
    flush(folder)
    write_json(folder / _MODULES, modules)


def finish_replacing(folder: Path) -> None:
    """Put a model that the folder loads from its subfolder in the usual place, also after a kill."""
    new_model = folder / _NEW_MODEL
    if not new_model.is_dir():
        return
    modules = _read_json(folder / _MODULES) if (folder / _MODULES).exists() else []
    if any(module["path"].startswith(_NEW_MODEL) for module in modules):
        for name in find_stale_weights(folder, new_model):
            (folder / name).unlink()
        list_of_modules_last = sorted(files_under(new_model), key=lambda name: name == Path(_MODULES))
        for name in list_of_modules_last:
            _copy_atomically(new_model / name, folder / name)
    when_unused(shutil.rmtree, new_model)


def _has_other_settings(draft: Path, folder: Path) -> bool:
    if not (draft / _MODEL_SETTINGS).exists():
        return False
    new = _read_json(draft / _MODEL_SETTINGS)
    old = _read_json(folder / _MODEL_SETTINGS) if (folder / _MODEL_SETTINGS).exists() else {}
    return any(new[key] != old.get(key) for key in new if key != "__version__")


def _read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _copy_atomically(source: Path, target: Path) -> None:
    with atomic_write(target.parent, target.name) as draft:
        shutil.copyfile(source, draft / target.name)


def _try_exchanging(folder: Path, draft: Path, changed: list[Path], stale: set[Path]) -> bool:
    """Build the new state beside the folder from hard links, and swap the two in one step. That needs Linux."""
    if sys.platform != "linux" or Path.cwd().is_relative_to(folder) or os.path.ismount(folder):
        return False
    staging = folder.with_name(f".{folder.name}.twin")
    try:
        shutil.rmtree(staging, ignore_errors=True)
        shutil.copytree(
            folder, staging, symlinks=True, copy_function=os.link, ignore=shutil.ignore_patterns(draft.name)
        )
        for name in (*changed, *stale):
            (staging / name).unlink(missing_ok=True)
        for name in changed:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(draft / name, staging / name)
        flush_tree(staging)
        libc = ctypes.CDLL(None)
        if libc.renameat2(_AT_FDCWD, os.fsencode(staging), _AT_FDCWD, os.fsencode(folder), _RENAME_EXCHANGE) != 0:
            return False
    except (OSError, AttributeError, TypeError):
        return False
    else:
        flush(folder.parent)
        return True
    finally:
        shutil.rmtree(staging, ignore_errors=True)
