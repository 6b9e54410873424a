"""The Arrow types of ids and carried columns, which may differ from shard to shard."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .formats.json_records import depth_of
from .formats.parquet import without_views

ID, EMBEDDING, FINGERPRINT, TRUNCATED = OWN = ("id", "embedding", "fingerprint", "truncated")
_DEEPEST = 24  # levels of a column; readers of Parquet and Arrow refuse what is much deeper
_REFUSALS = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


def as_array(values: Any) -> pa.Array:
    """Make a column of a file's values. Values of several kinds become text."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if isinstance(values, pa.Array):
        return without_views(values)
    if depth_of(values) > _DEEPEST:
        return _as_text(values)
    try:
        array = pa.array(values)
    except _REFUSALS:
        return _as_text(values)
    return _as_text(values) if _mixes_bools(values, array.type) or _has_empty_struct(array.type) else array


def _mixes_bools(values: Sequence[Any], kind: pa.DataType) -> bool:
    """Whether Arrow has made numbers of booleans, at any depth."""
    if pa.types.is_list(kind):
        return _mixes_bools([each for value in values if value is not None for each in value], kind.value_type)
    if pa.types.is_struct(kind):
        return any(_mixes_bools([value.get(each.name) for value in values if value], each.type) for each in kind)
    return not pa.types.is_boolean(kind) and bool in set(map(type, values))


def _has_empty_struct(kind: pa.DataType) -> bool:
    """Parquet cannot hold `{}`."""
    inner = [kind.field(index).type for index in range(kind.num_fields)]
    return (pa.types.is_struct(kind) and not inner) or any(map(_has_empty_struct, inner))


def _as_text(values: Iterable[Any]) -> pa.Array:
    def text(value: Any) -> str | None:
        if isinstance(value, bool | list | dict):
            value = json.dumps(value, ensure_ascii=False, default=str)
        return None if value is None else str(value).encode(errors="backslashreplace").decode()

    return pa.array(map(text, values), pa.string())


def common_schema(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Give each column the type that holds all its values, or else text."""
    return pa.schema(
        (name, _common_type(list(dict.fromkeys(schema.field(name).type for schema in schemas))))
        for name in schemas[0].names
    )


def _common_type(kinds: list[pa.DataType]) -> pa.DataType:
    if pa.uint64() in kinds and any(map(pa.types.is_signed_integer, kinds)):
        return pa.string()
    try:
        return pa.unify_schemas([pa.schema({"c": kind}) for kind in kinds], promote_options="permissive")[0].type
    except _REFUSALS:
        return pa.string()


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = []
    for field in schema:
        try:
            columns.append(cast(table[field.name], field.type))
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"The shards give the column {field.name!r} types that do not go together: {error}"
            ) from None
    return pa.table(columns, schema=schema)


def cast(column: Any, kind: pa.DataType) -> Any:
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if kind == pa.string() and not (pa.types.is_integer(column.type) or pa.types.is_large_string(column.type)):
        return _as_text(column.to_pylist())
    return column.cast(kind)


def embedding_column(vectors: np.ndarray) -> pa.FixedSizeListArray:
    return pa.FixedSizeListArray.from_arrays(np.ascontiguousarray(vectors).reshape(-1), vectors.shape[1])


def vectors_of(column: Any) -> np.ndarray:
    """Return a column of fixed-size lists as a matrix."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return column.flatten().to_numpy().reshape(len(column), column.type.list_size)
