import pytest
import torch
import torch.nn.functional as F
from sentence_transformers.accelerated.training.dropout import dropout, with_fast_dropout
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ..support import models
from ..support.reference import SGD, assert_same_training, weights


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5])
def test_masks_have_torchs_distribution_and_follow_its_seed(p):
    ones = torch.ones(1001, 999)
    torch.manual_seed(0)
    first, second = dropout(ones, p), dropout(ones, p)
    assert first.unique().tolist() == [0, pytest.approx(1 / (1 - p))]
    assert (first == 0).float().mean() == pytest.approx(p, abs=2e-3)
    for other in (second, first.roll(1)):
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(p * p, abs=2e-3)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones, p), first)


def test_attention_equals_torchs_when_nothing_is_dropped():
    torch.manual_seed(0)
    inputs, mask = torch.randn(3, 2, 4, 7, 8).unbind(), torch.arange(7) < torch.tensor([7, 3]).view(2, 1, 1, 1)
    fast = with_fast_dropout(F.scaled_dot_product_attention, torch.nn.Identity())
    expected = F.scaled_dot_product_attention(*inputs, attn_mask=mask, scale=0.3)
    torch.testing.assert_close(fast(*inputs, attn_mask=mask, scale=0.3, dropout_p=1e-12), expected)


def train(model, loss):
    torch.manual_seed(0)
    model.fit([(DataLoader(models.examples(8), batch_size=8), loss(model))], **SGD)
    return weights(model)


def test_a_cached_loss_replays_the_masks(zoo):
    cached = train(models.load(zoo, "dropout"), L.CachedMultipleNegativesRankingLoss)
    plain = train(models.load(zoo, "dropout"), L.MultipleNegativesRankingLoss)
    assert_same_training([cached], (weights(models.load(zoo, "dropout")), plain))


def test_activation_checkpointing_replays_the_masks(zoo, monkeypatch):
    model = models.load(zoo, "dropout")
    model.gradient_checkpointing_enable()
    checkpointed = train(model, L.CosineSimilarityLoss)
    monkeypatch.setattr("sentence_transformers.accelerated.training.task.with_fast_dropout", lambda forward, _: forward)
    plain = train(models.load(zoo, "dropout"), L.CosineSimilarityLoss)
    assert_same_training([checkpointed], (weights(models.load(zoo, "dropout")), plain))
