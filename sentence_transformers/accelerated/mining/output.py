"""The mined rows as a Parquet file, and the folder that holds the work behind them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..corpus.storage import Folder, Location
from .candidates import Candidates
from .selection import Rules
from .texts import Texts

FORMAT, VERSION = "sentence-transformers-accelerated negatives", 1
LAYOUTS = ("list", "n-tuple", "triplet")
_MANIFEST, _GROUP_ROWS = "manifest.json", 2048


@dataclass
class Report:
    """What mining found. Candidates are counted once for each query, however many positives it has."""

    queries: int = 0
    candidates: int = 0
    removed: Counter[str] = field(default_factory=Counter)  # candidates, by the first rule that removed them
    negatives: int = 0
    short_queries: int = 0  # with fewer negatives than were asked for
    rows: int = 0

    def __str__(self) -> str:
        removed = ", ".join(f"{count:,} {rule}" for rule, count in self.removed.items())
        return (
            f"{self.rows:,} rows; {self.negatives:,} negatives for {self.queries:,} queries, of which "
            f"{self.short_queries:,} have fewer than asked. Removed from {self.candidates:,} candidates: {removed}."
        )

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"removed": dict(self.removed)}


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

    def check(self) -> None:
        """Refuse an output that something else has written, or a later release."""
        manifest = Folder(self.work).read_json(_MANIFEST) if self.work.is_dir() else None
        taken = [self.file] if self._is_file else list(self.file.parent.glob("[!._]*"))
        if manifest is None and self.file.parent.is_file():
            raise FileExistsError(f"The output {self.file.parent} is a file. Name a folder or a .parquet file.")
        for path in taken:
            if path.exists() and (manifest is None or path == self.file) and not _is_ours(path):
                raise FileExistsError(f"{path} is not from mine_negatives. Name a new output.")
        if manifest is not None and manifest["version"] > VERSION:
            raise ValueError(
                f"{self.work} has format {manifest['version']}. Upgrade sentence-transformers-accelerated."
            )

    def begin(self) -> None:
        self._write_manifest(complete=False)

    def _write_manifest(self, **content: Any) -> None:
        Folder(self.work).write_json(_MANIFEST, {"format": FORMAT, "version": VERSION, **content})

    def write(
        self, rows: Iterable[Candidates], texts: Texts, rules: Rules, columns: tuple[str, str], layout: str, arrow: Path
    ) -> Report:
        """Write the Parquet file, and the same rows as an Arrow file that a `Dataset` can map."""
        report, numbered = Report(), [f"negative_{number + 1}" for number in range(rules.num_negatives)]
        others = {"list": ["negatives"], "n-tuple": numbered, "triplet": ["negative"]}[layout]
        fields = [(name, pa.list_(pa.string()) if name == "negatives" else pa.string()) for name in (*columns, *others)]
        schema = pa.schema([*fields, ("scores", pa.list_(pa.float32()))])
        records = _records(rows, texts, rules, layout, report)
        with (
            Folder(self.file.parent).writing(self.file.name) as file,
            Folder(self.work).writing(arrow.name) as mapped,
            pq.ParquetWriter(file, schema, compression="zstd") as writer,
            pa.ipc.new_stream(mapped, schema) as stream,
        ):
            writer.add_key_value_metadata({FORMAT: str(VERSION)})
            while some := list(islice(records, _GROUP_ROWS)):
                writer.write(table := pa.table(list(map(list, zip(*some))), schema=schema))
                stream.write(table)
                report.rows += len(some)
        self._write_manifest(complete=True, rules=asdict(rules), output_format=layout, report=report.as_dict())
        return report


def _is_ours(path: Path) -> bool:
    try:
        return FORMAT.encode() in (pq.read_metadata(path).metadata or {})
    except (pa.ArrowInvalid, OSError):
        return False


def _records(rows: Iterable[Candidates], texts: Texts, rules: Rules, layout: str, report: Report) -> Iterator[Any]:
    for row in rows:
        links, query, count = texts.links(row.query), texts.query(row.query), rules.num_negatives
        places = rules.select(row, links, report.removed)
        report.queries += 1
        report.candidates += row.found
        report.negatives += len(places)
        report.short_queries += len(places) < count
        negatives, scores = list(map(texts.passage, row.passages[places].tolist())), row.scores[places].tolist()
        for positive, score in zip(map(texts.passage, links.positives), row.scores[row.found :].tolist()):
            if layout == "list":
                yield query, positive, negatives, [score, *scores]
            elif layout == "triplet":
                yield from ((query, positive, text, [score, its]) for text, its in zip(negatives, scores))
            elif len(negatives) >= count:
                yield query, positive, *negatives[:count], [score, *scores[:count]]
