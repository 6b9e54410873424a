"""Refitting a pruned BERT by least squares, so that the remaining weights make up for the pruned ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..digests import item_id
from ..distributed.process_group import ProcessGroup
from ..modeling.autocast import copy_in_fp32
from .importance import own_batches, summed_over_ranks

_RIDGES = (1e-2, 1e-1, 1, 10, 100)  # of the inputs' mean variance; where the texts tell nothing, the weights stay


@torch.no_grad()
def refit_layers(
    student: SentenceTransformer,
    whole: Any,
    layers: Sequence[int],
    dimensions: Tensor,
    texts: Sequence[str],
    group: ProcessGroup,
) -> None:
    """Refit each block's last linear layer, bottom up, to match the input of that block's LayerNorm in `whole`.

    A block gets the student's own inputs, so it also corrects for the blocks below it and for the dropped layers.
    `layers` and `dimensions` are those of the `whole` network that the student has kept.
    """

    def copied(part: nn.Module) -> Any:
        return copy_in_fp32(part).to(student.device).eval()

    small, embeddings = student.transformers_model, copied(whole.embeddings)
    ours: list[Tensor] = []  # the states of each batch's real tokens
    theirs: list[Tensor] = []
    lengths, halves = [], []
    for batch, features in own_batches(student, texts, group):
        real = features["attention_mask"].bool()
        tokens = {key: features.get(key) for key in ("input_ids", "token_type_ids")}
        ours.append(small.embeddings(**tokens)[real])
        theirs.append(embeddings(**tokens)[real])
        lengths.append(real.sum(dim=1).tolist())
        halves.append(real.new_tensor([item_id(text) % 2 for text in batch])[:, None].expand_as(real)[real])

    kept = dict(zip(layers, small.encoder.layer))
    for depth, layer in enumerate(whole.encoder.layer[: layers[-1] + 1]):
        for block, (inner, output) in enumerate(_blocks(copied(layer))):
            sums = [states + output.dense(inner(states, each)) for states, each in zip(theirs, lengths)]
            theirs = list(map(output.LayerNorm, sums))
            if depth in kept:
                inner, output = _blocks(kept[depth])[block]
                inputs = list(map(inner, ours, lengths))
                targets = [each[:, dimensions] - states for each, states in zip(sums, ours)]
                _solve(output.dense, inputs, targets, halves, group)
                ours = list(map(output, inputs, ours))


def _blocks(layer: Any) -> list[tuple[Callable[[Tensor, list[int]], Tensor], Any]]:
    """Return a layer's attention and feed-forward blocks, each as its inner function and its output module."""

    def attend(states: Tensor, lengths: list[int]) -> Tensor:
        return torch.cat([layer.attention.self(text[None])[0][0] for text in states.split(lengths)])

    return [(attend, layer.attention.output), (lambda states, _: layer.intermediate(states), layer.output)]


def _solve(
    reader: nn.Linear, inputs: list[Tensor], targets: list[Tensor], halves: list[Tensor], group: ProcessGroup
) -> None:
    width = reader.in_features
    gram = torch.zeros(2, width + 1, width + 1 + reader.out_features, dtype=torch.float64)
    for values, target, in_half in zip(inputs, targets, halves):
        rows = torch.cat([nn.functional.pad(values.float(), (0, 1), value=1), (target - reader(values)).float()], dim=1)
        for half in range(2):
            own = rows[in_half == half]
            gram[half] += (own[:, : width + 1].T @ own).cpu()
    (gram,) = summed_over_ranks([gram], group)
    change = group.broadcast_object(lambda: _correction(gram)).to(reader.weight)
    reader.weight.add_(change[:-1].T)
    reader.bias.add_(change[-1])


def _correction(halves: Tensor) -> Tensor:
    """Solve the ridge regression, choosing the penalty by two-fold cross-validation. Return zeros if none helps."""
    size, whole = halves.shape[1], halves.sum(dim=0)
    best, most = None, 0.0
    for ridge in _RIDGES if halves[:, -1, size - 1].all() else ():
        gain = sum(_gain(_regression(one, ridge), other) for one, other in zip(halves, halves.flip(0)))
        if gain > most:
            best, most = ridge, gain
        elif best is not None:
            break
    return (torch.zeros_like(whole[:, size:]) if best is None else _regression(whole, best)).float()


def _regression(gram: Tensor, ridge: float) -> Tensor:
    """Solve a ridge regression from `[X.T @ X, X.T @ errors]`, where the last column of the inputs X is all ones."""
    squares, errors = gram.tensor_split([len(gram)], dim=1)
    spread = (squares.diag() - squares[-1] ** 2 / squares[-1, -1])[:-1].mean()
    penalties = torch.ones(len(squares), dtype=torch.float64) * (ridge * spread + 1e-6 * squares.diag().mean())
    penalties[-1] = 0  # the bias is free
    return torch.linalg.solve(squares + penalties.diag(), errors)


def _gain(change: Tensor, gram: Tensor) -> float:
    """Return by how much a change of the weights lowers the squared error."""
    squares, errors = gram.tensor_split([len(gram)], dim=1)
    return float((change * (2 * errors - squares @ change)).sum())
