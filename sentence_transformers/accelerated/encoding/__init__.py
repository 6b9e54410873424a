"""`encode` and `predict`: in this process, on a pool of workers or on a launcher's ranks, and into a file."""

from .npy.record import load_ranges

__all__ = ["load_ranges"]
