import pytest
from datasets import Dataset
from sentence_transformers.accelerated.encoding.engines import pool

from ..support import models

PASSAGES = models.texts(70, seed=1)


@pytest.fixture
def pairs():
    queries = models.texts(24, seed=2, longest=6)
    positives = PASSAGES[:24]
    queries[3] = queries[9] = queries[0]  # a query with three positives
    queries[5] = PASSAGES[40]  # a query that is a passage
    positives[7] = positives[6]  # a positive of two queries
    queries.append(queries[1])  # a repeated pair
    positives.append(positives[1])
    return Dataset.from_dict({"anchor": queries, "positive": positives})


@pytest.fixture
def corpus():
    return PASSAGES[20:] + PASSAGES[30:35]


@pytest.fixture
def teacher(zoo, tmp_path):
    return models.cross_encoder(zoo, tmp_path / "teacher", initializer_range=0.5)


@pytest.fixture
def saved_teacher(teacher, tmp_path):
    folder = str(tmp_path / "saved-teacher")
    teacher.save(folder, create_model_card=False)
    return folder


@pytest.fixture(autouse=True)
def one_worker(monkeypatch):
    """Start one worker where a job would start one for each core."""
    monkeypatch.setattr(pool, "usable_cores", lambda: 1)
