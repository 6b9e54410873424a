"""One-process training in plain PyTorch, which shares no code with the package."""

import torch
import torch.nn.functional as F
from torch import nn

LR = 0.01
# Adam would hide a gradient that is off by a factor.
SGD = {
    "optimizer_class": torch.optim.SGD,
    "optimizer_params": {"lr": LR},
    "scheduler": "constantlr",
    "weight_decay": 0,
    "max_grad_norm": 0,
    "show_progress_bar": False,
}


def batches(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def weights(*parts):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in nn.ModuleList(parts).parameters()])


def loss_value(model, loss, rows):
    features = [model.preprocess(list(column)) for column in zip(*(row.texts for row in rows))]
    value = loss(features, torch.stack([torch.as_tensor(row.label) for row in rows]))
    return sum(value.values()) if isinstance(value, dict) else value


def descend(parts, steps, clip=None):
    """`steps` are functions that give a loss. Returns the weights before and after."""
    before = weights(*parts)
    parameters = list(nn.ModuleList(parts).parameters())
    optimizer = torch.optim.SGD(parameters, lr=LR)
    for step in steps:
        optimizer.zero_grad()
        step().backward()
        if clip:
            nn.utils.clip_grad_norm_(parameters, clip)
        optimizer.step()
    return before, weights(*parts)


def train(model, loss, row_batches, clip=None):
    steps = [lambda rows=rows: loss_value(model, loss, rows) for rows in row_batches]
    return descend([model, loss], steps, clip)


def assert_same_training(results, expected, tolerance=2e-3):
    before, after = expected
    update = (after - before).norm()
    assert update > 1e-4
    for result in results:
        assert torch.equal(result, results[0]), "the ranks have diverged"
        assert (error := (result - after).norm() / update) <= tolerance, f"off by {error:.2%} of the update"


def contrastive(model, rows, in_batch, hard, all_negatives=False, symmetric=False, temperature=0.05, width=None):
    """The three losses, one text and one row at a time."""
    vector = {
        text: F.normalize(model(model.preprocess([text]))["sentence_embedding"][0, :width], dim=0)
        for row in rows
        for text in row.texts
    }

    def entropy(anchor, right, wrong):
        scores = torch.stack([vector[anchor] @ vector[text] for text in [right, *wrong]]) / temperature
        return scores.logsumexp(0) - scores[0]

    total = 0
    for query, positive, *negatives in (row.texts for row in rows):
        if in_batch:
            others = [text for row in rows for text in row.texts[1 : None if all_negatives else 2] if text != positive]
            value = entropy(query, positive, others)
            if symmetric:
                queries = [row.texts[0] for row in rows if row.texts[0] != query and row.texts[1] != positive]
                value = (value + entropy(positive, query, queries)) / 2
            total = total + value
        if hard:
            total = total + entropy(query, positive, negatives)
    return total / len(rows)
