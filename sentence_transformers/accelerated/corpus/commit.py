"""Ending a job: choosing the parts that stay, rebuilding the other rows, and listing what has changed."""

from __future__ import annotations

import json
import posixpath
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from .carried import packed, packed_type, unpacked
from .columns import EMBEDDING, ID, TRUNCATED, conformed
from .index import Index
from .parts import WORK, PartWriter, final, opened_part, tag_of, with_vectors
from .scan import POSITION, Scan
from .state import REJECTED, State, is_revision, reported_revision, write_manifest
from .storage import Folder, token

CHANGE_FORMATS = (".parquet", ".csv", ".jsonl")
_CHANGES = pa.schema({ID: "string", "change": "string"})
_REBUILT_ROWS = 8192


def next_state(folder: Folder, index: Index, state: State, run: dict[str, Any]) -> State:
    """Write what the next revision needs, and return it. `index` holds all documents."""
    litter = [name for name in (*folder.names(), *folder.names(WORK)) if _is_litter(name)]
    index.load_stored(folder)
    if lacking := index.find_missing(state.tag)[1]:
        raise RuntimeError(
            f"{lacking:,} documents have no vector: the input or the output changed while the job ran. Run it again, "
            "with every task if there are several."
        )
    schema = index.key_schema()
    files = _kept(index, schema)
    writer = PartWriter(folder, state.tag, is_staged=True, soon=False)
    truncated = index.number("SELECT count(*) FROM stored SEMI JOIN kept USING (part) WHERE truncated")
    for position, table in _rebuilt(folder, index, schema):
        writer.add([table], position)
        truncated += int(np.sum(table[TRUNCATED]))
    writer.flush()
    changes, removed = write_changes(folder, index, state, schema.field(ID).type)
    obsolete = [name for name in {*index.parts, *litter} if final(name) not in files]
    counts = {"documents": index.number("SELECT count(*) FROM documents"), "removed": removed, "truncated": truncated}
    files = dict(sorted((files | writer.written).items()))
    following = replace(state, revision=state.revision + 1, run=run, changes=changes)
    return replace(following, files=files, counts=counts, obsolete=sorted(obsolete))


def _is_litter(name: str) -> bool:
    is_draft = name.startswith(".") and name.endswith(".tmp")
    return is_draft or (name.startswith(f"{WORK}/") and not is_revision(name))


def _kept(index: Index, schema: pa.Schema) -> dict[str, int]:
    """Choose the parts that stay as they are: each row is wanted, and no earlier such part has it."""
    index.choose_parts("alike", (number for number, each in enumerate(index.schemas) if each and each.equals(schema)))
    index.run("""
        CREATE OR REPLACE TABLE kept AS
        FROM usable SEMI JOIN alike USING (part)
        EXCEPT SELECT part FROM stored ANTI JOIN documents USING (id, fingerprint);

        DELETE FROM kept WHERE part IN (
            WITH rows AS NOT MATERIALIZED (FROM stored SEMI JOIN kept USING (part)),
            repeated AS (SELECT hash(id) AS hash FROM rows GROUP BY ALL HAVING count(*) > 1)
            SELECT part FROM rows WHERE hash(id) IN (FROM repeated) QUALIFY part > min(part) OVER (PARTITION BY id)
        )
    """)
    counted = index.run("SELECT part, count(*) FROM stored SEMI JOIN kept USING (part) GROUP BY part")
    return {final(index.parts[number]): rows for number, rows in counted}


def _rebuilt(folder: Folder, index: Index, schema: pa.Schema) -> Iterator[tuple[int, pa.Table]]:
    """Yield the rows that no kept part has. They follow the order of the stored vectors, so each part is read once."""
    if index.number("SELECT count(*) FROM stored SEMI JOIN kept USING (part)") == index.number(
        "SELECT count(*) FROM documents"
    ):
        return
    # A document keeps its own vector to the bit, though the same text may have another one elsewhere.
    index.run("""
        CREATE OR REPLACE TABLE wanted AS
        SELECT position, id, unhex(fingerprint[:32]) AS text
        FROM documents ANTI JOIN (SELECT id FROM stored SEMI JOIN kept USING (part)) USING (id);

        CREATE OR REPLACE VIEW vectors AS
        SELECT id, unhex(fingerprint[:32]) AS text, part::BIGINT << 32 | row AS source
        FROM stored SEMI JOIN usable USING (part);

        CREATE OR REPLACE TABLE sources AS
        SELECT position, min(source) AS source FROM wanted JOIN vectors USING (id, text) GROUP BY position;

        INSERT INTO sources SELECT position, source
        FROM (FROM wanted ANTI JOIN sources USING (position))
        JOIN (SELECT text, min(source) AS source FROM vectors GROUP BY text) USING (text)
    """)
    plain = pa.schema([*((f"c{i}", packed_type(each.type)) for i, each in enumerate(schema)), ("position", pa.int64())])
    index.load("carried", plain, (_as_plain(keys, schema, plain) for _, keys in index.key_tables()))
    number, stored = -1, None
    for batch in index.batches("SELECT carried.*, source FROM carried JOIN sources USING (position) ORDER BY source"):
        parts, rows = np.divmod(batch["source"].to_numpy(), 1 << 32)
        keys = pa.table([unpacked(batch[i], each.type) for i, each in enumerate(schema)], schema=schema)
        starts = sorted({*np.unique(parts, return_index=True)[1].tolist(), *range(0, len(batch), _REBUILT_ROWS)})
        for start, stop in zip(starts, [*starts[1:], len(batch)]):
            if parts[start] != number:
                stored = _vectors(folder, index.parts[number := int(parts[start])])
            assert stored is not None
            yield (
                batch["position"][start].as_py(),
                with_vectors(keys[start:stop], *stored.take(rows[start:stop]).columns),
            )


def _as_plain(keys: pa.Table, schema: pa.Schema, plain: pa.Schema) -> pa.Table:
    return pa.table([*map(packed, conformed(keys, schema).columns), keys[POSITION]], schema=plain)


def _vectors(folder: Folder, name: str) -> pa.Table:
    try:
        with opened_part(folder, name) as file:
            return file.read([EMBEDDING, TRUNCATED]).combine_chunks()
    except (pa.ArrowInvalid, OSError) as error:
        raise ValueError(f"{folder.path(name)} is damaged ({error}). Delete it, and run the job again.") from None


def write_changes(folder: Folder, index: Index, state: State, id_type: pa.DataType) -> tuple[str, int]:
    """List the ids that differ from those of the last job that ended. Return the file, and how many are removed."""
    # To a database, the integer 7 is another id than the text "7".
    alike = [
        each and pa.types.is_integer(each.field(ID).type) == pa.types.is_integer(id_type) for each in index.schemas
    ]
    index.choose_parts("before", (n for n, name in enumerate(index.parts) if name in state.files and alike[n]))
    index.choose_parts("shown", (number for number, name in enumerate(index.parts) if name == final(name)))
    untold = state.changes is not None and state.revision > reported_revision(folder)
    earlier = _changes_in(folder, state) if untold else ()
    index.load("earlier", _CHANGES, (conformed(pa.table(batch), _CHANGES) for batch in earlier))
    index.run("""
        CREATE OR REPLACE TABLE removed AS
        SELECT DISTINCT id FROM (SELECT id FROM stored SEMI JOIN shown USING (part) UNION ALL SELECT id FROM earlier)
        ANTI JOIN documents USING (id)
    """)
    batches = index.batches("""
        SELECT id, 'changed' AS change FROM documents ANTI JOIN (
            FROM stored SEMI JOIN before USING (part) ANTI JOIN earlier USING (id)
        ) USING (id, fingerprint)
        UNION ALL SELECT id, 'removed' FROM removed
    """)
    odd = "SELECT count(*) FROM removed WHERE try_cast(id AS BIGINT)::VARCHAR IS DISTINCT FROM id"
    fits = id_type == pa.string() or (pa.types.is_integer(id_type) and not index.number(odd))
    schema = _CHANGES.set(
        0, pa.field(ID, pa.int64() if fits and id_type not in (pa.string(), pa.uint64()) else pa.string())
    )
    with folder.writing(name := f"{WORK}/{token()}.changes") as file, pq.ParquetWriter(file, schema) as writer:
        for batch in batches:
            writer.write(batch.cast(schema))
    return name, index.number("SELECT count(*) FROM removed")


def _changes_in(folder: Folder, state: State) -> Iterator[pa.RecordBatch]:
    with folder.open(str(state.changes)) as file:
        yield from pq.ParquetFile(file).iter_batches()


def cleared(folder: Folder, index: Index, state: State, settings: State) -> State:
    """Return the revision that drops all vectors for other `settings`. Each old id counts as changed or removed."""
    index.load_stored(folder)
    index.run("ALTER TABLE documents RENAME TO scanned; CREATE TABLE documents AS FROM scanned LIMIT 0")
    changes, _ = write_changes(folder, index, state, pa.string())
    index.run("DROP TABLE documents; ALTER TABLE scanned RENAME TO documents")
    obsolete = [name for name in index.parts if tag_of(name) == state.tag]
    return replace(settings, revision=state.revision + 1, changes=changes, obsolete=obsolete)


def with_rejected(folder: Folder, state: State, lines: Iterable[bytes]) -> State:
    """Put the readers' rejected rows into one file of the revision."""
    count = 0
    with folder.writing(name := f"{WORK}/{token()}.rejected") as file:
        for line in lines:
            file.write(line)
            count += 1
    return replace(state, rejected=name, counts=state.counts | {"rejected": count})


def rejected_lines(folder: Folder, scans: Sequence[Scan]) -> Iterator[bytes]:
    for name in filter(None, (scan.rejected for scan in scans)):
        with folder.open(name) as file:
            yield from file


def publish(folder: Folder, state: State, changes: Folder | None) -> None:
    """Write the lists of a revision that has been carried out, and then call the job complete."""
    if state.counts["rejected"]:
        with folder.open(str(state.rejected)) as source, folder.writing(REJECTED) as file:
            shutil.copyfileobj(source, file)
    else:
        folder.remove(REJECTED)
    if changes is not None:
        with folder.open(str(state.changes)) as source, changes.writing("") as file:
            _convert(source, file, posixpath.splitext(changes.root)[1].lower())
    write_manifest(folder, state, complete=True)


def _convert(source: IO[bytes], file: IO[bytes], suffix: str) -> None:
    if suffix == ".parquet":
        shutil.copyfileobj(source, file)
        return
    table = pq.ParquetFile(source)
    if suffix == ".csv":
        with pyarrow.csv.CSVWriter(file, table.schema_arrow) as writer:
            for batch in table.iter_batches():
                writer.write(batch)
    else:
        for batch in table.iter_batches():
            file.writelines(json.dumps(row).encode() + b"\n" for row in batch.to_pylist())
