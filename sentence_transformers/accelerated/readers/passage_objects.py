"""Passages that are objects, as in Tevatron's and DPR's rows: `{"docid": "7", "title": "…", "text": "…"}`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .formats.source import folded, places_of
from .tables import Batch, Fault, as_list

_BODIES = ("text", "contents", "content", "body", "passage", "passage_text")
_IDS = ("docid", "doc_id", "passage_id", "psg_id", "pid", "_id", "id")


def passage_parts(passage: Mapping[str, Any], column: str) -> dict[str, Any]:
    """Return a passage's title and text, by names that say where they are."""
    names = {folded(name): name for name in passage}
    body = next((names[name] for name in _BODIES if name in names), None)
    if body is None:
        raise ValueError(f"{column!r} is an object without a field 'text': {list(passage)!r:.100}.")
    return {f"{column}.{name}": passage[name] for name in (names.get("title"), body) if name is not None}


def is_passage_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, Mapping) for each in value)


def only_passage(passages: Sequence[Mapping[str, Any]], column: str) -> Mapping[str, Any]:
    """Return the passage of a list of one. Several would have to share a vector."""
    if len(passages) > 1:
        name = next((name for name in _IDS if name in passages[0]), "FIELD")
        raise ValueError(
            f"{column!r} holds {len(passages)} passages. To embed each as a document, name the field of their ids: "
            f"--id {name} (id_column={name!r})."
        )
    return passages[0]


def passages_in(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def one_row_each(parts: Iterable[Batch | Fault], fields: Sequence[str]) -> Iterator[Batch | Fault]:
    """Turn rows with lists of passages into a row for each passage: its first field, itself, and its other fields."""
    row = 0
    for part in parts:
        if isinstance(part, Fault):
            yield part._replace(row=row)
            row += 1
            continue
        lines: list[int] = []
        records: list[list[Any]] = []
        for line, *values in zip(part.lines, *map(as_list, part.columns)):
            for passage in (each for value in values for each in passages_in(value)):
                found = passage if isinstance(passage, Mapping) else {}
                given = list(found.values())
                first, *rest = (None if at is None else given[at] for at in places_of(list(found), (), fields, "it"))
                lines.append(line)
                records.append([first, passage, *rest])
        yield Batch(range(row, row + len(lines)), lines, list(map(list, zip(*records))))
        row += len(lines)
