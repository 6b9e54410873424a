"""Reading users' files: every format, shards of documents, and pairs."""

from .records import read_records, read_texts

__all__ = ["read_records", "read_texts"]
