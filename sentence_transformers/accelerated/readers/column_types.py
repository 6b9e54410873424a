"""The Arrow types of ids and carried columns, which may differ from shard to shard."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .formats.arrow import ArrowColumn, child_types, without_views
from .formats.json_records import nesting_depth
from .rows import Column

# The columns that the corpus job writes itself.
ID = "id"
EMBEDDING = "embedding"
FINGERPRINT = "fingerprint"
TRUNCATED = "truncated"
OWN_COLUMNS = (ID, EMBEDDING, FINGERPRINT, TRUNCATED)

_DEEPEST = 24  # levels of a column; readers of Parquet and Arrow refuse what is much deeper
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


def as_array(values: Column) -> pa.Array:
    """Make an Arrow array of a file's values. Values of several kinds become text."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if isinstance(values, pa.Array):
        return without_views(values)
    if nesting_depth(values) > _DEEPEST:
        return _as_text_array(values)
    try:
        array = pa.array(values)
    except _CONVERSION_ERRORS:
        return _as_text_array(values)
    if _has_bools_as_numbers(values, array.type) or _has_empty_struct(array.type):
        return _as_text_array(values)
    return array


def _has_bools_as_numbers(values: Sequence[Any], kind: pa.DataType) -> bool:
    """Return whether Arrow has made numbers of booleans, at any depth."""
    if pa.types.is_list(kind):
        lists = [value for value in values if value is not None]
        return _has_bools_as_numbers([item for items in lists for item in items], kind.value_type)
    if pa.types.is_struct(kind):
        structs = [value for value in values if value]
        for field in kind:
            field_values = [struct.get(field.name) for struct in structs]
            if _has_bools_as_numbers(field_values, field.type):
                return True
        return False
    return not pa.types.is_boolean(kind) and bool in set(map(type, values))


def _has_empty_struct(kind: pa.DataType) -> bool:
    """Return whether a type has `{}` in it, which Parquet cannot hold."""
    children = child_types(kind)
    if pa.types.is_struct(kind) and not children:
        return True
    return any(_has_empty_struct(child) for child in children)


def _as_text_array(values: Iterable[object]) -> pa.Array:
    return pa.array([_as_text(value) for value in values], pa.string())


def _as_text(value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, bool | list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return str(value).encode(errors="backslashreplace").decode()


def common_schema(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Give each column the type that holds all its values, or else text."""
    fields = []
    for name in schemas[0].names:
        kinds = list(dict.fromkeys(schema.field(name).type for schema in schemas))
        fields.append((name, _common_type(kinds)))
    return pa.schema(fields)


def _common_type(kinds: list[pa.DataType]) -> pa.DataType:
    if pa.uint64() in kinds and any(pa.types.is_signed_integer(kind) for kind in kinds):
        return pa.string()
    schemas = [pa.schema({"column": kind}) for kind in kinds]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field("column").type
    except _CONVERSION_ERRORS:
        return pa.string()


def cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return a table's columns in the order and the types of a `common_schema`."""
    columns = []
    for field in schema:
        try:
            columns.append(cast_column(table[field.name], field.type))
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"The shards give the column {field.name!r} types that do not go together: {error}"
            ) from None
    return pa.table(columns, schema=schema)


def cast_column(column: ArrowColumn, kind: pa.DataType) -> ArrowColumn:
    """Convert a column to a wider type. Lists and objects become text as JSON."""
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if kind == pa.string() and not (pa.types.is_integer(column.type) or pa.types.is_large_string(column.type)):
        return _as_text_array(column.to_pylist())
    return column.cast(kind)


def embedding_column(vectors: np.ndarray) -> pa.FixedSizeListArray:
    """Return a matrix as a column of fixed-size lists."""
    return pa.FixedSizeListArray.from_arrays(np.ascontiguousarray(vectors).reshape(-1), vectors.shape[1])


def vectors_of(column: ArrowColumn) -> np.ndarray:
    """Return a column of fixed-size lists as a matrix."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return column.flatten().to_numpy().reshape(len(column), column.type.list_size)
