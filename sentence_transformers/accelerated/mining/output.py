"""The mined rows as a Parquet file, and the folder that holds the work behind them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..jobs.arrow_files import read_manifest, tables_of, writing_arrow
from ..readers.pairs.notes import describe_dropped
from ..storage.folder import Folder, Location
from .candidates import Candidates
from .selection import Selection
from .texts import Texts

FORMAT, VERSION = "sentence-transformers-accelerated negatives", 2  # in format 1, a teacher's scores were not logits
LAYOUTS = ("list", "n-tuple", "triplet")
_MANIFEST = "manifest.json"


@dataclass
class Report:
    """What mining found. Candidates are counted once for each query, however many positives it has."""

    queries: int = 0
    candidates: int = 0
    removed: Counter[str] = field(default_factory=Counter)  # candidates, by the first rule that removed them
    negatives: int = 0
    short_queries: int = 0  # with fewer negatives than were asked for
    rows: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # of the input, by the reason

    def __str__(self) -> str:
        removed = ", ".join(f"{count:,} {rule}" for rule, count in self.removed.items())
        dropped = f" {describe_dropped(self.dropped)}" if self.dropped.total() else ""
        return (
            f"{self.rows:,} rows; {self.negatives:,} negatives for {self.queries:,} queries, of which "
            f"{self.short_queries:,} have fewer than asked. Removed from {self.candidates:,} candidates: {removed}."
        ) + dropped

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"removed": dict(self.removed), "dropped": dict(+self.dropped)}


class Output:
    """A `.parquet` file with a hidden folder beside it, or a folder that holds the two."""

    def __init__(self, location: Location) -> None:
        if "://" in os.fspath(location):
            raise ValueError(f"The output must be a local or mounted path, got {os.fspath(location)}.")
        path = Path(location).expanduser().absolute()
        if path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".gz", ".txt", ".npy"):
            raise ValueError(f"The output is Parquet. Name a folder or a .parquet file, not {path.name}.")
        is_file = path.suffix.lower() == ".parquet" and not path.is_dir()
        self.file = path if is_file else path / "negatives.parquet"
        self.work = path.with_name(f".{path.name}.work") if is_file else path / ".work"
        self._is_file = is_file

    @property
    def paths(self) -> tuple[str, ...]:
        """The files and folders that hold the output."""
        return (str(self.file), str(self.work)) if self._is_file else (str(self.file.parent),)

    def check(self) -> None:
        """Refuse an output that something else has written, or a later release."""
        manifest = read_manifest(self.work, _MANIFEST, FORMAT, VERSION)
        taken = [self.file] if self._is_file else list(self.file.parent.glob("[!._]*"))
        if manifest is None and self.file.parent.is_file():
            raise FileExistsError(f"The output {self.file.parent} is a file. Name a folder or a .parquet file.")
        for path in taken:
            if path.exists() and (manifest is None or path == self.file) and not is_mined(path):
                raise FileExistsError(f"{path} is not from mine_negatives. Name a new output.")

    def begin(self) -> None:
        self._write_manifest(complete=False)

    def _write_manifest(self, **content: Any) -> None:
        Folder(self.work).write_json(_MANIFEST, {"format": FORMAT, "version": VERSION, **content})

    def write(self, rows: MinedRows, candidates: Iterable[Candidates], arrow: Path) -> None:
        """Write the Parquet file, and the same rows as an Arrow file that a `Dataset` can map."""
        with (
            Folder(self.file.parent).writing(self.file.name) as file,
            writing_arrow(arrow, rows.schema) as stream,
            pq.ParquetWriter(file, rows.schema, compression="zstd") as writer,
        ):
            writer.add_key_value_metadata({FORMAT: str(VERSION)})
            for table in tables_of(rows.records(candidates), rows.schema):
                writer.write(table)
                stream.write(table)
                rows.report.rows += len(table)
        rules = asdict(rows.selection.rules)
        self._write_manifest(complete=True, rules=rules, output_format=rows.layout, report=rows.report.as_dict())


def is_mined(path: Location) -> bool:
    """Whether a file holds rows that `mine_negatives` has written."""
    try:
        return FORMAT.encode() in (pq.read_metadata(path).metadata or {})
    except (pa.ArrowInvalid, OSError):
        return False


@dataclass(frozen=True)
class MinedRows:
    """Makes the output's rows of each query's candidates, and counts them in `report`."""

    texts: Texts
    selection: Selection
    columns: tuple[str, str]
    layout: str
    report: Report

    @property
    def schema(self) -> pa.Schema:
        numbered = [f"negative_{number + 1}" for number in range(self.selection.rules.num_negatives)]
        others = {"list": ["negatives"], "n-tuple": numbered, "triplet": ["negative"]}[self.layout]
        kind = pa.list_(pa.string()) if self.layout == "list" else pa.string()
        fields = [(name, pa.string()) for name in self.columns] + [(name, kind) for name in others]
        return pa.schema([*fields, ("scores", pa.list_(pa.float32()))])

    def records(self, candidates: Iterable[Candidates]) -> Iterator[tuple[Any, ...]]:
        texts, report, count = self.texts, self.report, self.selection.rules.num_negatives
        fewest = {"list": 0, "n-tuple": count, "triplet": 1}[self.layout]
        for row in candidates:
            links, query = texts.links(row.query), texts.query(row.query)
            given = self.selection.given(row, links)
            places = given + self.selection.mined(row, links, report.removed)
            report.queries += 1
            report.candidates += row.found
            report.negatives += len(places)
            report.short_queries += len(places) < count
            report.dropped["given negatives that are a positive or the query"] += len(links.given) - len(given)
            if len(places) < fewest:
                report.dropped["pairs with too few negatives"] += len(links.positives)
                continue
            if self.layout == "n-tuple":
                report.dropped["given negatives that have no column"] += max(0, len(given) - count)
            negatives = list(map(texts.passage, row.passages[places].tolist()))
            scores = row.output_scores[places].tolist()
            for positive, score in zip(map(texts.passage, links.positives), row.output_scores[row.found :].tolist()):
                if self.layout == "list":
                    yield query, positive, negatives, [score, *scores]
                elif self.layout == "triplet":
                    yield from ((query, positive, text, [score, its]) for text, its in zip(negatives, scores))
                else:
                    yield query, positive, *negatives[:count], [score, *scores[:count]]
