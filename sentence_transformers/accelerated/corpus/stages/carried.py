"""Passing ids and carried columns through DuckDB, in types that it gives back exactly.

A type that DuckDB would change travels as a stand-in type. If it has none, each value travels as an Arrow stream.
"""

from __future__ import annotations

import pyarrow as pa

from ...readers.column_types import cast_column

_TESTS_FOR_EXACT_TYPES = (
    pa.types.is_integer,
    pa.types.is_boolean,
    pa.types.is_float32,
    pa.types.is_float64,
    pa.types.is_date32,
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_binary,
    pa.types.is_large_binary,
)


def _is_exact(kind: pa.DataType) -> bool:
    """Whether DuckDB gives values of this type back unchanged."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _is_exact(kind.value_type)
    if pa.types.is_struct(kind):
        # DuckDB's field names are not empty, and have no letter case.
        distinct_names = {field.name.casefold() for field in kind if field.name}
        return len(distinct_names) == len(kind) and all(_is_exact(field.type) for field in kind)
    return any(test(kind) for test in _TESTS_FOR_EXACT_TYPES)


def _stand_in_type(kind: pa.DataType) -> pa.DataType | None:
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind) or pa.types.is_time64(kind):
        return pa.int64()
    if pa.types.is_null(kind):
        return pa.string()
    return kind if _is_exact(kind) else None


def packed_type(kind: pa.DataType) -> pa.DataType:
    """Return the type that `pack_column` gives a column of this type."""
    stand_in = _stand_in_type(kind)
    return pa.large_binary() if stand_in is None else stand_in


def pack_column(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Convert a column to a type that DuckDB gives back exactly."""
    stand_in = _stand_in_type(column.type)
    if stand_in is not None:
        return cast_column(column, stand_in)
    table = pa.table({"c": column})
    streams = [_serialize(table[row : row + 1]) for row in range(len(table))]
    return pa.array(streams, pa.large_binary())


def _serialize(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write(table)
    return sink.getvalue().to_pybytes()


def unpack_column(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Convert a packed column that has come back from DuckDB to its own type, `kind`."""
    stand_in = _stand_in_type(kind)
    if stand_in is not None:
        return cast_column(cast_column(column, stand_in), kind)
    rows = [pa.ipc.open_stream(stream).read_next_batch() for stream in column.to_pylist()]
    return pa.concat_arrays([row.column(0) for row in rows])
