"""Refusing an input that a job would overwrite."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from torch import nn

from ..storage.places import is_within


def refuse_inputs_in(outputs: Sequence[Path], inputs: Iterable[object]) -> None:
    """Refuse a model, a file or a folder that lies in an output, or whose files are links into one."""
    for given in inputs:
        path = _local_path(given)
        if path is None:
            continue
        for place in chain([path], _linked_files(path)):
            if any(is_within(place, output) for output in outputs):
                raise ValueError(f"{place} is in the output folder. Name another output.")


def _local_path(given: object) -> Path | None:
    """Return where an input is on the disk, or None for Python values, URLs and names on the Hub."""
    if isinstance(given, nn.Module):
        given = _loaded_from(given)
    if isinstance(given, str | os.PathLike) and os.path.exists(os.path.expanduser(given)):
        return Path(given).expanduser()
    return None


def _loaded_from(model: nn.Module) -> str | None:
    for module in model.modules():
        config = getattr(module, "config", None)
        name = getattr(config, "name_or_path", None)
        if name:
            return name
    return None


def _linked_files(folder: Path) -> list[Path]:
    """List the links to files in a folder and its subfolders, which is as deep as a model's files lie."""
    entries = [*folder.glob("*"), *folder.glob("*/*")]
    return [entry for entry in entries if entry.is_symlink() and entry.is_file()]
