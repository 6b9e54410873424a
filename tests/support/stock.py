"""Stock sentence-transformers as the reference, in this process."""

from contextlib import contextmanager

import pytest
import sentence_transformers
import torch
from sentence_transformers import accelerated

AFTER_6_0 = pytest.mark.skipif(
    sentence_transformers.__version__.startswith("6.0."), reason="6.0 lacks it, and needs none"
)


@contextmanager
def unpatched():
    accelerated.uninstall()
    try:
        yield
    finally:
        accelerated.install()


def assert_as_stock(call):
    """The call gives stock's types, shapes and values."""
    with unpatched():
        expected = call()
    found = call()
    assert type(found) is type(expected)
    torch.testing.assert_close(_dense(found), _dense(expected), atol=1e-5, rtol=0)


def _dense(value):
    if isinstance(value, list):
        return list(map(_dense, value))
    if isinstance(value, dict):
        return {key: _dense(item) for key, item in value.items() if not isinstance(item, str)}
    return [value.is_sparse, value.to_dense()] if isinstance(value, torch.Tensor) else value
