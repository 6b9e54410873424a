"""A launcher's ranks divide a call that all of them make, and never wait long for one that only some make."""

import os
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import psutil
import pytest
from accelerate import Accelerator

from ...support import models
from ...support.ranks import ROOT, environment, free_port, logged, rank
from ..common import TEXTS, assert_close, record_batch_sizes

WAYS = {
    "accelerator": lambda model, texts: model.encode_multi_process(texts, accelerator=Accelerator()),
    "default pool": lambda model, texts: model.encode(texts, pool=model.start_multi_process_pool()),
    "no pool": lambda model, texts: model.encode_multi_process(iter(texts)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("group", ["two", pytest.param("three", marks=pytest.mark.slow)])
def test_the_ranks_share_the_texts_and_each_gets_all_vectors(request, zoo, model, group, way):
    def encode():
        model = models.load(zoo)
        rows = record_batch_sizes(model)
        children = set(psutil.Process().children())
        return WAYS[way](model, TEXTS), sum(rows), set(psutil.Process().children()) <= children

    results, shares, no_workers = zip(*request.getfixturevalue(group).run(encode))
    for result in results:
        assert_close(result, model.encode(TEXTS))
    assert sum(shares) == len(set(TEXTS))  # a repeated text is encoded once
    assert min(shares) > 30
    assert all(no_workers)


@pytest.mark.parametrize("count", [0, 1])
def test_fewer_texts_than_ranks(two, zoo, model, count):
    for result in two.run(lambda: models.load(zoo).encode_multi_process(TEXTS[:count])):
        assert_close(result, model.encode(TEXTS[:1])[:count])


@pytest.mark.parametrize("difference", ["texts", "one text in a later window", "weights", "tokenizer", "options"])
def test_ranks_that_differ_each_get_their_own_rows(two, zoo, difference):
    def encode():
        model = models.load(zoo)
        texts = TEXTS
        if difference == "texts":
            texts = TEXTS[rank() :: 2]
        elif difference == "one text in a later window":
            texts = ["bap"] * 8200 + [models.WORDS[rank()]]
        elif difference == "tokenizer":
            model.max_seq_length = 8
            model.tokenizer.truncation_side = "left" if rank() == 0 else "right"
        elif difference == "weights":
            next(model.parameters()).data.mul_(1 + rank())
        options = {"normalize_embeddings": difference == "options" and rank() == 1, "batch_size": 512}
        with logged() as messages:
            assert_close(model.encode_multi_process(texts, **options), model.encode(texts, **options))
        return messages

    for (message,) in two.run(encode):
        assert "different texts, options or models" in message


@pytest.mark.parametrize("caller", [0, 1])
def test_a_call_by_one_rank_does_not_hang_or_disturb_the_next(two, zoo, model, caller):
    def encode_alone():
        with mock.patch.dict(os.environ, SENTENCE_TRANSFORMERS_ACCELERATED_WAIT="0.5"):
            return models.load(zoo).encode_multi_process(TEXTS) if rank() == caller else None

    def encode_together():
        model = models.load(zoo)
        rows = record_batch_sizes(model)
        model.encode_multi_process(TEXTS)
        return sum(rows)

    assert_close(two.run(encode_alone)[caller], model.encode(TEXTS))
    assert sum(two.run(encode_together)) == len(set(TEXTS))


@pytest.mark.slow
def test_calls_by_one_rank_soon_stop_waiting_and_a_late_rank_still_shares(two, zoo, model, tmp_path):
    def encode_alone():
        if rank() != 0:
            return []
        model = models.load(zoo)
        seconds = []
        for _ in range(4):
            start = time.monotonic()
            assert_close(model.encode(TEXTS[:4], pool=model.start_multi_process_pool()), model.encode(TEXTS[:4]))
            seconds.append(time.monotonic() - start)
        return seconds

    def arrive_late():
        model = models.load(zoo)
        rows = record_batch_sizes(model)
        begun = tmp_path / "begun"

        def begin_slowly(*_):
            begun.touch()
            time.sleep(0.3)

        model.register_forward_pre_hook(begin_slowly)
        while rank() == 1 and not begun.exists():
            time.sleep(0.01)
        return model.encode_multi_process(TEXTS), sum(rows)

    seconds, _ = two.run(encode_alone)
    assert seconds[0] < 10
    assert seconds[-1] < 2
    results, shares = zip(*two.run(arrive_late))
    for result in results:
        assert_close(result, model.encode(TEXTS))
    assert sum(shares) == len(set(TEXTS))
    assert min(shares) > 0


def test_a_rank_that_fails_while_it_waits_does_not_disturb_the_next_call(two, zoo):
    def fail_alone():
        model = models.load(zoo)
        model.register_forward_pre_hook(lambda *_: 1 / 0)
        if rank() == 0:
            no_wait = mock.patch.dict(os.environ, SENTENCE_TRANSFORMERS_ACCELERATED_WAIT="0")
            with no_wait, pytest.raises(ZeroDivisionError):
                model.encode_multi_process(TEXTS)

    def encode_together():
        model = models.load(zoo)
        rows = record_batch_sizes(model)
        model.encode_multi_process(TEXTS)
        return sum(rows)

    two.run(fail_alone)
    assert sum(two.run(encode_together)) == len(set(TEXTS))


def without_a_launchers_store(zoo):
    """Rank 0 encodes alone while rank 1 has not even connected, and then both encode together."""
    model = models.load(zoo)
    rows = record_batch_sizes(model)
    done = zoo / f"alone-{os.environ['MASTER_PORT']}"
    if rank() == 0:
        start = time.monotonic()
        model.encode_multi_process(TEXTS[:4])
        assert time.monotonic() - start < 15
    done.with_suffix(f".{rank()}").touch()
    while not done.with_suffix(f".{1 - rank()}").exists():
        time.sleep(0.01)
    rows.clear()
    os.environ["SENTENCE_TRANSFORMERS_ACCELERATED_WAIT"] = "60"
    vectors = model.encode_multi_process(TEXTS)
    assert 30 < sum(rows) < 120
    assert_close(vectors, model.encode(TEXTS))


@pytest.mark.slow
def test_ranks_whose_launcher_only_sets_variables(zoo):
    script = f"import pathlib, {__name__} as tests; tests.without_a_launchers_store(pathlib.Path({str(zoo)!r}))"
    common = environment(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE="2")
    ranks = [
        subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, env={**common, "RANK": each, "LOCAL_RANK": each})
        for each in "01"
    ]
    try:
        assert [process.wait(200) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


def test_a_failure_on_one_rank_reaches_all(two, zoo):
    def encode():
        model = models.load(zoo)
        model.register_forward_pre_hook(lambda *_: np.testing.assert_equal(rank(), 0, "planted"))
        model.encode_multi_process(TEXTS)

    assert all("planted" in str(error) for error in two.errors(encode))
