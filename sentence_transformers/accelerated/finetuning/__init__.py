"""`st-accelerated train`: from a file of pairs to a model, with its score before and after."""

from ..utils.checks import require

require("mining", "pyarrow", "fsspec", "duckdb", "datasets", "matplotlib")

from .job import fine_tune  # noqa: E402
from .recipe import Recipe  # noqa: E402

__all__ = ["Recipe", "fine_tune"]
