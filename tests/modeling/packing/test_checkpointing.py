"""Activation checkpointing on packed batches."""

from unittest import mock

import pytest
import torch
from sentence_transformers.accelerated.modeling.cpu import kernels
from sentence_transformers.accelerated.modeling.packing.packer import Packer
from sentence_transformers.sentence_transformer import losses as L
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils.data import DataLoader

from ...support import models, reference
from ...support.reference import SGD, assert_same_training, weights

ROWS = models.examples(8)
WAYS = {
    "default": {},
    "reentrant": {"gradient_checkpointing_kwargs": {"use_reentrant": True}},
    "offloaded": {"offload": True},
}


@pytest.fixture(autouse=True)
def _offloading_without_pinned_memory(monkeypatch):
    """Only a GPU has pinned memory. Saved tensors are copied all the same."""

    def copying(**_):
        return torch.autograd.graph.saved_tensors_hooks(lambda t: t.new_empty(t.shape).copy_(t), lambda t: t)

    monkeypatch.setattr("transformers.modeling_utils.save_on_cpu", copying)


def train(model, size=8, pieces=None):
    torch.manual_seed(0)
    loss = L.GatheredInBatchNegativesLoss(model, mini_batch_size=pieces)
    model.fit([(DataLoader(ROWS, size), loss)], **SGD)
    return weights(model)


def checkpointed(zoo, kind, way):
    model = models.load(zoo, kind)
    model.transformers_model.gradient_checkpointing_enable(**WAYS[way])
    return model


def expected(zoo, kind="bert"):
    model = models.load(zoo, kind)
    return reference.descend([model], [lambda: reference.contrastive(model, ROWS, in_batch=True, hard=False)])


@pytest.mark.parametrize("pieces", [None, 3])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["bert", "llama"])
@pytest.mark.quick_cases(4)
def test_the_gradient_is_the_references(zoo, kind, way, pieces):
    with mock.patch.object(Packer, "run", autospec=True, side_effect=Packer.run) as run:
        result = train(checkpointed(zoo, kind, way), pieces=pieces)
    assert run.call_count > 1  # the probe is one
    assert_same_training([result], expected(zoo, kind))


def test_reentrant_on_two_ranks(two, zoo):
    assert_same_training(two.run(lambda: train(checkpointed(zoo, "bert", "reentrant"), 4)), expected(zoo))


@pytest.mark.parametrize("pieces", [None, 3])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.quick_cases(2)
def test_dropout_is_replayed(zoo, way, pieces):
    result = train(checkpointed(zoo, "dropout", way), pieces=pieces)
    with mock.patch.object(kernels, "recomputes_layers"):  # the same dropout kernel
        uncheckpointed = train(models.load(zoo, "dropout"), pieces=pieces)
    assert_same_training([result], (weights(models.load(zoo, "dropout")), uncheckpointed), tolerance=1e-4)


def test_torchs_own_wrapper(zoo, model):
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ == "BertLayer")
    assert_same_training([train(model, pieces=3)], expected(zoo))
