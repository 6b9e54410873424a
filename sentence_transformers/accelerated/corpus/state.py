"""TO DELETE once mining imports `read_latest_state` from `revisions`."""

from .revisions import read_latest_state as latest

__all__ = ["latest"]
