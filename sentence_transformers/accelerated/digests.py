"""Public names from `utils.hashing`."""

from .utils.hashing import digest_tensors

__all__ = ["digest_tensors"]
