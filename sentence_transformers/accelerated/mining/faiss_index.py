"""A FAISS index of the passages, for a search that is faster and may miss some."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.checks import require
from ..utils.io import flush, when_unused
from .search import Vectors
from .similarity import CUSTOM

_TRAINING_ROWS, _TRAINING_VALUES = 1 << 18, 1 << 28
_EXACT_INDEX = re.compile(r"Flat|HNSW\d*(,Flat)?")  # those that hold whole vectors, and so take any metric


@dataclass(frozen=True)
class Faiss:
    description: str  # for `index_factory`
    parameters: str  # for `ParameterSpace`

    def metric(self, similarity: str) -> str:
        """Name FAISS's metric for a model's similarity. Few indexes have Manhattan's, and Euclid's is the closest."""
        if similarity == CUSTOM:
            raise ValueError("FAISS cannot search by this model's own `similarity` method. Leave out the FAISS index.")
        if similarity == "manhattan" and _EXACT_INDEX.fullmatch(self.description):
            return "METRIC_L1"
        return "METRIC_INNER_PRODUCT" if similarity in ("cosine", "dot") else "METRIC_L2"

    def empty(self, width: int, similarity: str) -> Any:
        require("faiss", "faiss")
        import faiss

        try:
            index = faiss.index_factory(width, f"IDMap,{self.description}", getattr(faiss, self.metric(similarity)))
            self._tuned(index)
        except RuntimeError as error:
            given = f"{self.description!r} with {self.parameters!r}"
            raise ValueError(
                f"FAISS cannot make the index {given}. Try 'HNSW32' with 'efSearch=128'. {error}"
            ) from None
        return index

    def build(self, passages: Vectors, similarity: str, path: Path) -> None:
        import faiss

        if path.exists():
            return
        index = self.empty(passages.width, similarity)
        step = -(-passages.count // min(_TRAINING_ROWS, _TRAINING_VALUES // passages.width))
        if not index.is_trained:
            sample = passages.blocks(wanted=np.arange(1, passages.count + 1, step))
            ids, vectors = map(np.concatenate, zip(*sample))
            try:
                index.train(vectors[ids.argsort()])
            except RuntimeError as error:
                advice = "Name a smaller index, or none. The vectors are kept."
                raise ValueError(
                    f"FAISS cannot train {self.description!r} on {len(ids):,} passages. {advice}"
                ) from error
        for ids, vectors in passages.blocks():
            index.add_with_ids(vectors, ids)
        draft = path.with_suffix(".draft")
        with draft.open("wb") as file:  # FAISS cannot open every path on Windows
            faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]
        flush(draft)
        when_unused(os.replace, draft, path)

    def read(self, path: Path) -> Any:
        import faiss

        with path.open("rb") as file:
            return self._tuned(faiss.read_index(faiss.PyCallbackIOReader(file.read)))  # type: ignore[attr-defined]

    def _tuned(self, index: Any) -> Any:
        import faiss

        space: Any = faiss.ParameterSpace()
        space.set_index_parameters(index, self.parameters)
        return index
