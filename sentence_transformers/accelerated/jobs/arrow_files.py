"""What the folders of `mine` and `train` share: knowing a folder as ours, sparing inputs, and writing rows."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch import nn

from ..readers.batches import in_batches
from ..storage.folder import Folder
from ..storage.places import is_within
from ..utils.io import when_unused

_TABLE_ROWS, _TABLE_CHARACTERS = 2048, 1 << 24


def read_manifest(work: Path, name: str, format: str, version: int, early: Sequence[str] = ()) -> dict[str, Any] | None:
    """Return the manifest of a work folder, or None if the folder is new. Refuse one that is not ours to use.

    `early` names the files that the job writes before its manifest.
    """
    manifest = Folder(work).read_json(name) if work.is_dir() else None
    if manifest is None:
        is_foreign = work.is_file() or any(path.name not in ("lock", *early) for path in work.glob("[!.]*"))
    else:
        is_foreign = not isinstance(manifest, dict) or manifest.get("format") != format
    if is_foreign:
        raise FileExistsError(f"{work} is not from this command. Name a new output.")
    if manifest is not None and manifest["version"] > version:
        raise ValueError(f"{work} has format {manifest['version']}. Upgrade sentence-transformers-accelerated.")
    return manifest


def refuse_inputs_in(outputs: Sequence[Path], inputs: Iterable[Any]) -> None:
    """Refuse a model or a folder that lies in an output, or whose files are links into one."""
    for given in inputs:
        if isinstance(given, nn.Module):
            configs = (getattr(module, "config", None) for module in given.modules())
            given = next(filter(None, (getattr(config, "name_or_path", None) for config in configs)), None)
        if not isinstance(given, str | os.PathLike) or not os.path.exists(os.path.expanduser(given)):
            continue
        path = Path(given).expanduser()
        links = (
            each for pattern in ("*", "*/*") for each in path.glob(pattern) if each.is_symlink() and each.is_file()
        )
        for each in (path, *links):
            if any(is_within(each, output) for output in outputs):
                raise ValueError(f"{each} is in the output folder. Name another output.")


def tables_of(records: Iterable[Sequence[Any]], schema: pa.Schema) -> Iterator[pa.Table]:
    for batch in in_batches(records, _TABLE_ROWS, _TABLE_CHARACTERS):
        yield pa.table(list(map(list, zip(*batch))), schema=schema)


@contextmanager
def writing_arrow(path: Path, schema: pa.Schema) -> Iterator[Any]:
    """Yield the writer of an Arrow file that a `Dataset` can map.

    A file that has these rows already stays as it is, because Windows cannot replace one that is mapped.
    """
    draft = path.with_name(f".{path.name}.draft")
    try:
        with Folder(path.parent).writing(draft.name) as file, pa.ipc.new_stream(file, schema) as stream:
            yield stream
        if not (path.exists() and filecmp.cmp(draft, path, shallow=False)):
            when_unused(os.replace, draft, path)
    finally:
        draft.unlink(missing_ok=True)
