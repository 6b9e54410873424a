"""Training and encoding on any number of processes. Importing this package patches `SentenceTransformer`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import sentence_transformers as _upstream

__version__ = "0.9.0"

_found = getattr(_upstream, "__version__", "no version")
if _found.split(".")[0] != "6":
    raise ImportError(
        f"sentence-transformers-accelerated needs sentence-transformers 6.x, but found {_found}. "
        "Run: pip install 'sentence-transformers>=6,<7'"
    )

from .modeling.stock_path import explain_speedups  # noqa: E402
from .patch import install, is_installed, uninstall  # noqa: E402

if TYPE_CHECKING:
    from .corpus import Embedder, encode_corpus
    from .mining import mine_negatives
    from .retrieval import evaluate_retrieval, search_corpus
    from .training.trainer.trainer import (
        CrossEncoderTrainer,
        MultiVectorEncoderTrainer,
        SentenceTransformerTrainer,
        SparseEncoderTrainer,
    )

__all__ = [
    "CrossEncoderTrainer",
    "Embedder",
    "MultiVectorEncoderTrainer",
    "SentenceTransformerTrainer",
    "SparseEncoderTrainer",
    "encode_corpus",
    "evaluate_retrieval",
    "explain_speedups",
    "install",
    "is_installed",
    "mine_negatives",
    "search_corpus",
    "uninstall",
]
_LAZY = {
    "Embedder": ".corpus",
    "encode_corpus": ".corpus",
    "SentenceTransformerTrainer": ".training.trainer.trainer",
    "CrossEncoderTrainer": ".training.trainer.trainer",
    "SparseEncoderTrainer": ".training.trainer.trainer",
    "MultiVectorEncoderTrainer": ".training.trainer.trainer",
    "mine_negatives": ".mining",
    "evaluate_retrieval": ".retrieval",
    "search_corpus": ".retrieval",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)


install()
