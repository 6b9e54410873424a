"""How much each head, feed-forward unit and hidden dimension of a BERT matters to the vectors of some texts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..digests import item_id
from ..distributed.process_group import ProcessGroup
from ..modeling.features import Features, to_device
from ..modeling.tokenizing.batch import tokenize
from ..utils.compat.upstream import padded_inputs, resolve_prompt

_BATCH = 8


@dataclass
class Importance:
    """Pruning scores: of heads and units by the linear layer that reads them, and of the shared hidden dimensions."""

    scores: dict[nn.Linear, Tensor]
    means: dict[nn.Linear, Tensor]  # of that layer's input; a bias can stand in for them
    hidden: Tensor


class _Gate:
    """Factors of 1 on groups of activations. The gradient on a text's factor tells how much its group matters."""

    def __init__(self, width: int, group_size: int = 1, mean: Tensor | None = None) -> None:
        self._group_size = group_size
        self._mean = mean  # towards which a smaller factor would fade the activations; None for 0
        self.squared_gradients = torch.zeros(width // group_size, dtype=torch.float64)
        self.factors = torch.empty(0)

    def begin_batch(self, rows: int, weight: Tensor) -> None:
        """Make new factors for so many texts, with the weight's dtype and device."""
        self.factors = weight.new_ones(rows, 1, len(self.squared_gradients), requires_grad=True)

    def gate_input(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        """Apply the factors, as a forward pre-hook."""
        return self._apply(inputs[0])

    def gate_output(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Apply the factors, as a forward hook."""
        return self._apply(output)

    def _apply(self, values: Tensor) -> Tensor:
        centre = 0 if self._mean is None else self._mean.to(values)
        return centre + (values - centre) * self.factors.repeat_interleave(self._group_size, dim=-1)


def rank_batches(
    model: SentenceTransformer, texts: Sequence[str], group: ProcessGroup
) -> Iterator[tuple[list[str], Features]]:
    """Yield this rank's batches, as texts and as features with the default prompt.

    Together the ranks get the same batches, however many ranks there are.
    """
    ordered = sorted(texts, key=len)
    for start in range(group.rank * _BATCH, len(ordered), group.size * _BATCH):
        batch = ordered[start : start + _BATCH]
        with padded_inputs(model):
            features = tokenize(model, batch, resolve_prompt(model, None, None))
        yield batch, to_device(features, model.device)


def sum_over_ranks(tensors: list[Tensor], group: ProcessGroup) -> list[Tensor]:
    """Return the sum of each tensor over all ranks, on the CPU."""
    by_rank = group.all_gather_object([tensor.cpu() for tensor in tensors])
    sums = []
    for index in range(len(tensors)):
        stacked = torch.stack([of_rank[index] for of_rank in by_rank])
        sums.append(stacked.sum(dim=0))
    return sums


def measure_importance(model: SentenceTransformer, texts: Sequence[str], group: ProcessGroup) -> Importance:
    """Score each unit by the squared gradient of the texts' unit vectors on a gate that fades the unit to its mean.

    No labels are needed: the vector is projected on a random direction, drawn from the text itself.
    """
    network = model.transformers_model
    head_size = network.encoder.layer[0].attention.self.attention_head_size
    group_sizes = {}  # for each layer that reads heads or feed-forward units, how many inputs each of those fills
    for layer in network.encoder.layer:
        group_sizes[layer.attention.output.dense] = head_size
        group_sizes[layer.output.dense] = 1
    readers = list(group_sizes)
    means = _mean_inputs(model, readers, texts, group)
    reader_gates = [_Gate(reader.in_features, group_sizes[reader], means[reader]) for reader in readers]
    hidden_gate = _Gate(network.config.hidden_size)
    gates = [*reader_gates, hidden_gate]

    with ExitStack() as hooks, torch.enable_grad():
        for reader, gate in zip(readers, reader_gates):
            hooks.enter_context(reader.register_forward_pre_hook(gate.gate_input))
        for module in network.modules():
            if isinstance(module, nn.LayerNorm):
                hooks.enter_context(module.register_forward_hook(hidden_gate.gate_output))
        for batch, features in rank_batches(model, texts, group):
            for gate in gates:
                gate.begin_batch(len(features["input_ids"]), readers[0].weight)
            vectors = F.normalize(model(features)["sentence_embedding"].float(), dim=1)
            directions = torch.stack([_random_direction(text, vectors.shape[1]) for text in batch]).to(vectors)
            gradients = torch.autograd.grad(vectors, [gate.factors for gate in gates], directions)
            for gate, gradient in zip(gates, gradients):
                gate.squared_gradients += gradient.cpu().double().square().sum(dim=(0, 1))
    *scores, hidden = sum_over_ranks([gate.squared_gradients for gate in gates], group)
    return Importance(dict(zip(readers, scores)), means, hidden)


def _random_direction(text: str, size: int) -> Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(item_id(text)))


@torch.no_grad()
def _mean_inputs(
    model: SentenceTransformer, readers: list[nn.Linear], texts: Sequence[str], group: ProcessGroup
) -> dict[nn.Linear, Tensor]:
    """Return the mean of each layer's input over the texts' real tokens."""
    sums = {reader: torch.zeros(reader.in_features, dtype=torch.float64) for reader in readers}
    tokens = torch.zeros((), dtype=torch.int64)

    def add_inputs(real: Tensor, reader: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        sums[reader] += inputs[0][real].float().sum(dim=0).cpu()

    for _, features in rank_batches(model, texts, group):
        real = features["attention_mask"].bool()
        tokens += real.sum().cpu()
        with ExitStack() as hooks:
            for reader in readers:
                hooks.enter_context(reader.register_forward_pre_hook(partial(add_inputs, real)))
            model(features)
    all_tokens, *totals = sum_over_ranks([tokens, *sums.values()], group)
    return {reader: total / all_tokens for reader, total in zip(readers, totals)}
