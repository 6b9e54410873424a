"""A pool of workers gives stock's vectors, for every way in and every option."""

import contextlib
import io
import os
import socket

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from ...support import models
from ..common import TEXTS, assert_close


@pytest.fixture
def pool(model):
    with model.start_multi_process_pool(["cpu", "cpu"]) as pool:
        yield pool


@pytest.mark.parametrize("kind", models.KINDS)
@pytest.mark.quick_cases(2)
def test_every_way_in_equals_stock_even_where_padding_matters(zoo, kind):
    model = models.load(zoo, kind)
    expected = model.encode(TEXTS, batch_size=8)
    with model.start_multi_process_pool(["cpu"] * 3) as pool:
        assert_close(model.encode_multi_process(TEXTS, pool, batch_size=8, chunk_size=5), expected)
        assert_close(model.encode(TEXTS, batch_size=8, pool=pool), expected)
    assert_close(model.encode(TEXTS, batch_size=8, device=["cpu", "cpu"]), expected)
    assert_close(model.encode_multi_process(TEXTS, batch_size=8), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": "bap bar "},
        {"prompt_name": "query", "normalize_embeddings": True, "truncate_dim": 8},
        {"convert_to_tensor": True},
        {"precision": "binary"},
        {"precision": "ubinary"},
        {"processing_kwargs": {"text": {"max_length": 8}}},
    ],
)
@pytest.mark.quick_cases(2)
def test_options_equal_stock(model, pool, options):
    model.prompts["query"] = "dap: "
    model.set_pooling_include_prompt(False)
    assert_close(model.encode(TEXTS, pool=pool, **options), model.encode(TEXTS, **options))
    assert_close(model.encode_query("bap", pool=pool, **options), model.encode_query("bap", **options))


def test_int8_has_stocks_calibration_over_all_windows(model, pool):
    texts = models.texts(9000, longest=4)
    ours = model.encode(texts, pool=pool, precision="int8")
    stock = model.encode(texts, precision="int8", batch_size=512)
    assert ours.dtype == np.int8
    assert np.abs(ours.astype(int) - stock).max() <= 1
    assert np.mean(ours != stock) < 0.001


def test_other_output_values_equal_stock(model, pool):
    ours = model.encode(TEXTS, output_value="token_embeddings", pool=pool)
    stock = model.encode(TEXTS, output_value="token_embeddings")
    for mine, theirs in zip(ours, stock, strict=True):
        assert_close(mine, theirs)
    ours = model.encode(TEXTS[:3], output_value=None, pool=pool)
    stock = model.encode(TEXTS[:3], output_value=None)
    assert_close(ours[1]["sentence_embedding"], stock[1]["sentence_embedding"])


def test_a_model_without_a_transformer(model):
    static = SentenceTransformer(modules=[modules.StaticEmbedding(model.tokenizer, embedding_dim=8)], device="cpu")
    assert_close(static.encode_multi_process(TEXTS), static.encode(TEXTS))


def test_one_bar_counts_texts(model, pool):
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        model.encode_multi_process(TEXTS, pool, show_progress_bar=True)
    assert f"{len(TEXTS)}/{len(TEXTS)}" in shown.getvalue()
    assert shown.getvalue().count("\n") == 1


@pytest.mark.parametrize(("cores", "workers", "threads"), [(4, 1, 4), (4, 2, 2), (2, 3, 1)])
def test_the_cores_are_divided_among_the_workers(model, monkeypatch, cores, workers, threads):
    def report_threads(module, inputs, output):
        torch.ones(600, 600).exp().sum()  # large enough to use the threads
        output["sentence_embedding"].fill_(torch.get_num_threads())

    monkeypatch.setattr("sentence_transformers.accelerated.encoding.engines.pool.usable_cores", lambda: cores)
    model[1].register_forward_hook(report_threads)
    torch.set_num_threads(2)
    try:
        model.encode(TEXTS)  # the parent has used its own threads before it forks
        assert (model.encode(TEXTS[:8], device=["cpu"] * workers) == threads).all()
    finally:
        torch.set_num_threads(1)


def test_stopping_ends_the_workers_and_is_harmless_twice(model, pool):
    pids = [process.pid for process in pool["processes"]]
    model.stop_multi_process_pool(pool)
    SentenceTransformer.stop_multi_process_pool(pool)
    assert len(set(pids)) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    with pytest.raises(RuntimeError, match="has been stopped"):
        model.encode(TEXTS, pool=pool)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"chunk_size": -1}, "chunk_size"),
        ({"precision": "int4"}, "int4"),
        ({"prompt_name": "absent"}, "absent"),
        ({"colour": "red"}, "colour"),
        ({"device": ["cuda:99"]}, "no device cuda:99"),
    ],
)
def test_bad_options_are_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.encode(TEXTS, **{"device": ["cpu"], **options})


def test_a_default_timeout_for_sockets_does_not_reach_the_workers(model):
    expected = model.encode(TEXTS * 20)
    socket.setdefaulttimeout(30)
    try:
        with model.start_multi_process_pool(["cpu"]) as pool:
            first = pool["processes"][0].pid
            for _ in range(3):
                assert_close(model.encode(TEXTS * 20, pool=pool), expected)
            assert pool["processes"][0].pid == first
    finally:
        socket.setdefaulttimeout(None)


def test_half_and_mixed_precision_keep_stocks_types(zoo):
    halved = models.load(zoo).bfloat16()
    mixed = models.load(zoo).bfloat16()
    mixed[1].register_forward_hook(
        lambda _, __, out: {**out, "sentence_embedding": out["sentence_embedding"].float() / 3}
    )
    for model in (halved, mixed):
        expected = model.encode(TEXTS[:9], convert_to_tensor=True)
        with model.start_multi_process_pool(["cpu"]) as pool:
            for each in (pool, dict(pool)):
                torch.testing.assert_close(
                    model.encode(TEXTS[:9], pool=each, convert_to_tensor=True), expected, atol=0.05, rtol=0
                )
