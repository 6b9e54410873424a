"""Passing ids and carried columns through DuckDB, in types that it gives back exactly."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from ..readers.column_types import cast

_is = pa.types
_EXACT = [_is.is_integer, _is.is_boolean, _is.is_float32, _is.is_float64, _is.is_date32, _is.is_string]
_EXACT += [_is.is_large_string, _is.is_binary, _is.is_large_binary]


def _is_exact(kind: pa.DataType) -> bool:
    if _is.is_list(kind) or _is.is_large_list(kind):
        return _is_exact(kind.value_type)
    if _is.is_struct(kind):  # DuckDB's field names are not empty, and have no letter case
        return len({each.name.casefold() for each in kind} - {""}) == len(kind) and all(_is_exact(f.type) for f in kind)
    return any(test(kind) for test in _EXACT)


def _stand_in(kind: pa.DataType) -> pa.DataType | None:
    if _is.is_timestamp(kind) or _is.is_duration(kind) or _is.is_time64(kind):
        return pa.int64()
    return kind if _is_exact(kind) else pa.string() if kind == pa.null() else None


def packed_type(kind: pa.DataType) -> pa.DataType:
    return pa.large_binary() if (stand_in := _stand_in(kind)) is None else stand_in


def packed(column: pa.ChunkedArray) -> Any:
    """A value of any other type travels as an Arrow stream of one row."""
    if (stand_in := _stand_in(column.type)) is not None:
        return cast(column, stand_in)
    table, values = pa.table({"c": column}), []
    for row in range(len(table)):
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
            stream.write(table[row : row + 1])
        values.append(sink.getvalue().to_pybytes())
    return pa.array(values, pa.large_binary())


def unpacked(column: pa.Array, kind: pa.DataType) -> Any:
    if (stand_in := _stand_in(kind)) is not None:
        return cast(cast(column, stand_in), kind)
    return pa.concat_arrays([pa.ipc.open_stream(value).read_next_batch()[0] for value in column.to_pylist()])
