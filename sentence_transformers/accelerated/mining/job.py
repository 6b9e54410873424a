"""The stages of mining that the ranks divide: embedding, searching, and scoring with a teacher."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from sentence_transformers import CrossEncoder, SentenceTransformer

from ..corpus.job import encode_corpus, workers
from ..corpus.state import latest
from ..digests import digest_bytes, digest_items
from ..distributed import launcher
from ..distributed.process_group import ProcessGroup
from ..encoding.encoder import Runtime
from ..encoding.engines.pool import devices_for
from ..jobs.loading import default_prompt, describe_model
from ..jobs.progress import alone, progress
from ..storage.folder import Folder, Location
from .candidates import Results
from .faiss_index import Faiss
from .search import Search, Vectors
from .selection import Rules
from .similarity import Similarity
from .teacher import Rescoring, described, keep_own_scores
from .texts import Summary, Texts, shards_of

_FOLDERS = {"query": ("queries", "query-vectors"), "document": ("passages", "passage-vectors")}


def describe_models(model: SentenceTransformer, teacher: CrossEncoder | None, prompts: Mapping[str, str]) -> list[str]:
    shown = (f"{role} prompt {prompt!r}" if prompt else f"no {role} prompt" for role, prompt in prompts.items())
    lines = [f"Model: {describe_model(model)}; {Similarity(model).name} similarity; {'; '.join(shown)}."]
    return lines if teacher is None else [*lines, f"Teacher: {describe_model(teacher)}."]


@dataclass(frozen=True)
class Stages:
    model: SentenceTransformer
    teacher: CrossEncoder | None
    faiss: Faiss | None
    work: Path
    group: ProcessGroup
    accelerator: Accelerator | None
    devices: Sequence[str] | None
    runtime: Location
    batch_size: int | None
    show: bool

    def check_agreement(self, rules: Rules) -> None:
        """Check the teacher and the index before any work, and that all ranks have the same."""
        similarity = Similarity(self.model).name
        if self.faiss is not None:
            self.faiss.empty(self.model.get_embedding_dimension(), similarity)
        teacher = None if self.teacher is None else described(self.teacher)
        if len(set(self.group.all_gather_object((rules, teacher, self.faiss, similarity)))) > 1:
            raise ValueError("The ranks have different teachers or options.")

    def _recorded(self, role: str) -> dict[str, Any]:
        """Return the options of the vectors that the output has already."""
        state = latest(Folder(self.work / _FOLDERS[role][1]))
        return {} if state is None else state.record.options

    def prompts(self, query_prompt: str | None, corpus_prompt: str | None, overwrite: bool) -> dict[str, str]:
        """Choose each role's prompt: the given one, that of an existing output, or the model's."""
        chosen = {}
        for role, prompt in {"query": query_prompt, "document": corpus_prompt}.items():
            if prompt is None and not overwrite:
                prompt = self._recorded(role).get("prompt")
            chosen[role] = default_prompt(self.model, role) if prompt is None else prompt
        return chosen

    @property
    def _sized(self) -> dict[str, Any]:
        return {} if self.batch_size is None else {"batch_size": self.batch_size}

    def candidates(
        self, summary: Summary, texts: Texts, prompts: Mapping[str, str], depths: np.ndarray, overwrite: bool
    ) -> Results:
        """Run the stages, and return each query's scored candidates."""
        with workers(self.model, None, self.devices, self.runtime, self.accelerator) as pool:
            queries, passages = (self._embed(role, prompts[role], pool, overwrite) for role in _FOLDERS)
        depth = str(depths[0]) if (depths == depths[0]).all() else digest_bytes(depths.data)
        searched = [summary.digest, queries.tag, passages.tag, depth, Similarity(self.model).name, repr(self.faiss)]
        found = Results(self.work / f"found-{digest_items(searched)}")
        self._search(summary, texts, queries, passages, depths, found)
        if self.teacher is None:
            return found
        scored = Results(self.work / f"scored-{digest_items([*searched, described(self.teacher)])}")
        alone(self.group, partial(keep_own_scores, self.teacher, scored, summary.queries, texts))
        mine, missing = scored.share(summary.queries, self.group)
        with (
            progress(self.group, self.show, "Scoring", missing, "query") as advance,
            closing(found.of_queries(mine)) as rows,
        ):
            Rescoring(self.teacher, self.devices, self.accelerator, self._sized).run(rows, texts, scored, advance)
        return scored

    def _embed(self, role: str, prompt: str, pool: Any, overwrite: bool) -> Vectors:
        table, name = _FOLDERS[role]
        options: dict[str, Any] = {"prompt": prompt, "encode_as": role, "pool": pool, "accelerator": self.accelerator}
        options |= {"allow_removal": True, "show_progress_bar": self.show, **self._sized}
        shards = self.group.broadcast_object(lambda: shards_of(self.work, table))
        embed = partial(encode_corpus, self.model, shards, self.work / name, "id", **options)
        normalize = Similarity(self.model).ignores_length
        was_normalized = self.group.broadcast_object(lambda: self._recorded(role).get("normalize_embeddings"))
        if was_normalized == (not normalize) and not overwrite:  # format 1 scaled every model's vectors to length 1
            embed(normalize_embeddings=was_normalized)  # which refuses another model
            overwrite = True
        embed(normalize_embeddings=normalize, overwrite=overwrite)
        return Vectors(self.work / name)

    def _search(
        self, summary: Summary, texts: Texts, queries: Vectors, passages: Vectors, depths: np.ndarray, found: Results
    ) -> None:
        similarity = Similarity(self.model)
        mine, missing = found.share(summary.queries, self.group)
        index = None
        if self.faiss is not None and missing:
            made_of = [summary.digest, passages.tag, self.faiss.description, self.faiss.metric(similarity.name)]
            path = self.work / f"{digest_items(made_of)}.faiss"
            alone(self.group, partial(self.faiss.build, passages, similarity.name, path))
            index = self.faiss.read(path)
        if self.accelerator is None:
            own = devices_for(self.devices, Runtime(self.runtime))
        else:
            own = [str(launcher.device_of(self.accelerator))]
        distinct = list(dict.fromkeys(map(torch.device, own)))
        with progress(self.group, self.show, "Searching", missing, "query", brief=True) as advance:
            Search(similarity, queries, passages, depths, index, distinct).run(mine, texts, found, advance)
