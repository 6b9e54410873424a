"""Finding a corpus's shards, and dividing them among tasks and ranks."""

from __future__ import annotations

import math
import os
import posixpath
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..storage.folder import WEB_PREFIXES, Folder
from ..utils.compat import dataset_fingerprint
from .formats.source import suffix_of
from .listing import list_inputs
from .records import FORMAT_NAMES, FORMATS

_STAMPS = ("ETag", "etag", "mtime", "updated", "Last-Modified")
_DATASET_SHARDS = 256


@dataclass(frozen=True)
class Shard:
    """A file or a run of a data set's rows, or one reader's share of either.

    The reader takes every `step`-th row from `first`. Of a Parquet file it takes its `row_groups.group_shares`.
    """

    name: str  # the path below the inputs' common folder
    size: int
    stamp: str  # changes when the file does
    format: str | None
    system: Any = field(compare=False)  # the file system, or the data set
    path: str = ""
    start: int = 0  # with `stop`, the rows of a data set
    stop: int = 0
    number: int = 0  # among all shards
    turns: tuple[tuple[int, int], ...] = ()  # this reader's index and the number of readers: of tasks, then of ranks

    @cached_property
    def first(self) -> int:
        first = 0
        for index, count in reversed(self.turns):
            first = first * count + index
        return first

    @cached_property
    def step(self) -> int:
        return math.prod(count for _, count in self.turns)

    @property
    def whole(self) -> Shard:
        return replace(self, size=self.size * self.step, turns=())

    @property
    def is_dataset(self) -> bool:
        return self.format == "dataset"

    def takes(self, row: int) -> bool:
        return row % self.step == self.first


def file_name_of(path: str) -> str:
    """Return the name that tells a file's format, which in a URL ends before the query."""
    return posixpath.basename(path.partition("?")[0] if path.startswith(WEB_PREFIXES) else path)


def find_shards(
    inputs: Any,
    format: str | None = None,
    options: Mapping[str, Any] | None = None,
    output: Folder | Sequence[Folder] = (),
) -> list[Shard]:
    """List the shards of files, folders, globs, URLs or a `Dataset`, in the same order on any machine.

    `output` names the files and folders that the job writes. A folder or glob that holds them is listed without them,
    and an input that is one of them, or is inside one, is refused.
    """
    if format not in (None, *FORMATS.values()):
        raise ValueError(f"`format` must be {FORMAT_NAMES}, got {format!r}.")
    if "datasets" in sys.modules and isinstance(inputs, sys.modules["datasets"].Dataset):
        return _of_dataset(inputs)
    places = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not isinstance(places, Sequence) or not places or not all(isinstance(p, str | os.PathLike) for p in places):
        raise TypeError(f"inputs must be paths, globs, URLs or one datasets.Dataset, got {inputs!r:.80}.")
    roots, files = list_inputs(places, options, [output] if isinstance(output, Folder) else output)
    common = posixpath.commonpath([root.lstrip("/") for root in roots])
    shards = []
    for number, (system, path, info) in enumerate(files):
        name = path.lstrip("/")[len(common) :].lstrip("/")
        stamp = next((str(info[key]) for key in _STAMPS if key in info), "")
        kind = format or FORMATS.get(suffix_of(file_name_of(path)))
        if kind in (None, "lines") and format is None and info.get("mimetype") == "text/html":
            raise ValueError(f"{path} is a web page. Name the files that it links to, or a glob such as {path}/*.csv.")
        if kind is None:
            raise ValueError(
                f"{path}: unknown format. Leave the file out with a glob, or set `format` to {FORMAT_NAMES}."
            )
        shards.append(Shard(name, info.get("size") or 0, stamp, kind, system, path, number=number))
    return shards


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
    """Return one of `count` shares of about equal size. Several readers share a huge shard."""
    total, pieces = sum(shard.size for shard in shards) or 1, []
    for shard in shards:
        readers = int(shard.size * count / total + 0.4)
        if readers < 2:
            pieces.append(shard)
            continue
        for reader in range(readers):
            pieces.append(replace(shard, size=shard.size // readers, turns=(*shard.turns, (reader, readers))))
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
