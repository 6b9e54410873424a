"""Ending a job: choosing the parts that stay, rebuilding the other rows, and telling what has changed."""

from __future__ import annotations

import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..readers.column_types import EMBEDDING, TRUNCATED, conformed
from ..storage.folder import Folder, token
from . import history
from .carried import packed, packed_type, unpacked
from .index import Index
from .parts import WORK, PartWriter, final, read_part, tag_of, with_vectors
from .scan import POSITION, Scan
from .state import REJECTED, State, is_ours, is_passing, write_manifest

_REBUILT_ROWS = 8192


def next_state(folder: Folder, index: Index, state: State, run: dict[str, Any]) -> State:
    """Write what the next revision needs, and return it. `index` holds all documents."""
    litter = [name for name in (*folder.names(), *folder.names(WORK)) if _is_litter(name, state)]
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
    following = history.with_step(folder, index, state, replace(state, revision=state.revision + 1, run=run), schema)
    removed = history.count_removed(index, state)[0]
    if history.EMPTY_REVISION < following.since < state.revision:  # no run has told of those revisions
        with suppress(history.LostHistoryError):
            removed = history.list_changes(folder, index, following, following.since).get("removed", 0)
    obsolete = [name for name in {*index.parts, *litter} if final(name) not in files]
    counts = {"documents": index.number("SELECT count(*) FROM documents"), "removed": removed, "truncated": truncated}
    files = dict(sorted((files | writer.written).items()))
    return replace(following, files=files, counts=counts, obsolete=sorted(obsolete))


def _is_litter(name: str, state: State) -> bool:
    is_lost_step = name.startswith(f"{WORK}/{state.revision:08d}-") and name != state.changes  # its commit failed
    return is_passing(name) or (is_lost_step and is_ours(name))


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
    query = "SELECT carried.*, source FROM carried JOIN sources USING (position) ORDER BY source"
    for batch in index.batches(query, index.widest_rows["carried"]):
        parts, rows = np.divmod(batch["source"].to_numpy(), 1 << 32)
        keys = pa.table([unpacked(batch[i], each.type) for i, each in enumerate(schema)], schema=schema)
        starts = sorted({*np.unique(parts, return_index=True)[1].tolist(), *range(0, len(batch), _REBUILT_ROWS)})
        for start, stop in zip(starts, [*starts[1:], len(batch)]):
            if parts[start] != number:
                number = int(parts[start])
                stored = read_part(folder, index.parts[number], [EMBEDDING, TRUNCATED]).combine_chunks()
            assert stored is not None
            yield (
                batch["position"][start].as_py(),
                with_vectors(keys[start:stop], *stored.take(rows[start:stop]).columns),
            )


def _as_plain(keys: pa.Table, schema: pa.Schema, plain: pa.Schema) -> pa.Table:
    return pa.table([*map(packed, conformed(keys, schema).columns), keys[POSITION]], schema=plain)


def cleared(folder: Folder, index: Index, state: State, settings: State) -> State:
    """Return the revision that drops all vectors for other `settings`."""
    index.load_stored(folder)
    obsolete = [name for name in index.parts if tag_of(name) == state.tag]
    following = replace(settings, revision=state.revision + 1, obsolete=obsolete)
    return history.with_step(folder, index, state, following, None)


def with_rejected(folder: Folder, state: State, lines: Iterable[bytes], blank: int) -> State:
    """Put the readers' rejected rows into one file of the revision, and count them by their kind."""
    kinds = Counter[str]()
    with folder.writing(name := f"{WORK}/{token()}.rejected") as file:
        for line in lines:
            file.write(line)
            kinds[json.loads(line)["kind"]] += 1
    dropped = dict(kinds + Counter({"blank record": blank}))
    return replace(state, rejected=name, counts=state.counts | {"rejected": kinds.total()}, dropped=dropped)


def rejected_lines(folder: Folder, scans: Sequence[Scan]) -> Iterator[bytes]:
    for name in filter(None, (scan.rejected for scan in scans)):
        with folder.open(name) as file:
            yield from file


def publish(folder: Folder, index: Index, state: State, changes: Folder | None, since: int | None) -> str | None:
    """Write the lists of a revision that has been carried out, and then call the job complete.

    Return what the file of `changes` holds, in words.
    """
    if state.counts["rejected"]:
        with folder.open(str(state.rejected)) as source, folder.writing(REJECTED) as file:
            shutil.copyfileobj(source, file)
    else:
        folder.remove(REJECTED)
    listed = None if changes is None else _write_changes(folder, index, state, changes, since)
    write_manifest(folder, state, complete=True)
    return listed


def _write_changes(folder: Folder, index: Index, state: State, target: Folder, given: int | None) -> str:
    since = state.since if given is None else given
    counts = history.list_changes(folder, index, state, since)
    if given is None and not counts and target.system.isfile(target.root) and target.system.size(target.root):
        return f"none since revision {since}, so {target.location} keeps its earlier list"
    history.write_listed(index, state, target)
    listed = f"{counts.get('changed', 0):,} changed and {counts.get('removed', 0):,} removed"
    return f"{target.location} lists {listed} since revision {since}"
