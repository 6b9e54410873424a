"""Turning Arrow's views and dictionaries into the types that every operation supports."""

from __future__ import annotations

from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

ArrowColumn: TypeAlias = pa.Array | pa.ChunkedArray

_VIEW_TYPE_IDS = {
    pa.string_view().id,
    pa.binary_view().id,
    pa.list_view(pa.int8()).id,
    pa.large_list_view(pa.int8()).id,
    pa.dictionary(pa.int8(), pa.int8()).id,
}


def child_types(kind: pa.DataType) -> list[pa.DataType]:
    """Return the types directly within a list, struct or map."""
    return [kind.field(index).type for index in range(kind.num_fields)]


def _has_views(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _has_views(kind.storage_type)
    return kind.id in _VIEW_TYPE_IDS or any(_has_views(child) for child in child_types(kind))


def without_views(column: ArrowColumn) -> ArrowColumn:
    """Copy views and dictionaries, at any depth, into ordinary arrays. Arrow cannot pick or cast all of them."""
    kind = column.type
    if not _has_views(kind):
        return column
    if isinstance(column, pa.ChunkedArray):
        chunks = column.chunks or [pa.array([], kind)]
        return pa.chunked_array([without_views(chunk) for chunk in chunks])
    if isinstance(kind, pa.BaseExtensionType):
        return without_views(column.storage)
    if pa.types.is_dictionary(kind):
        return without_views(column.dictionary).take(column.indices)
    if pa.types.is_string_view(kind):
        return column.cast(pa.string())
    if pa.types.is_binary_view(kind):
        return column.cast(pa.binary())
    if pa.types.is_struct(kind):
        fields = [without_views(field) for field in column.flatten()]
        return pa.StructArray.from_arrays(fields, kind.names, mask=column.is_null())
    if pa.types.is_map(kind):
        entries = without_views(column.view(pa.list_(kind.field(0))))
        key_type, item_type = child_types(entries.type.value_type)
        return entries.view(pa.map_(key_type, item_type))
    lengths = pc.list_value_length(column).fill_null(0).cast(pa.int32())
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])
    return pa.ListArray.from_arrays(offsets, without_views(column.flatten()), mask=column.is_null())
