"""A loss that notes which rows it is given. Rows are numbered by their label."""

from torch import nn

from . import models
from .reference import SGD


class Spy(nn.Module):
    batch_scope = "process"

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.seen = []

    def forward(self, features, labels):
        self.seen.append(labels.tolist())
        return self.model(features[0])["sentence_embedding"].square().mean()


def numbered(count, start=0):
    return models.examples(count, label=lambda row: start + row, seed=start)


def watch(zoo, make_loader, **options):
    """A function for each rank to run, which returns the batches that the rank saw."""

    def train():
        model = models.load(zoo)
        model.fit([(make_loader(), spy := Spy(model))], **{**SGD, **options})
        return spy.seen

    return train


def all_rows(seen_by_rank):
    return sorted(row for seen in seen_by_rank for batch in seen for row in batch)
