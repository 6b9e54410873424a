"""The GPU of the tests in `tests/gpu`: CUDA, or the stand-in where that is installed."""

import pytest

from . import standin

GPU = standin.NAME if standin.is_installed() else "cuda"


def needs_cuda(reason):
    """Mark a test that cannot run on the stand-in."""
    return pytest.mark.skipif(GPU != "cuda", reason=f"needs CUDA: {reason}")


def needs_standin(reason):
    """Mark a test that cannot run on CUDA."""
    return pytest.mark.skipif(GPU == "cuda", reason=f"needs the stand-in: {reason}")
