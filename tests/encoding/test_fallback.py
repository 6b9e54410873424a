"""A faster path that fails gives way to stock's, with one warning."""

from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from sentence_transformers.accelerated import explain_speedups
from sentence_transformers.accelerated.modeling.packing.packer import Packer
from sentence_transformers.sentence_transformer import modules

from ..support import models
from ..support.ranks import logged
from ..support.stock import assert_as_stock, unpatched

pytestmark = pytest.mark.usefixtures("speedups", "falling_back")
TEXTS = models.texts(40)
PAIRS = list(zip(TEXTS, TEXTS[::-1]))
STAGES = [
    "modeling.optimize._conditions",
    "modeling.optimize.copy_with_forwards",
    "modeling.packing.unpadded.UnpaddedForward.__call__",
]


def broken(stage):
    return mock.patch(f"sentence_transformers.accelerated.{stage}", side_effect=NotImplementedError("no such kernel"))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.quick_cases(1)
def test_in_process_calls(zoo, model, tmp_path, stage):
    reranker = models.cross_encoder(zoo, tmp_path / "reranker")
    sparse = models.splade(zoo, tmp_path / "sparse")
    with broken(stage), logged() as messages:
        for _ in range(2):
            assert_as_stock(lambda: model.encode_document(TEXTS))
            assert_as_stock(lambda: reranker.predict(PAIRS))
            assert_as_stock(lambda: reranker.rank(TEXTS[0], TEXTS))
            assert_as_stock(lambda: sparse.encode(TEXTS))
    assert ["NotImplementedError: no such kernel" in each for each in messages] == [True] * 3  # one for each model


@pytest.mark.parametrize("stage", [*STAGES, "modeling.tokenizing.token_arrays._token_arrays"])
def test_workers_and_files(model, tmp_path, stage):
    texts = models.texts(80)
    with unpatched():
        expected = model.encode(texts)
    with broken(stage), logged() as messages, model.start_multi_process_pool(["cpu"] * 2) as pool:
        np.testing.assert_allclose(model.encode(texts, pool=pool, chunk_size=20), expected, atol=1e-5)
        np.testing.assert_allclose(model.encode(texts, pool=pool, output_path=tmp_path / "x"), expected, atol=1e-5)
    assert len(messages) == 1 and "no such kernel" in messages[0]


def test_scoring_on_an_engine(zoo, tmp_path):
    reranker = models.cross_encoder(zoo, tmp_path)
    expected = reranker.predict(PAIRS)
    with broken(STAGES[-1]), logged() as messages:
        np.testing.assert_allclose(reranker.predict(PAIRS, accelerator=Accelerator()), expected, atol=1e-5)
    assert len(messages) == 1


def test_stocks_own_errors_are_raised_as_they_are(model, speedups):
    with logged() as messages:
        for _ in range(4):
            with pytest.raises(ValueError, match="Prompt name 'unknown' not found") as caught:
                model.encode(TEXTS, prompt_name="unknown")
        assert caught.value.__context__.__context__ is None  # stock's KeyError, and no first attempt
        assert explain_speedups(model).path == "packed"
        model.append(modules.Dense(models.WIDTH, 8).to(torch.bfloat16))
        for options in ({}, {"accelerator": Accelerator()}):
            with pytest.raises(RuntimeError, match="same dtype"):
                model.encode(TEXTS, **options)
    assert messages == []


def test_a_path_that_keeps_failing_is_given_up_but_not_for_lack_of_memory(model):
    model.encode(TEXTS)
    for error, path in ((torch.OutOfMemoryError(), "packed"), (RuntimeError("broken"), "stock")):
        with mock.patch.object(Packer, "run", side_effect=error):
            for _ in range(3):
                assert_as_stock(lambda: model.encode(TEXTS))
        assert explain_speedups(model).path == path
    assert "broken" in explain_speedups(model).reason
