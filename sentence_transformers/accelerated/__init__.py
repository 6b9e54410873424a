"""Training and encoding on any number of processes. Importing this package patches `SentenceTransformer`."""

import sentence_transformers as _upstream

__version__ = "0.3.0"

_found = getattr(_upstream, "__version__", "no version")
if _found.split(".")[0] != "6":
    raise ImportError(
        f"sentence-transformers-accelerated needs sentence-transformers 6.x, but found {_found}. "
        "Run: pip install 'sentence-transformers>=6,<7'"
    )

from .modeling.stock_path import explain_speedups  # noqa: E402
from .patch import install, is_installed, uninstall  # noqa: E402

__all__ = ["explain_speedups", "install", "is_installed", "uninstall"]

install()
