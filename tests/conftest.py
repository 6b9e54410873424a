"""The fixtures that all tests share: tiny models, running ranks and the command."""

import gc
import math
import os
import signal
import sys
import tempfile
from collections import defaultdict
from unittest import mock

import pytest
import torch
import transformers
from sentence_transformers.accelerated.encoding import in_process
from sentence_transformers.accelerated.encoding.executors import cpu
from sentence_transformers.accelerated.modeling.cpu import matmul
from sentence_transformers.accelerated.modeling.packing.microbatch import MicroBatchCosts
from sentence_transformers.accelerated.modeling.packing.packer import Packer

from .support import models
from .support.ranks import Ranks

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # the ranks and workers need the cores
_cache = tempfile.TemporaryDirectory()
os.environ["SENTENCE_TRANSFORMERS_ACCELERATED_CACHE"] = _cache.name


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects


@pytest.fixture(autouse=True)
def in_process_encode_is_the_reference(monkeypatch):
    """Keep in-process `encode` and `predict` on stock's path, unless a test asks for `speedups`."""
    monkeypatch.setattr(in_process, "_FEWEST_ON_CPU", math.inf)


@pytest.fixture
def speedups(monkeypatch, in_process_encode_is_the_reference):
    """Speed up in-process calls of any size, on two streams, in micro-batches that suit a tiny model."""
    monkeypatch.setattr(in_process, "_FEWEST_ON_CPU", 1)
    monkeypatch.setattr(in_process, "_FEWEST_ON_GPU", 1)
    monkeypatch.setattr(cpu, "_FEWEST_CHARACTERS", 1)
    monkeypatch.setattr(cpu, "_SMALLEST_CHUNK", 250)
    monkeypatch.setattr(MicroBatchCosts, "on_cpu", lambda *_, **__: MicroBatchCosts(overhead=8, max_tokens=300))
    monkeypatch.setattr(matmul, "_FEWEST_MULTIPLICATIONS", 1 << 16)
    torch.set_num_threads(2)
    with mock.patch.object(Packer, "run", autospec=True, side_effect=Packer.run) as run:
        yield run
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A folder with one tiny model of each kind."""
    folder = tmp_path_factory.mktemp("models")
    for kind in models.KINDS:
        models.build(folder, kind)
    return folder


@pytest.fixture
def model(zoo):
    return models.load(zoo)


def _ranks_fixture(size, machines=1):
    @pytest.fixture(scope="session")
    def fixture():
        ranks = Ranks(size, machines)
        yield ranks
        ranks.stop()

    return fixture


two = _ranks_fixture(2)
three = _ranks_fixture(3)
two_machines = _ranks_fixture(2, machines=2)


class _ThisProcess:
    """Stands in for `Ranks` where one process is enough."""

    size = 1

    def run(self, function):
        return [function()]


@pytest.fixture
def one():
    return _ThisProcess()


@pytest.fixture(params=["one", "two", pytest.param("three", marks=pytest.mark.slow)])
def ranks(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `st-accelerated` in this process, and return its exit code, its output and its error output."""
    from sentence_transformers.accelerated import cli

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["st-accelerated", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow those cases of a `quick_cases(n)` test that are not among n evenly spaced ones."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("quick_cases") and not item.get_closest_marker("slow"):
            cases[item.parent, item.originalname].append(item)
    for group in cases.values():
        (count,) = group[0].get_closest_marker("quick_cases").args
        quick = {len(group) * (2 * place + 1) // (2 * count) for place in range(count)}
        for index, item in enumerate(group):
            if index not in quick:
                item.add_marker(pytest.mark.slow)
    # These files take longest. If one of them began last, the other core would idle until its end.
    items.sort(key=lambda item: "sharded" not in item.nodeid.partition("::")[0])
