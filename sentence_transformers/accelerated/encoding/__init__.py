"""Encoding on a pool of workers or on a launcher's ranks."""

from .npy.record import load_ranges

__all__ = ["load_ranges"]
