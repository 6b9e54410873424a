"""The Parquet file of mined rows, and the folder that holds the work behind them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ..jobs.arrow_files import build_tables, open_arrow_writer
from ..jobs.work_folder import LocalWorkFolder
from ..storage.folder import Folder, Location
from ..utils.stored_format import StoredFormat
from .rows import MiningReport, Row
from .selection import SelectionRules

NEGATIVES_FORMAT = StoredFormat("negatives", 2)  # in format 1, a teacher's scores were not logits
_OTHER_FILE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".gz", ".txt", ".npy")


class MiningOutput(LocalWorkFolder):
    """A folder that holds `negatives.parquet` and the work folder, or a `.parquet` file with one beside it."""

    format = NEGATIVES_FORMAT
    state_file = "manifest.json"
    activity = "mining"

    def __init__(self, location: Location) -> None:
        if "://" in os.fspath(location):
            raise ValueError(f"`output` must be a local or mounted path, got {os.fspath(location)}.")
        path = Path(location).expanduser().absolute()
        suffix = path.suffix.lower()
        if suffix in _OTHER_FILE_SUFFIXES:
            raise ValueError(f"The output is Parquet. Name a folder or a .parquet file, not {path.name}.")
        self._is_file = suffix == ".parquet" and not path.is_dir()
        if self._is_file:
            self.file = path
            work = path.with_name(f".{path.name}.work")
        else:
            self.file = path / "negatives.parquet"
            work = path / ".work"
        super().__init__(path, work)

    @property
    def paths(self) -> list[str]:
        """The files and folders that hold the output, and so are never read as input."""
        if self._is_file:
            return [str(self.file), str(self.work)]
        return [str(self.file.parent)]

    def foreign_names(self, names: list[str], has_state: bool) -> list[str]:
        """A new output may hold hidden files and mined rows. Once it is ours, the user may add any file."""
        if has_state:
            return []
        visible = [name for name in names if not name.startswith((".", "_"))]
        return [name for name in visible if not is_mined(self.file.parent / name)]

    def check_is_ours(self) -> None:
        """Refuse an output that something else has written. An output file may share its folder with any other."""
        if self.file.parent.is_file():
            raise FileExistsError(f"The output {self.file.parent} is a file. Name a folder or a .parquet file.")
        if self._is_file:
            self.read_state()  # which refuses another program's work folder
        else:
            super().check_is_ours()
        if self.file.exists() and not is_mined(self.file):
            raise FileExistsError(f"{self.file} is not from this command. Name a new output.")

    def mark_incomplete(self) -> None:
        self.write_state({"complete": False})

    def mark_complete(self, rules: SelectionRules, output_format: str, report: MiningReport) -> None:
        self.write_state(
            {"complete": True, "rules": asdict(rules), "output_format": output_format, "report": report.as_dict()}
        )

    def write_rows(self, rows: Iterable[Row], schema: pa.Schema, arrow_file: Path) -> None:
        """Write the Parquet file, and the same rows as an Arrow file that a `Dataset` can map."""
        with (
            Folder(self.file.parent).writing(self.file.name) as file,
            open_arrow_writer(arrow_file, schema) as arrow_writer,
            pq.ParquetWriter(file, schema, compression="zstd") as parquet_writer,
        ):
            parquet_writer.add_key_value_metadata({NEGATIVES_FORMAT.name: str(NEGATIVES_FORMAT.version)})
            for table in build_tables(rows, schema):
                parquet_writer.write(table)
                arrow_writer.write(table)


def is_mined(path: Location) -> bool:
    """Whether a file holds rows that `mine_negatives` has written."""
    try:
        metadata = pq.read_metadata(path).metadata
    except (pa.ArrowInvalid, OSError):
        return False
    return metadata is not None and NEGATIVES_FORMAT.name.encode() in metadata
