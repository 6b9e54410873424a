"""Comparing several models, and several settings of each, on the same queries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..corpus.options import VectorOptions
from ..corpus.vectors import check_sparse_options
from ..jobs.loading import kind_of_name, load_embedding_model
from ..jobs.model_kinds import SPARSE
from ..jobs.options import JobOptions, options_from
from ..utils.stored_format import StoredFormat
from .evaluation import score_model
from .metrics import MRR, NDCG, RECALL
from .retrieval_set import RetrievalSet
from .scorer import RetrievalScores
from .uncertainty import Estimate

EVALUATION_FORMAT = StoredFormat("evaluation", version=1)
_LEVEL_OF_CHANCE = 0.05

Setting = Mapping[str, Any]  # arguments of `evaluate_retrieval`


class Difference(NamedTuple):
    """How a row's nDCG@10 differs from that of an earlier row, by a paired t-test over the queries."""

    against: int  # that row's number, from 1
    change: float
    p_value: float

    @classmethod
    def between(cls, scores: RetrievalScores, other: RetrievalScores, against: int) -> Difference:
        change = Estimate.of(np.subtract(scores.by_query[NDCG], other.by_query[NDCG]))
        return cls(against, change.mean, change.p_value)

    @property
    def is_beyond_chance(self) -> bool:
        return self.p_value < _LEVEL_OF_CHANCE

    def __str__(self) -> str:
        verdict = "beyond chance" if self.is_beyond_chance else "may be chance"
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        return f"{self.change:+.4f} against {self.against}: {verdict} ({p_value})"


@dataclass(frozen=True)
class ComparedRow:
    """One model under one setting."""

    model: str
    setting: Setting
    scores: RetrievalScores
    difference: Difference | None  # None for the first row

    def as_json(self) -> dict[str, object]:
        difference = None
        if self.difference is not None:
            difference = {**self.difference._asdict(), "beyond_chance": self.difference.is_beyond_chance}
        return {
            "model": self.model,
            "setting": dict(self.setting),
            **self.scores.means(),
            "texts_per_second": self.scores.texts_a_second,
            "runtime": self.scores.runtime,
            "prompts": self.scores.prompts,
            "difference": difference,
        }


def list_settings(choices: Sequence[Setting]) -> list[Setting]:
    """Return the default, then each choice alone, and then all together if no two set the same argument."""
    together = {name: value for choice in choices for name, value in choice.items()}
    can_combine = len(choices) > 1 and len(together) == sum(map(len, choices))
    return [{}, *choices, together] if can_combine else [{}, *choices]


def compare_models(
    models: Sequence[str], retrieval_set: RetrievalSet, settings: Sequence[Setting], shared: Setting
) -> Iterator[ComparedRow]:
    """Yield a row for each model and setting. `shared` has the arguments of all rows.

    A model's first row is compared with the first model's, and its other rows with its own first.
    """
    all_arguments = [{**shared, **setting} for setting in settings]
    options = [(options_from(VectorOptions, each), options_from(JobOptions, each)) for each in all_arguments]
    prompts = {"query": shared.get("query_prompt"), "document": shared.get("document_prompt")}
    for name in models:  # a mistake is found before the long work
        if kind_of_name(name) == SPARSE:
            for vector_options, _ in options:
                check_sparse_options(vector_options)

    all_scores: list[RetrievalScores] = []
    for name in models:
        model = load_embedding_model(name, shared.get("trust_remote_code", False), device="cpu")
        own_first = len(all_scores)
        for setting, (vector_options, job_options) in zip(settings, options):
            scores = score_model(model, retrieval_set, prompts, vector_options, job_options)
            other = 0 if len(all_scores) == own_first else own_first
            difference = Difference.between(scores, all_scores[other], other + 1) if all_scores else None
            all_scores.append(scores)
            yield ComparedRow(name, setting, scores, difference)


def format_table(rows: Sequence[ComparedRow]) -> str:
    """Return the rows as a table, and below it the prompts that each model got."""
    cells = [["", "Model", "Setting", "nDCG@10", "Recall@100", "MRR@10", "Texts/s", "Change in nDCG@10"]]
    for number, row in enumerate(rows, start=1):
        means = row.scores.means()
        figures = [f"{means[metric]:.4f}" for metric in (NDCG, RECALL, MRR)]
        speed = f"{row.scores.texts_a_second:,.1f}"
        cells.append([str(number), row.model, _describe_setting(row), *figures, speed, str(row.difference or "")])
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    for model, prompts in {row.model: row.scores.prompts for row in rows}.items():
        described = [f"{role} prompt {text!r}" if text else f"no {role} prompt" for role, text in prompts.items()]
        lines.append(f"{model}: {'; '.join(described)}.")
    return "\n".join(lines)


def _describe_setting(row: ComparedRow) -> str:
    flags = []
    for name, value in row.setting.items():
        flag = f"--{name.replace('_', '-')}"
        flags.append(flag if value is True else f"{flag} {value}")
        if name == "runtime" and value != row.scores.runtime:
            flags.append(f"({row.scores.runtime})")
    return " ".join(flags) or "default"
