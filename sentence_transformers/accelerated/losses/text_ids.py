"""Telling which texts of a batch are the same, from their features."""

from __future__ import annotations

import torch
from torch import Tensor

from ..modeling.features import Features, is_flat
from ..utils.hashing import digest_tensors, item_id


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
    return ids.to(vectors.device)


def _token_rows(column: Features) -> list[Tensor] | None:
    # Beside pixels or audio, the tokens are placeholders that are the same in every row.
    if "input_ids" not in column or column.get("modality", "text") not in ("text", "message"):
        return None
    if any(key.startswith(("pixel_values", "input_features", "input_values")) for key in column):
        return None
    tokens = column["input_ids"].cpu()
    if is_flat(column):
        return list(tokens.flatten().tensor_split(column["cu_seq_lens_q"][1:-1].tolist()))
    if "offsets" in column:  # static embeddings
        return list(tokens.tensor_split(column["offsets"][1:].tolist()))
    if "attention_mask" in column:
        return [row[real] for row, real in zip(tokens, column["attention_mask"].cpu().bool())]
    return list(tokens)
