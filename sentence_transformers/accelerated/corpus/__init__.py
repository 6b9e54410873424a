"""The corpus job: shards of documents in, Parquet files of vectors with ids out."""

from ..utils.checks import require

require("corpus", "pyarrow", "fsspec", "duckdb")

from .embedder import Embedder  # noqa: E402
from .job import encode_corpus  # noqa: E402
from .report import Report  # noqa: E402
from .state import load_ranges  # noqa: E402

__all__ = ["Embedder", "Report", "encode_corpus", "load_ranges"]
