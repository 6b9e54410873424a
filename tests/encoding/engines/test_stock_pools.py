"""Code that builds its own pool dict, or speaks to a pool's queues in stock's message format."""

import multiprocessing

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.utils.compat.upstream import stock_encode

from ...support import models
from ...support.stock import AFTER_6_0
from ..common import TEXTS, assert_close
from .test_subclasses import chunks, load

ARGUMENTS = {
    "prompt": "bap ",
    "batch_size": 8,
    "show_progress_bar": False,
    "output_value": "sentence_embedding",
    "save_to_cpu": True,
    "normalize_embeddings": True,
    "truncate_dim": 8,
}


def test_a_pool_built_by_hand_serves_every_way_in(model, tmp_path):
    expected = model.encode(TEXTS, prompt="bap ")
    context = multiprocessing.get_context("fork")
    queues = {"input": context.Queue(), "output": context.Queue()}
    worker = context.Process(target=model._multi_process_worker, args=("cpu", model, *queues.values()), daemon=True)
    worker.start()
    pool = {**queues, "processes": [worker]}
    try:
        assert_close(model.encode_multi_process(TEXTS, pool, prompt="bap "), expected)
        assert_close(model.encode(TEXTS, pool=pool, prompt="bap "), expected)
        assert_close(chunks(model, iter(TEXTS), pool, prompt="bap "), expected)
        assert_close(np.array(model.encode(TEXTS, pool=pool, prompt="bap ", output_path=tmp_path / "x.npy")), expected)
    finally:
        model.stop_multi_process_pool(pool)
    assert worker not in multiprocessing.active_children()


def test_what_is_no_pool_is_refused(model):
    with pytest.raises(TypeError, match="'input', 'output' and 'processes'"):
        model.encode_multi_process(TEXTS, {"processes": []})


def answers(model, pool):
    for start in range(0, len(TEXTS), 40):
        pool["input"].put([start, TEXTS[start : start + 40], ARGUMENTS])
    for _ in range(0, len(TEXTS), 40):
        start, vectors = pool["output"].get(timeout=60)
        assert_close(vectors, model._inference(TEXTS[start : start + 40], **ARGUMENTS))
    return pool["output"].empty()


@AFTER_6_0
@pytest.mark.parametrize("kind", ["bert", "convbert"])
def test_work_on_the_input_queue_is_answered_as_by_stocks_worker(zoo, kind):
    model = models.load(zoo, kind)
    with model.start_multi_process_pool(["cpu"] * 2) as pool:
        assert answers(model, pool)
        next(model.parameters()).data.neg_()
        assert answers(model, pool)
        pool["input"].put(["bad", TEXTS, {}])
        name, error = pool["output"].get(timeout=60)
        assert (name, type(error)) == ("bad", TypeError)
    with pytest.raises(ValueError, match="until it is stopped"):
        pool["input"].put([0, TEXTS, ARGUMENTS])


def test_the_input_queue_takes_what_the_installed_release_sends(model):
    """Stock's own sender makes the messages, whose arguments differ between releases."""
    with model.start_multi_process_pool(["cpu"] * 2) as pool:
        found = stock_encode(model, TEXTS, pool=dict(pool), prompt="bap ", normalize_embeddings=True)
    assert_close(found, model.encode(TEXTS, prompt="bap ", normalize_embeddings=True))


@AFTER_6_0
def test_a_ranks_default_pool_has_queues_too(two, zoo):
    def use_queues():
        model = models.load(zoo)
        with model.start_multi_process_pool() as pool:
            assert answers(model, pool)
            return len(pool["processes"])

    assert two.run(use_queues) == [1, 1]


def test_a_dict_copy_of_our_pool_works_in_stocks_code(model):
    pool = dict(model.start_multi_process_pool(["cpu"] * 2))
    assert_close(model.encode(TEXTS, pool=pool), model.encode(TEXTS))
    tokens = model.encode(TEXTS[:3], pool=pool, output_value="token_embeddings")
    assert_close(torch.cat(tokens), torch.cat(model.encode(TEXTS[:3], output_value="token_embeddings")))
    model.stop_multi_process_pool(pool)
    assert not any(process.is_alive() for process in pool["processes"])


class OwnWorker(SentenceTransformer):
    @classmethod
    def _multi_process_worker(cls, device, model, inputs, results):
        while True:
            number, texts, arguments = inputs.get()
            results.put([number, 2 * model._inference(texts, device=device, **arguments)])


@AFTER_6_0
def test_a_subclass_with_its_own_worker_gets_stocks_pool(zoo, monkeypatch):
    model = load(zoo, OwnWorker)
    fork = multiprocessing.get_context("fork")
    monkeypatch.setattr("torch.multiprocessing.get_context", lambda method: fork)  # it starts sooner
    expected = 2 * model.encode(TEXTS)
    with model.start_multi_process_pool(["cpu"]) as pool:
        assert_close(model.encode_multi_process(TEXTS, pool), expected)
    assert_close(model.encode(TEXTS, device=["cpu"]), expected)
    assert_close(chunks(model, TEXTS, device=["cpu"]), expected)
