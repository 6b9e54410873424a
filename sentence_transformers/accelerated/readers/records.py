"""Reading records lazily from lines, CSV, TSV, JSON and Parquet, compressed or not.

A file that could be read in two ways with different rows is refused. The error names the line and the option to set.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..utils.checks import require
from .formats.delimited import line_rows, table_rows
from .formats.json_records import json_rows
from .formats.source import DAMAGE, Rows, Seen, Source, TextFile, opened, suffix_of
from .options import ReadOptions

FORMATS = {"": "lines", ".txt": "lines", ".csv": "csv", ".tsv": "tsv"}
FORMATS |= {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
FORMATS |= {".parquet": "parquet", ".pq": "parquet", ".parq": "parquet"}
FORMAT_NAMES = "lines, csv, tsv, jsonl, json or parquet"


def format_of(source: Source) -> str:
    format = source.options.format or FORMATS.get(suffix_of(source.name))
    if format not in FORMATS.values():
        raise ValueError(f"unknown format. Set `format` to {FORMAT_NAMES}.")
    return str(format)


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
        encoding: Of lines, CSV and TSV files that are not UTF-8 and have no byte order mark. JSON is UTF-8.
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
    source = Source(path.name, partial(path.open, "rb"), options, is_pipe=not path.is_file())
    try:
        rows = numbered_records(source, columns, optional)
        yield from _without_blanks(rows, blank, [""] * len(columns) + [None] * len(optional))
    except (ValueError, *DAMAGE) as error:
        raise ValueError(f"{path}: {error}") from None


def numbered_records(
    source: Source,
    columns: Sequence[str],
    optional: Sequence[str] = (),
    sparse: Sequence[str] = (),
    seen: Seen | None = None,
) -> Rows:
    """Yield each record's line number, with its values in `columns`, `sparse` and `optional`.

    The file must have the `sparse` columns, but a JSON record may leave them out, as writers do with nulls.
    """
    format = format_of(source)
    required = [*columns, *sparse]
    seen = seen or Seen()
    with opened(source, seekable=format == "parquet") as data:
        try:
            if format == "parquet":
                require("parquet", "pyarrow")
                from .formats.parquet import parquet_rows

                yield from parquet_rows(data, required, optional, seen)
            elif format in ("jsonl", "json"):
                yield from json_rows(TextFile(data, source, is_json=True), format, columns, sparse, optional, seen)
            elif format == "lines":
                yield from line_rows(TextFile(data, source), required, optional, by_name=not source.options.format)
            else:
                yield from table_rows(TextFile(data, source), source, format, required, optional, seen)
        except UnicodeError as error:
            raise ValueError(f"the text cannot be decoded ({error}). Check the file, or set `encoding`.") from None


def _without_blanks(rows: Rows, blank: str, empty: list[Any]) -> Iterator[list[Any]]:
    first_blank = waiting = 0
    for line, values in rows:
        if values is None:
            first_blank, waiting = first_blank if waiting else line, waiting + 1
            continue
        if isinstance(values, ValueError):
            raise values
        if waiting and blank == "error":
            raise ValueError(f"line {first_blank} is blank. Set `blank` to 'skip', or to 'keep' to give it a row.")
        yield from (list(empty) for _ in range(waiting if blank == "keep" else 0))
        waiting = 0
        yield values
    yield from (list(empty) for _ in range(waiting if blank == "keep" else 0))
