"""Texts and helpers that the tests of pools, ranks and files share."""

import numpy as np

from ..support import models

TEXTS = [*models.texts(150, longest=100), "", "bap", "bap"]


def assert_close(actual, expected):
    assert type(actual) is type(expected)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)


def record_batch_sizes(model):
    """Return a list that gets the number of rows of each of the model's forward passes."""
    rows = []
    model.register_forward_pre_hook(lambda _, call: rows.append(len(call[0]["input_ids"])))
    return rows
