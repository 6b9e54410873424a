"""Refitting a pruned BERT by least squares, so that the remaining weights make up for the pruned ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..digests import item_id
from ..distributed.process_group import ProcessGroup
from ..modeling.autocast import copy_in_fp32
from .importance import rank_batches, sum_over_ranks

if TYPE_CHECKING:
    from transformers.models.bert.modeling_bert import BertLayer, BertOutput

_RIDGES = (1e-2, 1e-1, 1, 10, 100)  # of the inputs' mean variance; where the texts tell nothing, the weights stay


@dataclass
class _Batch:
    """The real tokens of one batch, on their way up through both networks."""

    student_states: Tensor
    teacher_states: Tensor
    lengths: list[int]  # of the texts
    folds: Tensor  # for each token, its text's fold in cross-validation


class _Block(NamedTuple):
    """The attention or the feed-forward half of a layer."""

    inner: Callable[[Tensor, list[int]], Tensor]  # from hidden states and the texts' lengths to the input of `output`
    output: BertOutput  # a linear layer, the residual connection and a LayerNorm


@torch.no_grad()
def refit_layers(
    student: SentenceTransformer,
    teacher: PreTrainedModel,
    layers: Sequence[int],
    dimensions: Tensor,
    texts: Sequence[str],
    group: ProcessGroup,
) -> None:
    """Refit each block's last linear layer, bottom up, to match the input of that block's LayerNorm in the teacher.

    A block gets the student's own inputs, so it also corrects for the blocks below it and for the dropped layers.
    `layers` and `dimensions` are those of the teacher's network that the student has kept.
    """
    batches = _embed_batches(student, teacher, texts, group)
    student_layers = dict(zip(layers, student.transformers_model.encoder.layer))
    for depth, layer in enumerate(teacher.encoder.layer[: layers[-1] + 1]):
        teacher_layer = copy_in_fp32(layer).to(student.device).eval()
        for index, teacher_block in enumerate(_blocks_of(teacher_layer)):
            norm_inputs = [_run_teacher_block(teacher_block, batch) for batch in batches]
            if depth in student_layers:
                student_block = _blocks_of(student_layers[depth])[index]
                _refit_and_run_block(student_block, batches, norm_inputs, dimensions, group)


def _embed_batches(
    student: SentenceTransformer, teacher: PreTrainedModel, texts: Sequence[str], group: ProcessGroup
) -> list[_Batch]:
    teacher_embeddings = copy_in_fp32(teacher.embeddings).to(student.device).eval()
    batches = []
    for batch_texts, features in rank_batches(student, texts, group):
        real = features["attention_mask"].bool()
        tokens = {key: features.get(key) for key in ("input_ids", "token_type_ids")}
        text_folds = real.new_tensor([item_id(text) % 2 for text in batch_texts])
        batch = _Batch(
            student_states=student.transformers_model.embeddings(**tokens)[real],
            teacher_states=teacher_embeddings(**tokens)[real],
            lengths=real.sum(dim=1).tolist(),
            folds=text_folds[:, None].expand_as(real)[real],
        )
        batches.append(batch)
    return batches


def _blocks_of(layer: BertLayer) -> list[_Block]:
    def attend(states: Tensor, lengths: list[int]) -> Tensor:
        contexts = []
        for text_states in states.split(lengths):
            context, *_ = layer.attention.self(text_states[None])
            contexts.append(context[0])
        return torch.cat(contexts)

    def expand(states: Tensor, lengths: list[int]) -> Tensor:
        return layer.intermediate(states)

    return [_Block(attend, layer.attention.output), _Block(expand, layer.output)]


def _run_teacher_block(block: _Block, batch: _Batch) -> Tensor:
    """Move the teacher's states through the block, and return the input of its LayerNorm."""
    norm_input = batch.teacher_states + block.output.dense(block.inner(batch.teacher_states, batch.lengths))
    batch.teacher_states = block.output.LayerNorm(norm_input)
    return norm_input


def _refit_and_run_block(
    block: _Block, batches: list[_Batch], norm_inputs: list[Tensor], dimensions: Tensor, group: ProcessGroup
) -> None:
    """Refit a student's block to give the teacher's `norm_inputs`, then move the student's states through it."""
    dense = block.output.dense
    inputs = [block.inner(batch.student_states, batch.lengths) for batch in batches]
    width = dense.in_features + 1  # with a column of ones for the bias
    grams = torch.zeros(2, width, width + dense.out_features, dtype=torch.float64)
    for batch, values, norm_input in zip(batches, inputs, norm_inputs):
        target = norm_input[:, dimensions] - batch.student_states
        with_ones = nn.functional.pad(values.float(), (0, 1), value=1)
        rows = torch.cat([with_ones, (target - dense(values)).float()], dim=1)
        for fold in range(2):
            fold_rows = rows[batch.folds == fold]
            grams[fold] += (fold_rows[:, :width].T @ fold_rows).cpu()

    (grams,) = sum_over_ranks([grams], group)
    change = group.broadcast_object(lambda: _best_change(grams)).to(dense.weight)
    dense.weight.add_(change[:-1].T)
    dense.bias.add_(change[-1])
    for batch, values in zip(batches, inputs):
        batch.student_states = block.output(values, batch.student_states)


def _best_change(grams: Tensor) -> Tensor:
    """Solve the ridge regression on both folds' Gram matrices together. Return zeros if no change helps."""
    total = grams.sum(dim=0)
    ridge = _choose_ridge(grams)
    if ridge is None:
        return torch.zeros_like(total[:, len(total) :]).float()
    return _solve_ridge(total, ridge).float()


def _choose_ridge(grams: Tensor) -> float | None:
    """Choose the penalty by two-fold cross-validation, or return None if none lowers the other fold's error."""
    ones_column = grams.shape[1] - 1
    token_counts = grams[:, ones_column, ones_column]
    if not token_counts.all():
        return None
    first, second = grams
    best_ridge = None
    best_gain = 0.0
    for ridge in _RIDGES:
        gain = _error_reduction(_solve_ridge(first, ridge), second) + _error_reduction(
            _solve_ridge(second, ridge), first
        )
        if gain > best_gain:
            best_ridge = ridge
            best_gain = gain
        elif best_ridge is not None:
            break
    return best_ridge


def _solve_ridge(gram: Tensor, ridge: float) -> Tensor:
    """Solve a ridge regression from `[X.T @ X, X.T @ errors]`, where the last column of the inputs X is all ones."""
    squares, errors = gram.tensor_split([len(gram)], dim=1)
    sums = squares[-1]
    token_count = squares[-1, -1]
    mean_scatter = (squares.diag() - sums**2 / token_count)[:-1].mean()
    penalties = torch.ones(len(squares), dtype=torch.float64) * (ridge * mean_scatter + 1e-6 * squares.diag().mean())
    penalties[-1] = 0  # the bias is free
    return torch.linalg.solve(squares + penalties.diag(), errors)


def _error_reduction(change: Tensor, gram: Tensor) -> float:
    """Return by how much a change of the weights lowers the squared error."""
    squares, errors = gram.tensor_split([len(gram)], dim=1)
    return float((change * (2 * errors - squares @ change)).sum())
