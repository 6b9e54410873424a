"""What this package's losses share: the mean over all ranks' rows, and ids that tell equal texts apart from others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..digests import digest_tensors, item_id
from ..distributed.process_group import SINGLE_PROCESS, ProcessGroup, world_group
from ..modeling.features import Features, copy_to_device, is_flat, on_host
from ..utils.compat.upstream import ForwardDecorator


class GlobalMeanLoss(nn.Module):
    """A loss that is a mean over the rows of all ranks.

    Each rank returns its rows' part of that mean times the number of ranks. Averaging over the ranks, as DDP and
    `fit` do, then gives the one-process loss and gradient, however unevenly the rows are divided. A rank without rows
    calls the loss too, and takes part in every exchange.
    """

    model: SentenceTransformer
    gather_across_devices: bool
    parts: dict[str, Tensor]  # the terms of the last value, for logging
    fewest_texts = 2  # in a row

    def __init__(self, model: SentenceTransformer) -> None:
        super().__init__()
        self.model = model
        self.gather_across_devices = True
        self.parts = {}

    @property
    def group(self) -> ProcessGroup:
        """The ranks whose rows the mean is taken over."""
        return world_group() if self.gather_across_devices else SINGLE_PROCESS

    def filled_columns(self, sentence_features: Iterable[Features]) -> list[Features]:
        """Return the columns that hold a text, which are none on a rank without rows."""
        columns = [column for column in sentence_features if not _is_empty(column)]
        if 0 < len(columns) < self.fewest_texts:
            raise ValueError(f"{type(self).__name__} needs rows of [query, positive, ...], got one text a row.")
        return columns

    def total(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Return the sum of the loss's terms, and keep them for logging."""
        self.parts = {name: part.detach() for name, part in parts.items()}
        return torch.stack(list(parts.values())).sum()

    def take_figures(self) -> dict[str, Tensor]:
        """Return what training has measured since the last call, to be averaged over the ranks and logged."""
        return {}


def _is_empty(column: Features) -> bool:
    if not column:
        return True
    if "offsets" in column:  # static embeddings, whose texts may all be without tokens
        return False
    return "input_ids" in column and len(column["input_ids"]) == 0


def refuse_matryoshka(model: SentenceTransformer, message: str) -> None:
    """Raise the message if `MatryoshkaLoss` is calling the loss, and so has replaced the model's `forward`."""
    if isinstance(model.forward, ForwardDecorator):
        raise ValueError(message)


def text_ids(column: Features, vectors: Tensor) -> Tensor:
    """Return one int64 for each row, equal for equal texts on every rank.

    `fit` sends ids along with the features. Other collators keep only tokens, so there texts are the same when
    their tokens are; inputs without tokens are the same when their vectors are.
    """
    ids = getattr(column, "text_ids", None)
    if ids is None:
        rows = _token_rows(column)
        if rows is None or len(rows) != len(vectors):
            rows = list(vectors)
        ids = torch.tensor([item_id(digest_tensors([row])) for row in rows], dtype=torch.int64)
    return copy_to_device(ids, vectors.device)


def _token_rows(column: Features) -> list[Tensor] | None:
    """Return each text's tokens without padding, or None if tokens do not tell the inputs apart."""
    # Beside pixels or audio, the tokens are placeholders that are the same in every row.
    if "input_ids" not in column or column.get("modality", "text") not in ("text", "message"):
        return None
    if any(key.startswith(("pixel_values", "input_features", "input_values")) for key in column):
        return None
    tokens = on_host(column["input_ids"])
    if is_flat(column):
        boundaries = on_host(column["cu_seq_lens_q"])[1:-1]
        return list(tokens.flatten().tensor_split(boundaries.tolist()))
    if "offsets" in column:  # static embeddings
        boundaries = on_host(column["offsets"])[1:]
        return list(tokens.tensor_split(boundaries.tolist()))
    if "attention_mask" in column:
        masks = on_host(column["attention_mask"]).bool()
        return [row[mask] for row, mask in zip(tokens, masks)]
    return list(tokens)
