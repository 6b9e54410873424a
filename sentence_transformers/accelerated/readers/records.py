"""Reading records lazily from lines, CSV, TSV, JSON and Parquet, compressed or not.

A file that could be read in two ways with different rows is refused. The error names the line and the option to set.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ..utils.checks import require
from .formats.columns import NumberedRecords, ReadFindings, WantedColumns
from .formats.delimited import read_delimited
from .formats.files import DAMAGE, SourceFile, format_suffix, open_bytes
from .formats.json_records import read_json_records
from .formats.lines import read_lines
from .formats.text import TextFile
from .options import ReadOptions

FORMAT_OF_SUFFIX = {
    "": "lines",
    ".txt": "lines",
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".parq": "parquet",
}
FORMAT_NAMES = "lines, csv, tsv, jsonl, json or parquet"


def read_texts(path: str | os.PathLike[str], column: str = "text", **options: Any) -> Iterator[str]:
    """Yield the text of each record: a line, or the value in `column`. The options are those of `read_records`."""
    for number, (text,) in enumerate(read_records(path, [column], **options)):
        if isinstance(text, bool) or not isinstance(text, str | int):
            raise ValueError(f"{path}: record {number} has {text!r:.60} as its {column!r}, in place of a text.")
        yield str(text)


def read_records(
    path: str | os.PathLike[str],
    columns: Sequence[str],
    *,
    optional: Sequence[str] = (),
    format: str | None = None,
    encoding: str | None = None,
    blank: str = "error",
    quoted: bool | None = None,
    header: bool = True,
) -> Iterator[list[Any]]:
    """Yield each record's values in `columns`, and then in `optional`. Column names match in any letter case.

    Args:
        path: The file.
        columns: The columns that must be there.
        optional: Columns that give None where they are missing.
        format: lines, csv, tsv, jsonl, json or parquet. By default the file's name decides.
        encoding: The encoding of lines, CSV and TSV files that are not UTF-8 and have no byte order mark.
        blank: What a blank record before the end of the file is: an "error", nothing ("skip") or empty texts ("keep").
        quoted: Whether quotes enclose fields, as spreadsheets write them, or are part of the text. By default they
            enclose fields in CSV, and a TSV file that is valid both ways is refused where the two readings differ.
        header: False for a CSV or TSV file that has just `columns`, in that order, and no line that names them.
            The columns of a wider file are taken by their numbers, from "1".
    """
    path = Path(path)
    if blank not in ("error", "skip", "keep"):
        raise ValueError(f"blank must be 'error', 'skip' or 'keep', got {blank!r}.")
    options = ReadOptions(format, encoding, quoted, header)
    source = SourceFile(path.name, partial(_open_unnamed, path), options, is_pipe=not path.is_file())
    wanted = WantedColumns(columns, optional=optional)
    try:
        yield from _handle_blanks(read_numbered_records(source, wanted, ReadFindings()), wanted, blank)
    except (ValueError, *DAMAGE) as error:
        raise ValueError(f"{path}: {error}") from None


def _open_unnamed(path: Path) -> BinaryIO:
    """Open a file as a stream without a name, like a job's shards, since xopen would trust a ".gz" in the name."""
    file = io.FileIO(os.fspath(path))
    file.name = ""
    return io.BufferedReader(file)


def read_numbered_records(source: SourceFile, wanted: WantedColumns, seen: ReadFindings) -> NumberedRecords:
    """Yield each record's line number and wanted values, from the reader of the file's format."""
    format = source.options.format or FORMAT_OF_SUFFIX.get(format_suffix(source.name))
    if format is None or format not in FORMAT_OF_SUFFIX.values():
        raise ValueError(f"unknown format. Set `format` to {FORMAT_NAMES}.")
    with open_bytes(source, seekable=format == "parquet") as data:
        try:
            if format == "parquet":
                require("parquet", "pyarrow")
                from .formats.parquet import read_parquet_records

                yield from read_parquet_records(data, wanted, seen)
            elif format in ("jsonl", "json"):
                yield from read_json_records(TextFile(data, source, is_json=True), format, wanted, seen)
            elif format == "lines":
                yield from read_lines(TextFile(data, source), wanted)
            else:
                yield from read_delimited(TextFile(data, source), format, wanted, seen)
        except UnicodeError as error:
            raise ValueError(f"the text cannot be decoded ({error}). Check the file, or set `encoding`.") from None


def _handle_blanks(records: NumberedRecords, wanted: WantedColumns, blank: str) -> Iterator[list[Any]]:
    """Yield the records' values, and keep, skip or refuse the blank records. Blanks at the end are never an error."""
    first_blank_line = None
    for line, values in records:
        if isinstance(values, ValueError):
            raise values
        if values is not None:
            if first_blank_line is not None:
                raise ValueError(
                    f"line {first_blank_line} is blank. Set `blank` to 'skip', or to 'keep' to give it a row."
                )
            yield values
        elif blank == "keep":
            yield [""] * len(wanted.required) + [None] * len(wanted.optional)
        elif blank == "error" and first_blank_line is None:
            first_blank_line = line
