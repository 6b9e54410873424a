import pytest
from datasets import Dataset
from sentence_transformers.accelerated.encoding.engines import pool

from ..support import models

PASSAGES = models.texts(70, seed=1)


@pytest.fixture
def pairs():
    queries, positives = models.texts(24, seed=2, longest=6), PASSAGES[:24]
    queries[3] = queries[9] = queries[0]  # three positives
    queries[5], positives[7] = PASSAGES[40], positives[6]  # a query that is a passage; a positive of two queries
    return Dataset.from_dict({"anchor": [*queries, queries[1]], "positive": [*positives, positives[1]]})


@pytest.fixture
def corpus():
    return PASSAGES[20:] + PASSAGES[30:35]


@pytest.fixture
def teacher(zoo, tmp_path):
    return models.cross_encoder(zoo, tmp_path / "teacher", initializer_range=0.5)


@pytest.fixture
def one_worker(monkeypatch):
    """Start one worker where a job would start one for each core."""
    monkeypatch.setattr(pool, "usable_cores", lambda: 1)
