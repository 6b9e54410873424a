"""Which rows differ between two revisions.

A revision that changes rows stores a step: each such id, with the row's version before and after. The latest revision
also stores the version of every row, so that a damaged part cannot make the job forget an id.
"""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from ..readers.column_types import ID
from ..storage.folder import Folder, UnreachableError, token
from .index import Index
from .parts import WORK, final, tag_of
from .state import State, read_revision, reported_revision

CHANGE_FORMATS = (".parquet", ".csv", ".jsonl")
EMPTY_REVISION = 1  # an output's first revision has settings and no rows
_ABSENT, _UNKNOWN = 0, 1  # any other version is 64 bits of the row's fingerprint
_VERSION = "xor(('0x' || fingerprint[:16])::UBIGINT, ('0x' || lpad(fingerprint[33:], 16, '0'))::UBIGINT)"
_VERSIONS = pa.schema({ID: "string", "version": "uint64"})
_STEP = pa.schema({ID: "string", "before": "uint64", "after": "uint64"})
_STEPS = _STEP.append(pa.field("revision", pa.int64()))


class LostHistoryError(ValueError):
    def __init__(self, folder: Folder, since: int, cause: str) -> None:
        super().__init__(
            f"The changes to {folder.location} since revision {since} cannot be listed: {cause}. List every document "
            "with --changes-since 0 (changes_since=0), and load those into an emptied database."
        )


def load_committed(folder: Folder, index: Index, state: State) -> bool:
    """Make the view `committed` of a revision's ids and versions, and return whether it has them all."""
    readable = [n for n, name in enumerate(index.parts) if name in state.files and index.schemas[n] is not None]
    index.choose_parts("sound", set(readable) - index.damaged)
    is_whole = len(readable) == len(state.files)
    if state.versions is not None and not (is_whole and index.damaged.isdisjoint(readable)):
        try:
            index.load("versions", _VERSIONS, _tables_in(folder, state.versions))
            index.run("CREATE OR REPLACE VIEW committed AS FROM versions")
            return True
        except _LostFileError:
            pass
    index.choose_parts("readable", readable)
    index.run(f"""
        CREATE OR REPLACE VIEW committed AS
        SELECT id, {_VERSION} AS version FROM stored SEMI JOIN readable USING (part)
    """)
    return is_whole


def count_removed(index: Index, state: State) -> tuple[int, int]:
    """Return how many of the output's documents the input lacks, and how many the output has."""
    if state.files:
        ids = "committed"
    else:  # the parts of a first run that has not ended
        shown = (n for n, name in enumerate(index.parts) if name == final(name) and tag_of(name) == state.tag)
        index.choose_parts("shown", shown)
        ids = "(SELECT DISTINCT id FROM stored SEMI JOIN shown USING (part))"
    removed = index.number(f"SELECT count(*) FROM {ids} ANTI JOIN documents USING (id)")
    return removed, index.number(f"SELECT count(*) FROM {ids}")


def with_step(folder: Folder, index: Index, state: State, following: State, schema: pa.Schema | None) -> State:
    """Add its history to the revision after `state`. Its rows are the documents with `schema`, or with None, none."""
    is_whole = load_committed(folder, index, state)
    rows = f"(SELECT id, fingerprint FROM documents {'LIMIT 0' if schema is None else ''})"
    step = None
    if state.revision > EMPTY_REVISION:
        # A row of a damaged part counts as renewed, since a reader may have taken the damaged vector.
        index.run(f"""
            CREATE OR REPLACE TABLE renewed AS
            FROM {rows} ANTI JOIN (FROM stored SEMI JOIN sound USING (part)) USING (id, fingerprint);

            CREATE OR REPLACE TABLE step AS
            SELECT id, if(version = {_VERSION}, {_UNKNOWN}, coalesce(version, {_ABSENT})) AS before, {_VERSION} AS after
            FROM renewed LEFT JOIN committed USING (id);

            INSERT INTO step SELECT id, version, {_ABSENT} FROM committed ANTI JOIN {rows} USING (id)
        """)
        step = _stored(folder, f"{WORK}/{following.revision:08d}-{token()}.changes", index.batches("FROM step"), _STEP)
    query = f"SELECT id, {_VERSION} FROM {rows}"
    versions = _stored(folder, f"{WORK}/{token()}.ids", index.batches(query), _VERSIONS)
    earlier = (each for name, each in zip(index.parts, index.schemas) if name in state.files and each is not None)
    earlier_schema = next(earlier, None)
    return replace(
        following,
        changes=step,
        versions=versions,
        changes_all=schema is None or earlier_schema is None or _reads_differently(earlier_schema, schema),
        integer_ids=schema is not None and _is_int64(schema.field(ID).type),
        previous=state.revision if state.changes or state.changes_all else state.previous,
        oldest=_oldest(folder, state) if is_whole else following.revision,
        since=min(reported_revision(folder), state.revision),
    )


def _is_int64(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) and kind != pa.uint64()


def _reads_differently(earlier: pa.Schema, schema: pa.Schema) -> bool:
    """Whether the same documents give other rows. To a database, the integer 7 is not the text "7"."""
    if earlier.names != schema.names:
        return True
    pairs = (pair for pair in zip(earlier.types, schema.types) if pa.null() not in pair)
    return any(_is_text(old) != _is_text(new) for old, new in pairs)


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _stored(folder: Folder, name: str, batches: Iterator[pa.RecordBatch], schema: pa.Schema) -> str | None:
    """Write the batches to a file and return its name, unless there are none."""
    first = next(batches, None)
    if first is None:
        return None
    options = {"compression": "zstd", "use_dictionary": False, "write_page_checksum": True}
    with folder.writing(name) as file, pq.ParquetWriter(file, schema, **options) as writer:
        for batch in chain([first], batches):
            writer.write(batch.rename_columns(schema.names).cast(schema))
    return name


class _LostFileError(Exception):
    pass


def _tables_in(folder: Folder, name: str) -> Iterator[pa.Table]:
    try:
        with folder.open(name, in_order=False) as file:
            for batch in pq.ParquetFile(file, page_checksum_verification=True).iter_batches():
                yield pa.table(batch)
    except (pa.ArrowInvalid, OSError, UnreachableError) as error:
        if isinstance(error, UnreachableError) and not error.is_missing:
            raise
        raise _LostFileError(f"{name} is missing or damaged") from None


def _oldest(folder: Folder, state: State) -> int:
    """Format 1 has one list, which reaches back to the last run that had ended."""
    return min(reported_revision(folder), state.revision - 1) if state.oldest is None else state.oldest


def steps_since(folder: Folder, state: State, since: int) -> list[State]:
    """Return the revisions after `since`, up to `state`, that changed any row. Refuse if one is not known."""
    if since > state.revision:
        raise ValueError(f"`changes_since` is {since}, but {folder.location} is only at revision {state.revision}.")
    if since <= EMPTY_REVISION or since == state.revision:
        return []
    if since < (oldest := _oldest(folder, state)):
        raise LostHistoryError(folder, since, f"its history begins at revision {oldest}")
    steps = [state]
    while steps[-1].previous > since:
        earlier = read_revision(folder, steps[-1].previous)
        if earlier is None:
            raise LostHistoryError(folder, since, f"revision {steps[-1].previous} is missing from {WORK}/")
        steps.append(earlier)
    present = set(folder.names(WORK))
    if lost := next((step.changes for step in steps if step.changes and step.changes not in present), None):
        raise LostHistoryError(folder, since, f"{lost} is missing")
    return [step for step in steps if step.changes or step.changes_all]


def list_changes(folder: Folder, index: Index, state: State, since: int) -> dict[str, int]:
    """Make the table `listed` of the ids whose rows differ between two revisions. Count them by their change."""
    steps = steps_since(folder, state, since)
    changes_all = since <= EMPTY_REVISION or any(step.changes_all for step in steps)
    try:
        index.load("steps", _STEPS, (table for step in steps for table in _step_tables(folder, step)))
        index.load("everything", _VERSIONS, _tables_in(folder, str(state.versions)) if changes_all else ())
    except _LostFileError as error:
        raise LostHistoryError(folder, since, str(error)) from None
    index.run(f"""
        CREATE OR REPLACE TABLE listed AS
        SELECT id, 'changed' AS change FROM everything
        UNION ALL SELECT id, if(last = {_ABSENT}, 'removed', 'changed') FROM (
            SELECT id, arg_min(before, revision) AS first, arg_max(after, revision) AS last,
                bool_or(before = {_UNKNOWN}) AS is_unknown
            FROM steps GROUP BY id
        ) WHERE if(last = {_ABSENT}, first != last, NOT {changes_all} AND (first != last OR is_unknown))
    """)
    return dict(index.run("SELECT change, count(*) FROM listed GROUP BY change"))


def _step_tables(folder: Folder, step: State) -> Iterator[pa.Table]:
    for table in () if step.changes is None else _tables_in(folder, step.changes):
        columns = table.columns
        if "change" in table.column_names:  # format 1
            is_removed = np.asarray(table["change"]) == "removed"
            columns = [table[ID], np.full(len(table), _UNKNOWN), np.where(is_removed, _ABSENT, _UNKNOWN)]
        yield pa.table([*columns, np.full(len(table), step.revision)], names=_STEPS.names).cast(_STEPS)


def write_listed(index: Index, state: State, target: Folder) -> None:
    """Write the table `listed` to the user's file, with integer ids if the output has those."""
    odd = "SELECT count(*) FROM listed WHERE try_cast(id AS BIGINT)::VARCHAR IS DISTINCT FROM id"
    schema = pa.schema({ID: "int64" if state.integer_ids and not index.number(odd) else "string", "change": "string"})
    with target.writing("") as file:
        batches = (batch.cast(schema) for batch in index.batches("FROM listed"))
        _write_as(posixpath.splitext(target.root)[1].lower(), file, schema, batches)


def _write_as(suffix: str, file: IO[bytes], schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    if suffix == ".jsonl":
        for batch in batches:
            file.writelines(json.dumps(row).encode() + b"\n" for row in batch.to_pylist())
        return
    with (pq.ParquetWriter if suffix == ".parquet" else pyarrow.csv.CSVWriter)(file, schema) as writer:
        for batch in batches:
            writer.write(batch)
