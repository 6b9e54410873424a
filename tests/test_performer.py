import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.performer import favor_attention, random_features, use_performer_attention
from sentence_transformers.sentence_transformer.losses import GatheredInBatchNegativesLoss
from torch.utils.data import DataLoader

from .onnx.test_runtimes import encode
from .support import models
from .support.reference import SGD, assert_same_training
from .training.backends import test_sharded as sharded

TEXTS = models.texts(30)


@pytest.mark.parametrize("seed", range(3))
def test_it_approaches_softmax_attention_with_more_features(seed):
    torch.manual_seed(seed)
    query, key, value = 0.6 * torch.randn(3, 2, 2, 40, 16)
    real = torch.arange(40) < torch.tensor([[40], [25]])
    exact = F.scaled_dot_product_attention(query, key, value, real[:, None, None])

    def error(found):
        return float((found - exact).norm() / exact.norm())

    errors = [error(favor_attention(query, key, value, random_features(n, 16, seed), real)) for n in (64, 1024, 32768)]
    assert errors == sorted(errors, reverse=True) and errors[-1] < 0.04
    assert error(F.scaled_dot_product_attention(0 * query, key, value, real[:, None, None])) > 0.25  # a plain mean


def test_features_are_orthogonal_and_large_inputs_stay_finite():
    features = random_features(40, 16, 0)
    torch.testing.assert_close(F.normalize(features[16:32]) @ F.normalize(features[16:32]).T, torch.eye(16))
    assert favor_attention(*100 * torch.randn(3, 1, 2, 9, 16), features).isfinite().all()


def performer(zoo):
    return use_performer_attention(models.load(zoo), features=24, redraw_steps=2)


def objectives(model, size):
    return [(DataLoader(models.examples(36), size), GatheredInBatchNegativesLoss(model, symmetric=True))]


@pytest.mark.parametrize(
    "back_end", [pytest.param("zero2", marks=pytest.mark.slow), pytest.param("zero3", marks=pytest.mark.slow), "fsdp2"]
)
def test_features_are_redrawn_alike_and_saved(two, zoo, tmp_path, back_end):
    def train(**options):
        return sharded.train(zoo, back_end, objectives, performer, **SGD, **options)

    results = two.run(lambda: train(checkpoint_path=tmp_path, checkpoint_save_steps=1))
    assert_same_training(results, sharded.expected(zoo, objectives, performer, **SGD))
    drawn = [next(reversed(list(SentenceTransformer(str(tmp_path / f"checkpoint-{n}")).buffers()))) for n in (1, 2, 3)]
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[1], drawn[2])
    assert torch.equal(two.run(lambda: train(resume_from_checkpoint=tmp_path / "checkpoint-3"))[0], results[0])


@pytest.mark.parametrize("forks", ["1", pytest.param("0", marks=pytest.mark.slow)], ids=["forked", "new interpreters"])
def test_it_reloads_to_the_same_vectors_and_runs_in_the_pool(zoo, model, tmp_path, monkeypatch, forks):
    trained = performer(zoo)
    trained.fit(objectives(trained, 8), output_path=tmp_path, **SGD)
    loaded = SentenceTransformer(str(tmp_path))
    vectors = trained.encode(TEXTS)
    assert np.array_equal(loaded.encode(TEXTS), vectors)
    assert np.abs(performer(zoo).encode(TEXTS) - model.encode(TEXTS)).max() > 0.01
    np.testing.assert_allclose(loaded.encode(TEXTS, batch_size=1), vectors, atol=1e-5)
    np.testing.assert_allclose(encode(loaded, "onnx", TEXTS), vectors, atol=1e-4)
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_ACCELERATED_FORK", forks)
    np.testing.assert_allclose(encode(loaded, "torch", TEXTS), vectors, atol=1e-5)
