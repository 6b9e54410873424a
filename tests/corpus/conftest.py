"""A corpus of 90 documents in three shards, and the job that encodes it."""

from functools import partial

import pytest
from sentence_transformers.accelerated import encode_corpus

from ..support import corpora


@pytest.fixture
def rows():
    return corpora.documents(90)


@pytest.fixture
def inputs(tmp_path, rows):
    return corpora.shard(tmp_path / "in", rows)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def job(model, inputs, output):
    with model.start_multi_process_pool(["cpu"]) as pool:
        yield partial(encode_corpus, model=model, inputs=inputs, output=output, id_column="id", pool=pool)
