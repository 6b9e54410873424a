"""Teaching a model another's hidden states and vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..collectives import Team
from ..features import Features, real_tokens
from ..overrides import override
from ..planning import evenly_spaced
from ..upstream import ForwardDecorator, untruncated_width
from .global_mean import GlobalMeanLoss, at_least_fp32, checked_count, checked_number
from .teacher import Teacher, depth_and_width, outputs_of


class LayerwiseDistillationLoss(GlobalMeanLoss):
    """A mean over all texts of a batch; a row may hold one or several. Distances are relative to the teacher's norm.

    Args:
        student: The model to train.
        teacher: It runs in eval mode and without gradient, and is no part of this module's parameters or state.
        hidden_weight: Of the hidden states' squared distance, on real tokens. 0 allows different tokenizers.
        layer_growth: Each layer counts this many times as much as the one below. The weights add up to 1.
        embedding_weight: Of the distance between the final vectors.
        embedding_distance: "l2" (squared) or "l1".
        score_weight: Of the KL divergence between the softened scores of each text against the batch's other texts.
        score_temperature: What those cosine similarities are divided by.
        progressive_steps: Match only the embedding layer at first, and one more layer after each so many steps. The
            other terms join with the last layer.
        task_loss: A loss on the student, which gets the same rows and labels.
        task_weight: Its weight.
    """

    fewest_texts = 1

    def __init__(
        self,
        student: SentenceTransformer,
        teacher: SentenceTransformer,
        *,
        hidden_weight: float = 1.0,
        layer_growth: float = 1.0,
        embedding_weight: float = 1.0,
        embedding_distance: str = "l2",
        score_weight: float = 0.0,
        score_temperature: float = 0.1,
        progressive_steps: int = 0,
        task_loss: nn.Module | None = None,
        task_weight: float = 1.0,
    ) -> None:
        super().__init__(student)
        given = {"hidden": hidden_weight, "embedding": embedding_weight, "scores": score_weight}
        given["task"] = 0 if task_loss is None else task_weight
        self.weights = {name: w for name, w in given.items() if checked_number(f"The {name} weight", w, True)}
        self.layer_growth = checked_number("layer_growth", layer_growth)
        self.score_temperature = checked_number("score_temperature", score_temperature)
        self.progressive_steps = checked_count("progressive_steps", progressive_steps, least=0)
        self.embedding_distance, self.task_loss, self.teacher = embedding_distance, task_loss, Teacher(teacher, student)
        if embedding_distance not in ("l1", "l2"):
            raise ValueError(f"embedding_distance must be 'l1' or 'l2', got {embedding_distance!r}.")
        if not self.weights or (progressive_steps and not hidden_weight):
            raise ValueError("Nothing to learn: the weights are all 0, or progressive_steps has no hidden_weight.")
        self.layer_map: list[int] = []  # for each of the student's hidden states, the teacher's
        self.projections = nn.ModuleList()
        if hidden_weight:
            if not self.teacher.shares_tokens:
                raise ValueError("The tokenizers differ, so hidden states cannot be matched. Set hidden_weight=0.")
            (depth, width), (full_depth, full_width) = depth_and_width(student), depth_and_width(teacher)
            self.layer_map = [0, *evenly_spaced(depth, full_depth)]
            self.projections.extend(_projection(width, full_width, student) for _ in self.layer_map)
        narrow, wide = map(untruncated_width, (student, teacher) if embedding_weight else (student, student))
        self.output_projection = _projection(narrow, wide, student)
        self._step: int | None = None
        self._calls = 0

    def begin_step(self, steps_done: int) -> None:
        """`fit` calls this. In other loops, each call of the loss in training mode counts as a step."""
        self._step = steps_done

    @property
    def steps_before_all_terms(self) -> int:
        return self.progressive_steps * (len(self.layer_map) - 1)

    def _matched_states(self) -> int:
        if not (self.progressive_steps and self.training):
            return len(self.layer_map)
        step, self._calls = self._calls if self._step is None else self._step, self._calls + 1
        return min(len(self.layer_map), 1 + step // self.progressive_steps)

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        if isinstance(self.model.forward, ForwardDecorator):
            raise ValueError("LayerwiseDistillationLoss cannot go under MatryoshkaLoss. Pass that as task_loss.")
        team, columns, states = self.team, self.filled_columns(sentence_features), self._matched_states()
        names = list(self.weights) if states == len(self.layer_map) else ["hidden"]
        ours = [outputs_of(self.model, dict(column), bool(states)) for column in columns]
        theirs = [self.teacher.outputs(column, bool(states)) for column in columns]
        count = sum(len(output["sentence_embedding"]) for output in ours)
        counts, teachers = zip(*team.all_gather((count, self.teacher.fingerprint)))
        if len(set(teachers)) > 1:
            raise ValueError("The ranks gave LayerwiseDistillationLoss different teachers.")
        vectors, targets = self._joined(self.model, ours), self._joined(self.teacher.model, theirs)
        zero = vectors.new_zeros((), requires_grad=True)  # for a rank without rows
        sums = {}
        with torch.autocast(vectors.device.type, enabled=False):
            if "hidden" in names:
                sums["hidden"] = sum(map(partial(self._hidden, states), columns, ours, theirs), zero)
            if "embedding" in names:
                power = 1 if self.embedding_distance == "l1" else 2
                sums["embedding"] = _distance(self.output_projection, vectors, targets, power).sum() if count else zero
            if "scores" in names:
                sums["scores"] = self._scores(vectors, targets, sum(counts[: team.rank]), team)
        parts = {name: each * (team.size / max(1, sum(counts))) for name, each in sums.items()}
        if "task" in names:
            parts["task"] = self._task(columns, ours, labels)
        return self.total({name: part * self.weights[name] for name, part in parts.items()})

    def _joined(self, model: SentenceTransformer, outputs: list[Features]) -> Tensor:
        if outputs:
            return at_least_fp32(torch.cat([output["sentence_embedding"] for output in outputs]))
        return torch.zeros(0, untruncated_width(model), device=self.model.device)

    def _hidden(self, states: int, column: Features, ours: Features, theirs: Features) -> Tensor:
        real, lengths = real_tokens(column)
        teachers_real, _ = real_tokens(theirs)  # the same tokens, perhaps laid out differently
        shares = (1 / lengths).repeat_interleave(lengths)  # each text counts once, however long it is
        odds = [self.layer_growth**layer for layer in range(states)]
        total = shares.new_zeros(())
        for layer, (odd, depth, projection) in enumerate(zip(odds, self.layer_map, self.projections)):
            found = ours["all_layer_embeddings"][layer][real]
            target = theirs["all_layer_embeddings"][depth][teachers_real]
            total = total + odd / sum(odds) * _distance(projection, found, target, 2)
        return (total * shares).sum()

    def _scores(self, vectors: Tensor, targets: Tensor, first: int, team: Team) -> Tensor:
        def log_odds(own: Tensor) -> Tensor:
            everyone = team.gather_rows(own := F.normalize(own, dim=1))
            itself = (
                torch.arange(len(everyone), device=own.device)
                == first + torch.arange(len(own), device=own.device)[:, None]
            )
            return (own @ everyone.T / self.score_temperature).masked_fill(itself, -1e9).log_softmax(dim=1)

        with torch.no_grad():
            taught = log_odds(targets)
        return F.kl_div(log_odds(vectors), taught, reduction="sum", log_target=True)

    def _task(self, columns: list[Features], outputs: list[Features], labels: Tensor | None) -> Tensor:
        """The columns that the student has just embedded are not embedded again."""
        assert self.task_loss is not None
        known = {id(column): output["sentence_embedding"] for column, output in zip(columns, outputs)}

        def forward(plain: Callable[..., Features], column: Features, **options: Any) -> Features:
            return (
                {**column, "sentence_embedding": known[id(column)]} if id(column) in known else plain(column, **options)
            )

        reusable = isinstance(self.task_loss, GlobalMeanLoss) and self.gather_across_devices
        with override(self.model, "forward", partial(forward, self.model.forward) if reusable else self.model.forward):
            value = self.task_loss(columns, labels)
        return torch.stack(list(value.values())).sum() if isinstance(value, dict) else value

    def get_config_dict(self) -> dict[str, Any]:
        names = ("weights", "layer_map", "layer_growth", "embedding_distance", "score_temperature", "progressive_steps")
        return {name: getattr(self, name) for name in names}


def _projection(narrow: int, wide: int, like: SentenceTransformer) -> nn.Module:
    return nn.Identity() if narrow == wide else nn.Linear(narrow, wide, device=like.device)


def _distance(projection: nn.Module, found: Tensor, target: Tensor, power: int) -> Tensor:
    weight = getattr(projection, "weight", found)
    found, target = at_least_fp32(projection(found.to(weight.dtype))), at_least_fp32(target)
    return (found - target).abs().pow(power).sum(dim=-1) / target.abs().pow(power).sum(dim=-1).clamp(min=1e-12)
