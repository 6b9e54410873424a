"""Fine-tuning on pairs, as `st-accelerated train` does: from a file to a model, with its score before and after."""

from ..utils.checks import require

require("mining", "pyarrow", "fsspec", "duckdb", "semantic_text_splitter", "datasets", "matplotlib")

from ..readers.options import ReadOptions  # noqa: E402
from ..readers.pairs.columns import NamedColumns  # noqa: E402
from .api import fine_tune  # noqa: E402
from .recipe import Recipe  # noqa: E402
from .result import FineTuningResult  # noqa: E402

__all__ = ["FineTuningResult", "NamedColumns", "ReadOptions", "Recipe", "fine_tune"]
