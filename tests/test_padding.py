import pytest
import torch
from sentence_transformers.accelerated.padding import Padding, PassCosts, padding_of
from sentence_transformers.sentence_transformer import losses as L
from sentence_transformers.sentence_transformer import modules
from torch.utils.data import DataLoader

from .support import models, reference


@pytest.mark.parametrize(
    ("kind", "inert"), [("bert", True), ("roberta", True), ("llama", True), ("gpt2", False), ("convbert", False)]
)
def test_padding_is_dropped_only_where_it_changes_nothing(zoo, kind, inert):
    assert (padding_of(models.load(zoo, kind)) is Padding.INERT) == inert


def test_a_module_that_reads_padding_turns_it_off(model):
    model.insert(1, modules.CNN(models.WIDTH, out_channels=models.WIDTH, kernel_sizes=[3]))
    assert padding_of(model) is Padding.MATTERS


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("kind", ["bert", "roberta", "llama"])
def test_training_skips_the_padding_and_keeps_the_gradient(zoo, monkeypatch, kind, adaptive):
    # For a model as tiny as this one, more passes would not pay.
    monkeypatch.setattr(PassCosts, "on_cpu", lambda *_, **__: PassCosts(overhead=8, max_tokens=1024))
    rows = models.examples(32, 3)

    def build():
        model = models.load(zoo, kind)
        loss = L.MultipleNegativesRankingLoss(model)
        return model, L.AdaptiveLayerLoss(model, loss, -1) if adaptive else loss

    model, loss = build()
    masks = []
    model.transformers_model.get_input_embeddings().register_forward_pre_hook(
        lambda module, call: masks.append(call[0].flatten() != 0) if module.training else None
    )
    model.fit([(DataLoader(rows, batch_size=32), loss)], **reference.SGD)
    reference.assert_same_training([reference.weights(model)], reference.train(*build(), [rows]))
    assert torch.cat(masks).float().mean() > 0.85
