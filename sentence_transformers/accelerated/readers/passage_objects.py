"""Passages that are objects, as in Tevatron's and DPR's rows: `{"docid": "7", "title": "…", "text": "…"}`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeGuard

from .formats.columns import find_columns, fold_name, pick_values
from .rows import Fault, RowBatch

Passage = Mapping[str, object]

_BODY_FIELDS = ("text", "contents", "content", "body", "passage", "passage_text")
_ID_FIELDS = ("docid", "doc_id", "passage_id", "psg_id", "pid", "_id", "id")


def title_and_body(passage: Passage, column: str) -> list[tuple[str, object]]:
    """Return a passage's title, if it has one, and then its text. Each comes with a name that says where it is."""
    spellings = {fold_name(name): name for name in passage}
    bodies = [spellings[name] for name in _BODY_FIELDS if name in spellings]
    if not bodies:
        raise ValueError(f"{column!r} is an object without a field 'text': {list(passage)!r:.100}.")
    fields = [spellings["title"], bodies[0]] if "title" in spellings else [bodies[0]]
    return [(f"{column}.{field}", passage[field]) for field in fields]


def is_passage_list(value: object) -> TypeGuard[list[Passage]]:
    """Return whether a value is a list of one or more objects."""
    return isinstance(value, list) and len(value) > 0 and all(isinstance(item, Mapping) for item in value)


def only_passage(passages: Sequence[Passage], column: str) -> Passage:
    """Return the passage of a list of one. Several would have to share a vector."""
    if len(passages) > 1:
        id_fields = [name for name in _ID_FIELDS if name in passages[0]]
        example = f", such as {id_fields[0]!r}" if id_fields else ""
        raise ValueError(
            f"{column!r} holds {len(passages)} passages. To embed each as a document, set `id_column` to the field "
            f"of their ids{example}."
        )
    return passages[0]


def passages_in(cells: Iterable[object]) -> Iterator[object]:
    """Yield the passages in cells, each of which holds a list of passages, one passage or None."""
    for cell in cells:
        if isinstance(cell, list):
            yield from cell
        elif cell is not None:
            yield cell


def explode_passages(parts: Iterable[RowBatch | Fault], fields: Sequence[str]) -> Iterator[RowBatch | Fault]:
    """Turn rows with lists of passages into a row for each passage: its first field, itself, and its other fields."""
    row = 0
    for part in parts:
        if isinstance(part, Fault):
            yield part._replace(row=row)
            row += 1
            continue
        lines = []
        records = []
        for _, line, cells in part.by_row():
            for passage in passages_in(cells):
                first, *others = _pick_fields(passage, fields)
                lines.append(line)
                records.append([first, passage, *others])
        yield RowBatch.of_records(row, lines, records)
        row += len(lines)


def _pick_fields(passage: object, fields: Sequence[str]) -> list[object]:
    if not isinstance(passage, Mapping):
        return [None] * len(fields)
    return pick_values(list(passage.values()), find_columns(list(passage), (), fields, "it"))
