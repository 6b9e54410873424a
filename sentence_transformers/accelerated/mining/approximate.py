"""A FAISS index of the passages, for a search that is faster and may miss some."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.checks import require
from ..utils.io import flush
from .search import Vectors

_TRAINING_ROWS = 1 << 18


@dataclass(frozen=True)
class Faiss:
    description: str  # for `index_factory`
    parameters: str  # for `ParameterSpace`

    def empty(self, width: int) -> Any:
        require("faiss", "faiss")
        import faiss

        try:
            index = faiss.index_factory(width, f"IDMap,{self.description}", faiss.METRIC_INNER_PRODUCT)
            self._tuned(index)
        except RuntimeError as error:
            given = f"{self.description!r} with {self.parameters!r}"
            raise ValueError(
                f"FAISS cannot make the index {given}. Try 'HNSW32' with 'efSearch=128'. {error}"
            ) from None
        return index

    def build(self, passages: Vectors, path: Path) -> None:
        import faiss

        if path.exists():
            return
        index, step = self.empty(passages.width), -(-passages.count // _TRAINING_ROWS)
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
        faiss.write_index(index, str(draft := path.with_suffix(".draft")))
        flush(draft)
        os.replace(draft, path)

    def read(self, path: Path) -> Any:
        import faiss

        return self._tuned(faiss.read_index(str(path)))

    def _tuned(self, index: Any) -> Any:
        import faiss

        space: Any = faiss.ParameterSpace()
        space.set_index_parameters(index, self.parameters)
        return index
