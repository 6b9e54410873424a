"""Public names from `data.labelled`."""

from .data.labelled import rows_from_labels

__all__ = ["rows_from_labels"]
