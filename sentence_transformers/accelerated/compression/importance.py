"""How much each head, feed-forward unit and hidden dimension of a BERT matters to the vectors of some texts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..digests import item_id
from ..distributed.process_group import ProcessGroup
from ..modeling.features import Features, to_device
from ..modeling.tokenizing.batch import tokenize
from ..utils.compat import padded_inputs, resolve_prompt

_BATCH = 8


@dataclass
class Importance:
    """Pruning scores: of heads and units by the linear layer that reads them, and of the shared hidden dimensions."""

    scores: dict[nn.Module, Tensor]
    means: dict[nn.Module, Tensor]  # of that layer's input; a bias can stand in for them
    hidden: Tensor


def own_batches(
    model: SentenceTransformer, texts: Sequence[str], group: ProcessGroup
) -> Iterator[tuple[list[str], Features]]:
    """Yield this rank's batches, as texts and as features with the default prompt. Any ranks get the same."""
    ordered = sorted(texts, key=len)
    for start in range(group.rank * _BATCH, len(ordered), group.size * _BATCH):
        batch = ordered[start : start + _BATCH]
        with padded_inputs(model):
            features = tokenize(model, batch, resolve_prompt(model, None, None))
        yield batch, to_device(features, model.device)


def summed_over_ranks(parts: list[Tensor], group: ProcessGroup) -> list[Tensor]:
    return [torch.stack(each).sum(dim=0) for each in zip(*group.all_gather_object([part.cpu() for part in parts]))]


def measure(model: SentenceTransformer, texts: Sequence[str], group: ProcessGroup) -> Importance:
    """Score each unit by the squared gradient of the texts' unit vectors on a gate that fades the unit to its mean.

    No labels are needed: the vector is projected on a random direction, drawn from the text itself.
    """
    network = model.transformers_model
    readers = [part.dense for layer in network.encoder.layer for part in (layer.attention.output, layer.output)]
    norms = [module for module in network.modules() if isinstance(module, nn.LayerNorm)]
    head_size = network.encoder.layer[0].attention.self.attention_head_size
    sizes = [head_size, 1] * len(network.encoder.layer)
    means = _mean_inputs(model, readers, texts, group)
    gates: dict[Any, Tensor] = {}

    def gate(key: Any, values: Tensor, centre: Any = 0, size: int = 1) -> Tensor:
        if key not in gates:
            gates[key] = values.new_ones(len(values), 1, values.shape[-1] // size, requires_grad=True)
        return centre + (values - centre) * gates[key].repeat_interleave(size, dim=-1)

    def gate_input(centre: Tensor, size: int, reader: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return gate(reader, inputs[0], centre.to(inputs[0]), size)

    widths = [*(reader.in_features // size for reader, size in zip(readers, sizes)), network.config.hidden_size]
    sums = [torch.zeros(width, dtype=torch.float64) for width in widths]
    with ExitStack() as hooks, torch.enable_grad():
        for reader, mean, size in zip(readers, means, sizes):
            hooks.enter_context(reader.register_forward_pre_hook(partial(gate_input, mean, size)))
        for norm in norms:
            hooks.enter_context(norm.register_forward_hook(lambda _, __, output: gate("hidden", output)))
        for batch, features in own_batches(model, texts, group):
            gates.clear()
            vectors = F.normalize(model(features)["sentence_embedding"].float(), dim=1)
            seeded = (torch.Generator().manual_seed(item_id(text)) for text in batch)
            directions = torch.stack([torch.randn(vectors.shape[1], generator=each) for each in seeded]).to(vectors)
            gradients = torch.autograd.grad(vectors, [gates[key] for key in (*readers, "hidden")], directions)
            for total, gradient in zip(sums, gradients):
                total += gradient.cpu().double().square().sum(dim=(0, 1))
    *scores, hidden = summed_over_ranks(sums, group)
    return Importance(dict(zip(readers, scores)), dict(zip(readers, means)), hidden)


@torch.no_grad()
def _mean_inputs(
    model: SentenceTransformer, readers: list[nn.Linear], texts: Sequence[str], group: ProcessGroup
) -> list[Tensor]:
    sums = {reader: torch.zeros(reader.in_features, dtype=torch.float64) for reader in readers}
    tokens = torch.zeros((), dtype=torch.int64)

    def add(reader: Any, inputs: tuple[Tensor]) -> None:
        sums[reader] += inputs[0][real].float().sum(dim=0).cpu()

    with ExitStack() as hooks:
        for reader in readers:
            hooks.enter_context(reader.register_forward_pre_hook(add))
        for _, features in own_batches(model, texts, group):
            real = features["attention_mask"].bool()
            tokens += real.sum().cpu()
            model(features)
    tokens, *totals = summed_over_ranks([tokens, *sums.values()], group)
    return [total / tokens for total in totals]
