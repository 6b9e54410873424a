"""Public names from `data.readers`."""

from .data.readers import read_records, read_texts

__all__ = ["read_records", "read_texts"]
