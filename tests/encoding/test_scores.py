"""A cross-encoder's scores from a pool, from ranks and in a file."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from sentence_transformers import CrossEncoder

from ..support import models
from ..support.stock import unpatched
from .common import record_batch_sizes

PAIRS = list(zip(models.texts(300, seed=1, longest=6), models.texts(300, longest=60)))


@pytest.fixture
def reranker(zoo, tmp_path):
    return models.cross_encoder(zoo, tmp_path / "model")


@pytest.mark.parametrize(("name", "labels"), [("bert", 1), ("bert", 3), ("convbert", 1)])
@pytest.mark.quick_cases(1)
def test_a_pool_gives_stocks_scores(zoo, tmp_path, name, labels):
    model = models.cross_encoder(zoo, tmp_path, name, num_labels=labels, embedding_size=models.WIDTH)
    calls = [
        (PAIRS, {}),
        (PAIRS, {"apply_softmax": True, "convert_to_tensor": True, "prompt": "bap: ", "batch_size": 7}),
        (np.array(PAIRS[:9]), {"activation_fn": lambda scores: 2 * scores, "convert_to_numpy": False}),
        (PAIRS[0], {}),
    ]
    with model.start_multi_process_pool(["cpu", "cpu"]) as pool:
        for pairs, options in calls:
            found = model.predict(pairs, pool=pool, **options)
            with unpatched():
                torch.testing.assert_close(found, model.predict(pairs, **options), atol=1e-5, rtol=0)
        assert model.predict([], pool=pool).shape == (0,)


def test_rank_survives_a_killed_worker(reranker):
    documents = [document for _, document in PAIRS]
    with reranker.start_multi_process_pool(["cpu", "cpu"]) as pool:
        os.kill(pool["processes"][0].pid, signal.SIGKILL)
        found = reranker.rank("bap", documents, top_k=5, pool=pool)
    torch.testing.assert_close(found, reranker.rank("bap", documents, top_k=5), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_new_interpreter_scores_alike(reranker, monkeypatch):
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_ACCELERATED_FORK", "0")
    assert reranker.predict(PAIRS, device=["cpu"]) == pytest.approx(reranker.predict(PAIRS), abs=1e-5)


@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.quick_cases(1)
def test_a_file_resumes_and_refuses_another_call(zoo, tmp_path, labels):
    model = models.cross_encoder(zoo, tmp_path / "model", num_labels=labels)
    path = tmp_path / "scores.npy"

    def interrupted():
        yield from PAIRS[:280]
        raise OSError("The input broke off.")

    with pytest.raises(OSError, match="broke off"):
        model.predict(interrupted(), output_path=path)
    assert path.with_name("scores.npy.progress").stat().st_size > 0
    model = CrossEncoder(str(tmp_path / "model"), device="cpu")
    model.predict(PAIRS, output_path=path)
    assert np.load(path) == pytest.approx(model.predict(PAIRS), abs=1e-5)
    for options, cause in (({"activation_fn": torch.tanh}, "activation_fn"), ({"prompt": "bap "}, "prompt")):
        with pytest.raises(ValueError, match=f"Changed: {cause}"):
            model.predict(PAIRS, output_path=path, **options)
    with pytest.raises(ValueError, match="input texts"):
        model.predict([pair[::-1] for pair in PAIRS], output_path=path)


def by_formula(model):
    """Give the model weights that are the same on every machine, for the file in `tests/stored`."""
    for weight in model.parameters():
        weight.data.copy_((torch.arange(weight.numel()) * 37 % 61 / 64 - 0.5).view_as(weight))
    return model


def test_a_stored_file_of_scores_opens(reranker, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "scores-2", tmp_path, dirs_exist_ok=True)
    stored = (tmp_path / "finished").read_bytes()
    scores = by_formula(reranker).predict(PAIRS[:20], output_path=tmp_path / "finished")
    assert np.array(scores) == pytest.approx(reranker.predict(PAIRS[:20]), abs=1e-5)
    assert (tmp_path / "finished").read_bytes() == stored


def test_ranks_divide_the_pairs(two, reranker, tmp_path):
    def run():
        model = CrossEncoder(str(tmp_path / "model"), device="cpu")
        rows = record_batch_sizes(model)
        shared = model.predict(PAIRS, accelerator=Accelerator(cpu=True), activation_fn=lambda scores: scores.sigmoid())
        return sum(rows), shared, np.array(model.predict(PAIRS, output_path=tmp_path / "scores.npy"))

    for rows, *results in two.run(run):
        assert 0 < rows < len(PAIRS)
        assert all(result == pytest.approx(reranker.predict(PAIRS), abs=1e-5) for result in results)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [([*PAIRS[:3], ("bap", None)], "None in row 3"), (iter(["bap", "dap"]), "scores pairs")],
    ids=["a missing text", "no pairs"],
)
def test_bad_input_is_named(reranker, pairs, message):
    with pytest.raises(ValueError, match=message):
        reranker.predict(pairs, device=["cpu"])


def test_onnx_is_refused(reranker):
    with pytest.raises(ValueError, match="runtime='torch'"):
        reranker.start_multi_process_pool(runtime="onnx")
