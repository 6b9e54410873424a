import gc
import os
import tempfile

import pytest
import torch
import transformers

from .support import models
from .support.ranks import Ranks

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # the ranks and workers need the cores
_cache = tempfile.TemporaryDirectory()
os.environ["SENTENCE_TRANSFORMERS_ACCELERATED_CACHE"] = _cache.name


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in models.KINDS:
        models.build(folder, kind)
    return folder


@pytest.fixture
def model(zoo):
    return models.load(zoo)


def _ranks(size, machines=1):
    @pytest.fixture(scope="session")
    def fixture():
        ranks = Ranks(size, machines)
        yield ranks
        ranks.stop()

    return fixture


two, three, two_machines = _ranks(2), _ranks(3), _ranks(2, machines=2)


class _ThisProcess:
    size = 1

    def run(self, function):
        return [function()]


@pytest.fixture
def one():
    return _ThisProcess()


@pytest.fixture(params=["one", "two", "three"])
def ranks(request):
    return request.getfixturevalue(request.param)
