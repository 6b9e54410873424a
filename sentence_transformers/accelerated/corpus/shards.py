"""Finding a corpus's shards, and dividing them among tasks and ranks."""

from __future__ import annotations

import glob
import os
import posixpath
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from ..data.readers import FORMATS, suffix_of
from ..utils.compat import dataset_fingerprint
from .storage import Folder, file_system

_FORMATS = FORMATS | {".json": "jsonl", ".pq": "parquet", ".parq": "parquet"}
_DATASET_SHARDS = 256


@dataclass(frozen=True)
class Shard:
    """A file or a run of a data set's rows. Of its rows, this reader takes every `step`-th from `first`."""

    name: str  # the path below the inputs' common folder
    size: int
    stamp: str  # changes when the file does
    format: str | None
    system: Any = field(compare=False)  # the file system, or the data set
    path: str = ""
    start: int = 0  # with `stop`, the rows of a data set
    stop: int = 0
    number: int = 0  # among all shards
    first: int = 0
    step: int = 1

    @property
    def is_dataset(self) -> bool:
        return self.format == "dataset"

    def takes(self, row: int) -> bool:
        return row % self.step == self.first


def find_shards(
    inputs: Any, format: str | None = None, options: Mapping[str, Any] | None = None, output: Folder | None = None
) -> list[Shard]:
    """List the shards of files, folders, globs, URLs or a `Dataset`, in the same order on any machine."""
    if format not in (None, *FORMATS.values()):
        raise ValueError(f"format must be lines, csv, tsv, jsonl or parquet, got {format!r}.")
    if "datasets" in sys.modules and isinstance(inputs, sys.modules["datasets"].Dataset):
        return _of_dataset(inputs)
    places = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not isinstance(places, Sequence) or not places or not all(isinstance(p, str | os.PathLike) for p in places):
        raise TypeError(f"inputs must be paths, globs, URLs or one datasets.Dataset, got {inputs!r:.80}.")
    roots, files = [], dict[tuple[str, str], Any]()
    for place in places:
        system, path = file_system(place, options)
        root, found = _files_at(system, path)
        if output is not None and type(output.system) is type(system):
            if (root + "/").startswith(output.root + "/"):
                raise ValueError(f"The input {os.fspath(place)} is in the output folder. Choose another output.")
            found = {path: info for path, info in found.items() if not path.startswith(output.root + "/")}
        if not found:
            raise FileNotFoundError(f"{os.fspath(place)}: no such file, and no files in such a folder or glob.")
        roots.append(root.lstrip("/"))
        files |= {(path, str(system.protocol)): (system, info) for path, info in found.items()}
    common, shards = posixpath.commonpath(roots), []
    for number, ((path, _), (system, info)) in enumerate(sorted(files.items())):
        name = path.lstrip("/")[len(common) :].lstrip("/")
        if (kind := format or _FORMATS.get(suffix_of(name))) is None:
            raise ValueError(
                f"{path}: unknown format. Leave the file out with a glob, or set `format` to lines, csv, tsv, jsonl "
                "or parquet."
            )
        stamp = next((str(info[key]) for key in ("ETag", "etag", "mtime", "updated") if key in info), "")
        shards.append(Shard(name, info.get("size") or 0, stamp, kind, system, path, number=number))
    return shards


def _files_at(system: Any, path: str) -> tuple[str, dict[str, Any]]:
    """Return the folder that a file, folder or glob starts from, and its files with their details."""
    if system.isfile(path):
        return posixpath.dirname(path), {path: _details(system, path, system.info(path))}
    if system.isdir(path):
        return path, dict(_below(system, path))
    if not glob.has_magic(path):
        if os.path.exists(path):
            raise ValueError(f"{path} is not a regular file. The job reads its input twice, so save it to one first.")
        return path, {}
    root, found = posixpath.dirname(re.split(r"[*?\[]", path)[0]), dict[str, Any]()
    for match, info in system.glob(path, detail=True).items():
        if not any(map(_is_hidden, match[len(root) :].split("/"))):
            found |= _below(system, match) if system.isdir(match) else {match: _details(system, match, info)}
    return root, found


def _below(system: Any, folder: str) -> Iterator[tuple[str, Any]]:
    for info in system.ls(folder, detail=True):
        path = info["name"].rstrip("/")
        if path == folder or _is_hidden(posixpath.basename(path)):
            continue
        info = _details(system, path, info)
        yield from _below(system, path) if info["type"] == "directory" else [(path, info)]


def _details(system: Any, path: str, info: Mapping[str, Any]) -> Mapping[str, Any]:
    return system.info(os.path.realpath(path)) if info.get("islink") else info


def _is_hidden(name: str) -> bool:
    return name.startswith(("_", "."))


def is_among(file: Folder, inputs: Any, options: Mapping[str, Any] | None) -> bool:
    """Whether a file, once it exists, is one of the inputs' shards."""
    places = [inputs] if isinstance(inputs, str | os.PathLike) else inputs if isinstance(inputs, Sequence) else ()
    for system, path in (file_system(place, options) for place in places):
        wanted, parts = path.split("/"), file.root.split("/")
        matches = len(parts) >= len(wanted) and all(a == b or fnmatchcase(a, b) for a, b in zip(parts, wanted))
        if type(system) is type(file.system) and (path == file.root or (matches and not _is_hidden(parts[-1]))):
            return True
    return False


def _of_dataset(dataset: Any) -> list[Shard]:
    stamp = dataset_fingerprint(dataset)
    runs = even_runs(len(dataset), min(_DATASET_SHARDS, max(1, len(dataset))))
    return [
        Shard("the data set", len(run), stamp, "dataset", dataset, start=run.start, stop=run.stop, number=number)
        for number, run in enumerate(runs)
    ]


def even_runs(rows: int, count: int) -> list[range]:
    return [range(rows * index // count, rows * (index + 1) // count) for index in range(count)]


def share_of(shards: Sequence[Shard], index: int, count: int) -> list[Shard]:
    """Return one of `count` shares of about equal size. Several readers take turns at the rows of a huge shard."""
    total, pieces = sum(shard.size for shard in shards) or 1, []
    for shard in shards:
        readers = max(1, int(shard.size * count / total + 0.4))
        firsts = range(shard.first, shard.first + readers * shard.step, shard.step)
        pieces += [replace(shard, size=shard.size // readers, first=each, step=readers * shard.step) for each in firsts]
    loads, mine = [0] * count, []
    for piece in sorted(pieces, key=lambda piece: -piece.size):
        lightest = loads.index(min(loads))
        loads[lightest] += piece.size + 1
        if lightest == index:
            mine.append(piece)
    return sorted(mine, key=lambda piece: (piece.number, piece.first))


def parse_task(task: str | Sequence[int] | None) -> tuple[int, int]:
    """Return a task's index from 0, and the number of tasks. Tasks may be numbered from 0 or from 1."""
    text = "0/1" if task is None else task if isinstance(task, str) else "/".join(map(str, task))
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if match is None or not max(1, int(match[1])) <= int(match[2]):
        raise ValueError(f"task must be like 3/20, for the third of 20 tasks, got {task!r}.")
    return int(match[1]) % int(match[2]), int(match[2])
