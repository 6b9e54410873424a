"""Each of upstream's losses gives the weights of one process in `fit`."""

import inspect

import pytest
import torch
from sentence_transformers.sentence_transformer import losses as L
from torch import nn
from torch.utils.data import DataLoader

from ...support import models, reference
from ...support.models import WIDTH, examples
from ...support.ranks import rank
from ...support.reference import SGD, assert_same_training, batches, weights

ROWS = 21  # two global batches of 8, and a tail that the ranks share as 3 and 2
SCORED = examples(ROWS)
PAIRS = examples(ROWS, label=lambda row: row % 2)
TRIPLES = examples(ROWS, 3)
CLASSES = examples(ROWS, 1, lambda row: row % 2)
NLI = examples(ROWS, label=lambda row: row % 3)


def vectors(columns, width):
    return examples(ROWS, columns, lambda row: torch.sin(torch.arange(width) * (row + 1.0)))


def guide(model):
    return type(model)(model.transformers_model.config.name_or_path, device="cpu", local_files_only=True)


MNRL = L.MultipleNegativesRankingLoss
CACHED = L.CachedMultipleNegativesRankingLoss
GATHER = {"gather_across_devices": True}
CASES = {
    "AdaptiveLayerLoss": (lambda m: L.AdaptiveLayerLoss(m, MNRL(m), n_layers_per_step=-1), TRIPLES),
    "AdaptiveLayerLoss-cosine": (lambda m: L.AdaptiveLayerLoss(m, L.CosineSimilarityLoss(m), -1), SCORED),
    "AnglELoss": (L.AnglELoss, SCORED),
    "BatchAllTripletLoss": (L.BatchAllTripletLoss, CLASSES),
    "BatchHardSoftMarginTripletLoss": (L.BatchHardSoftMarginTripletLoss, CLASSES),
    "BatchHardTripletLoss": (L.BatchHardTripletLoss, CLASSES),
    "BatchSemiHardTripletLoss": (L.BatchSemiHardTripletLoss, CLASSES),
    "CachedGISTEmbedLoss": (lambda m: L.CachedGISTEmbedLoss(m, guide(m), 0.1, mini_batch_size=3), TRIPLES),
    "CachedGISTEmbedLoss-gather": (lambda m: L.CachedGISTEmbedLoss(m, guide(m), 0.1, 3, **GATHER), TRIPLES),
    "CachedMultipleNegativesRankingLoss": (lambda m: CACHED(m, mini_batch_size=2), TRIPLES),
    "CachedMultipleNegativesRankingLoss-gather": (lambda m: CACHED(m, mini_batch_size=3, **GATHER), TRIPLES),
    "CachedMultipleNegativesSymmetricRankingLoss": (L.CachedMultipleNegativesSymmetricRankingLoss, PAIRS),
    "CoSENTLoss": (L.CoSENTLoss, SCORED),
    "ContrastiveLoss": (L.ContrastiveLoss, PAIRS),
    "ContrastiveLoss-sum": (lambda m: L.ContrastiveLoss(m, size_average=False), PAIRS),
    "ContrastiveTensionLoss": (L.ContrastiveTensionLoss, PAIRS),
    "ContrastiveTensionLossInBatchNegatives": (L.ContrastiveTensionLossInBatchNegatives, CLASSES),
    "CosineSimilarityLoss": (L.CosineSimilarityLoss, SCORED),
    "DenoisingAutoEncoderLoss": (L.DenoisingAutoEncoderLoss, PAIRS),
    "DistillKLDivLoss": (L.DistillKLDivLoss, vectors(3, 2)),
    "EmbedDistillLoss": (lambda m: L.EmbedDistillLoss(m, projection_dim=8), vectors(1, 8)),
    "GISTEmbedLoss": (lambda m: L.GISTEmbedLoss(m, guide(m), 0.1), TRIPLES),
    "GISTEmbedLoss-gather": (lambda m: L.GISTEmbedLoss(m, guide(m), 0.1, **GATHER), TRIPLES),
    "GlobalOrthogonalRegularizationLoss": (L.GlobalOrthogonalRegularizationLoss, PAIRS),
    "MSELoss": (L.MSELoss, vectors(1, WIDTH)),
    "MarginMSELoss": (lambda m: L.MarginMSELoss(m, similarity_fct=torch.cosine_similarity), TRIPLES),
    "Matryoshka2dLoss": (lambda m: L.Matryoshka2dLoss(m, MNRL(m), [WIDTH, 8], None, -1, -1), TRIPLES),
    "MatryoshkaLoss": (lambda m: L.MatryoshkaLoss(m, MNRL(m), [WIDTH, 8]), TRIPLES),
    "MatryoshkaLoss-cached": (lambda m: L.MatryoshkaLoss(m, CACHED(m, mini_batch_size=3), [WIDTH, 8]), TRIPLES),
    "MatryoshkaLoss-gather": (lambda m: L.MatryoshkaLoss(m, MNRL(m, **GATHER), [WIDTH, 8]), TRIPLES),
    "MegaBatchMarginLoss": (lambda m: L.MegaBatchMarginLoss(m, mini_batch_size=3), PAIRS),
    "MultipleNegativesRankingLoss": (MNRL, TRIPLES),
    "MultipleNegativesRankingLoss-gather": (lambda m: MNRL(m, **GATHER), TRIPLES),
    "MultipleNegativesSymmetricRankingLoss": (L.MultipleNegativesSymmetricRankingLoss, PAIRS),
    "OnlineContrastiveLoss": (L.OnlineContrastiveLoss, PAIRS),
    "SoftmaxLoss": (lambda m: L.SoftmaxLoss(m, WIDTH, 3), NLI),
    "SoftmaxLoss-weighted": (
        lambda m: L.SoftmaxLoss(m, WIDTH, 3, loss_fct=nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))),
        NLI,
    ),
    "SoftmaxLoss-ignored": (lambda m: L.SoftmaxLoss(m, WIDTH, 3), examples(ROWS, label=lambda row: row % 3 or -100)),
    "TripletLoss": (L.TripletLoss, TRIPLES),
}


def compare(ranks, make_model, make_loss, rows):
    def build():
        torch.manual_seed(rank())  # new layers start differently on each rank
        model = make_model()
        return model, make_loss(model)

    def train():
        model, loss = build()
        model.fit([(DataLoader(rows, batch_size=8 // ranks.size), loss)], **SGD)
        return weights(model, loss)

    assert_same_training(ranks.run(train), reference.train(*build(), batches(rows, 8)))


def test_the_cases_cover_every_upstream_loss():
    classes = inspect.getmembers(L, lambda item: inspect.isclass(item) and issubclass(item, nn.Module))
    assert {name for name, kind in classes if "accelerated" not in kind.__module__} <= CASES.keys()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_cases(10)
def test_two_ranks_give_the_weights_of_one_process(two, zoo, name):
    compare(two, lambda: models.load(zoo), *CASES[name])


@pytest.mark.parametrize("name", ["CosineSimilarityLoss", "AdaptiveLayerLoss", "DenoisingAutoEncoderLoss"])
def test_a_rank_may_have_no_row(two, zoo, name):
    make_loss, rows = CASES[name]
    compare(two, lambda: models.load(zoo), make_loss, rows[:9])


@pytest.mark.parametrize("name", ["CosineSimilarityLoss", "MultipleNegativesRankingLoss"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "convbert", "roberta"])
@pytest.mark.quick_cases(3)
def test_other_architectures_train_even_where_padding_matters(two, zoo, kind, name):
    compare(two, lambda: models.load(zoo, kind), *CASES[name])


def test_lora_trains(two, zoo):
    def with_lora():
        from peft import LoraConfig

        model = models.load(zoo)
        model.add_adapter(LoraConfig(r=4, target_modules=["query", "value"]))
        return model

    compare(two, with_lora, MNRL, TRIPLES)


def test_activation_checkpointing_trains(two, zoo):
    def checkpointed():
        model = models.load(zoo)
        model.gradient_checkpointing_enable()
        return model

    compare(two, checkpointed, MNRL, TRIPLES)


class Spread(nn.Module):
    """Rows interact, and it reads the token embeddings."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, features, labels):
        return self.model(features[0])["token_embeddings"][:, 0].var(dim=0).sum()


class WholeSpread(Spread):
    batch_scope = "global"


def test_a_users_loss_can_ask_for_the_global_batch(two, zoo):
    compare(two, lambda: models.load(zoo), WholeSpread, PAIRS)


class Pearson(L.CosineSimilarityLoss):
    def compute_loss_from_embeddings(self, embeddings, labels):
        return -torch.corrcoef(torch.stack([torch.cosine_similarity(*embeddings), labels.float()]))[0, 1]


@pytest.mark.parametrize("kind", [Spread, Pearson])
def test_a_users_loss_that_does_not_say_gets_the_global_batch(two, zoo, kind):
    compare(two, lambda: models.load(zoo), kind, PAIRS)


def test_sampled_dimensions_and_layers_agree_on_any_number_of_ranks(two, zoo):
    def train(size):
        model = models.load(zoo)
        torch.manual_seed(0)
        loss = L.Matryoshka2dLoss(model, MNRL(model), [WIDTH, 16, 8], n_layers_per_step=1, n_dims_per_step=1)
        model.fit([(DataLoader(TRIPLES, batch_size=size), loss)], **SGD)
        return weights(model)

    assert_same_training(two.run(lambda: train(4)), (weights(models.load(zoo)), train(8)))
