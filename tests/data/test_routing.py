import pytest
import torch
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.sentence_transformer import losses as L
from sentence_transformers.sentence_transformer.modules import Dense, Router
from torch.utils.data import DataLoader

from ..support import models, reference
from ..support.models import WIDTH
from ..support.reference import SGD, assert_same_training, batches, weights

ROWS = models.examples(13, 3)


def towers(zoo, names=("query", "document"), **options):
    return [Router({name: list(models.load(zoo)) for name in names}, default_route=names[1], **options)]


ROUTERS = {
    "two towers": towers,
    "two heads": lambda zoo: [*models.load(zoo), Router.for_query_document([Dense(WIDTH, 8)], [Dense(WIDTH, 8)])],
    "mapped names": lambda zoo: towers(zoo, "ab", route_mappings={("query", None): "a", ("document", None): "b"}),
}


def build(zoo, name):
    torch.manual_seed(0)
    return SentenceTransformer(modules=ROUTERS[name](zoo), device="cpu")


def expected(zoo, name):
    model = build(zoo, name)

    def loss(rows):
        queries, *documents = (
            model(model.preprocess(list(texts), task=task), task=task)["sentence_embedding"]
            for texts, task in zip(zip(*(row.texts for row in rows)), ["query", "document", "document"])
        )
        scores = 20 * torch.cosine_similarity(queries[:, None], torch.cat(documents), dim=2)
        return torch.nn.functional.cross_entropy(scores, torch.arange(len(rows)))

    return reference.descend([model], [lambda rows=rows: loss(rows) for rows in batches(ROWS, 6)])


LOSSES = {
    "upstream's": L.MultipleNegativesRankingLoss,
    "ours, cached": lambda model: L.GatheredInBatchNegativesLoss(model, 0.05, 2, include_hard_negatives=True),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", ROUTERS)
@pytest.mark.quick_cases(2)
def test_the_first_column_is_the_query_and_the_others_are_documents(two, zoo, name, loss):
    def train():
        model = build(zoo, name)
        model.fit([(DataLoader(ROWS, 3), LOSSES[loss](model))], **SGD)
        return weights(model)

    assert_same_training(two.run(train), expected(zoo, name))


def test_other_routers_need_a_mapping_or_texts_that_name_their_route(two, zoo):
    def train(rows):
        model = SentenceTransformer(modules=towers(zoo, "ab"), device="cpu")
        model.fit([(DataLoader(rows, 3), L.MultipleNegativesRankingLoss(model))], **SGD)
        return weights(model)

    assert all("route_mappings=" in str(error) for error in two.errors(lambda: train(ROWS)))
    named = [InputExample(texts=[{route: text} for route, text in zip("abb", row.texts)]) for row in ROWS]
    assert_same_training(two.run(lambda: train(named)), expected(zoo, "two towers"))
