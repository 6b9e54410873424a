"""Knowledge distillation: training a student to match a teacher's hidden states, embeddings and scores."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer
from torch import Tensor, nn

from ..distributed.process_group import ProcessGroup
from ..modeling.autocast import at_least_fp32
from ..modeling.features import Features, real_tokens
from ..utils.checks import checked_count, checked_number
from ..utils.compat.upstream import untruncated_width
from ..utils.patching import override
from .base import GlobalMeanLoss, refuse_matryoshka
from .teacher import Teacher, run_forward


class _RankSummary(NamedTuple):
    """What each rank tells the others about its batch."""

    text_count: int
    teacher_fingerprint: str


class LayerwiseDistillationLoss(GlobalMeanLoss):
    """Distils a teacher's hidden states, embeddings and scores into a student.

    The loss is a mean over all texts; a row may hold one or several. Distances are relative to the teacher's norm.

    Args:
        student: The model to train.
        teacher: The model to imitate. It runs in eval mode without gradient, and is no part of this module's state.
        hidden_weight: The weight of the hidden states' squared distance, on real tokens. 0 allows different tokenizers.
        layer_growth: Each layer counts this many times as much as the one below. The weights add up to 1.
        embedding_weight: The weight of the distance between the final vectors.
        embedding_distance: "l2" (squared) or "l1".
        score_weight: The weight of the KL divergence of each text's softened scores against the batch's other texts.
        score_temperature: What those cosine similarities are divided by.
        progressive_steps: Match only the embedding layer at first, and one more layer after each so many steps. The
            other terms join with the last layer.
        task_loss: A loss on the student, which gets the same rows and labels.
        task_weight: The weight of `task_loss`.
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
        self.weights = _keep_nonzero_weights(
            hidden=hidden_weight,
            embedding=embedding_weight,
            scores=score_weight,
            task=0 if task_loss is None else task_weight,
        )
        self.layer_growth = checked_number("layer_growth", layer_growth)
        self.score_temperature = checked_number("score_temperature", score_temperature)
        self.progressive_steps = checked_count("progressive_steps", progressive_steps, least=0)
        self.embedding_distance = embedding_distance
        self.task_loss = task_loss
        self.teacher = Teacher(teacher, student)
        if embedding_distance not in ("l1", "l2"):
            raise ValueError(f"embedding_distance must be 'l1' or 'l2', got {embedding_distance!r}.")
        if not self.weights or (progressive_steps and not hidden_weight):
            raise ValueError("Nothing to learn: the weights are all 0, or progressive_steps has no hidden_weight.")

        self.layer_map: list[int] = []  # for each of the student's hidden states, the teacher's
        self.projections = nn.ModuleList()
        if hidden_weight:
            self._match_layers(student, teacher)
        self.output_projection: nn.Module = nn.Identity()
        if embedding_weight:
            student_width = untruncated_width(student)
            self.output_projection = _make_projection(student_width, untruncated_width(teacher), student.device)
        self._step: int | None = None
        self._calls = 0

    def _match_layers(self, student: SentenceTransformer, teacher: SentenceTransformer) -> None:
        if not self.teacher.shares_tokens:
            raise ValueError("The tokenizers differ, so hidden states cannot be matched. Set hidden_weight=0.")
        student_depth, student_width = _depth_and_width(student)
        teacher_depth, teacher_width = _depth_and_width(teacher)
        self.layer_map = [0, *_space_evenly(student_depth, teacher_depth)]
        for _ in self.layer_map:
            self.projections.append(_make_projection(student_width, teacher_width, student.device))

    def begin_step(self, steps_done: int) -> None:
        """Note the step, for `progressive_steps`. Outside `fit`, each call in training mode counts as a step."""
        self._step = steps_done

    @property
    def steps_before_all_terms(self) -> int:
        """The number of steps for which `progressive_steps` leaves out some terms."""
        return self.progressive_steps * (len(self.layer_map) - 1)

    def _count_matched_states(self) -> int:
        """Return how many of the student's hidden states this call matches, and count the call."""
        if not (self.progressive_steps and self.training):
            return len(self.layer_map)
        step = self._calls if self._step is None else self._step
        self._calls += 1
        return min(len(self.layer_map), 1 + step // self.progressive_steps)

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        refuse_matryoshka(
            self.model, "LayerwiseDistillationLoss cannot go under MatryoshkaLoss. Pass that as task_loss."
        )
        group = self.group
        columns = self.filled_columns(sentence_features)
        state_count = self._count_matched_states()
        active_terms = list(self.weights) if state_count == len(self.layer_map) else ["hidden"]

        student_outputs = [run_forward(self.model, dict(column), state_count > 0) for column in columns]
        teacher_outputs = [self.teacher.outputs(column, state_count > 0) for column in columns]
        student_vectors = self._join_vectors(self.model, student_outputs)
        teacher_vectors = self._join_vectors(self.teacher.model, teacher_outputs)
        text_counts = self._exchange_text_counts(len(student_vectors), group)

        sums = {}
        with torch.autocast(student_vectors.device.type, enabled=False):
            if "hidden" in active_terms:
                sums["hidden"] = _zero_with_gradient(student_vectors)
                for column, student, teacher in zip(columns, student_outputs, teacher_outputs):
                    sums["hidden"] = sums["hidden"] + self._hidden_term(column, student, teacher, state_count)
            if "embedding" in active_terms:
                sums["embedding"] = self._embedding_term(student_vectors, teacher_vectors)
            if "scores" in active_terms:
                first_text = sum(text_counts[: group.rank])
                sums["scores"] = self._score_term(student_vectors, teacher_vectors, first_text, group)
        rank_weight = group.size / max(1, sum(text_counts))
        terms = {name: value * rank_weight for name, value in sums.items()}
        if "task" in active_terms:
            terms["task"] = self._task_term(columns, student_outputs, labels)
        return self.total({name: term * self.weights[name] for name, term in terms.items()})

    def _join_vectors(self, model: SentenceTransformer, outputs: list[Features]) -> Tensor:
        if outputs:
            return at_least_fp32(torch.cat([output["sentence_embedding"] for output in outputs]))
        return torch.zeros(0, untruncated_width(model), device=self.model.device)

    def _exchange_text_counts(self, own_count: int, group: ProcessGroup) -> list[int]:
        """Return each rank's number of texts. The same exchange checks that all ranks have the same teacher."""
        summaries = group.all_gather_object(_RankSummary(own_count, self.teacher.fingerprint))
        if len({summary.teacher_fingerprint for summary in summaries}) > 1:
            raise ValueError("The ranks gave LayerwiseDistillationLoss different teachers.")
        return [summary.text_count for summary in summaries]

    def _hidden_term(self, column: Features, student: Features, teacher: Features, state_count: int) -> Tensor:
        """Sum over a column's texts the distance of their hidden states, averaged over tokens and layers."""
        student_tokens, lengths = real_tokens(column)
        teacher_tokens, _ = real_tokens(teacher)  # the same tokens, perhaps laid out differently
        token_weights = (1 / lengths).repeat_interleave(lengths)  # each text counts once, however long it is
        layer_weights = [self.layer_growth**layer for layer in range(state_count)]
        token_losses = token_weights.new_zeros(())
        for layer, layer_weight in enumerate(layer_weights):
            student_states = student["all_layer_embeddings"][layer][student_tokens]
            teacher_states = teacher["all_layer_embeddings"][self.layer_map[layer]][teacher_tokens]
            projected = _project(self.projections[layer], student_states)
            distances = _relative_distance(projected, teacher_states, power=2)
            token_losses = token_losses + layer_weight / sum(layer_weights) * distances
        return (token_losses * token_weights).sum()

    def _embedding_term(self, student_vectors: Tensor, teacher_vectors: Tensor) -> Tensor:
        """Sum over this rank's texts the distance of their final vectors."""
        if len(student_vectors) == 0:
            return _zero_with_gradient(student_vectors)
        power = 1 if self.embedding_distance == "l1" else 2
        projected = _project(self.output_projection, student_vectors)
        return _relative_distance(projected, teacher_vectors, power).sum()

    def _score_term(
        self, student_vectors: Tensor, teacher_vectors: Tensor, first_text: int, group: ProcessGroup
    ) -> Tensor:
        """Sum over this rank's texts the KL divergence of their scores against all other texts of the global batch."""

        def log_probabilities(vectors: Tensor) -> Tensor:
            own_vectors = F.normalize(vectors, dim=1)
            all_vectors = group.gather_rows(own_vectors)
            logits = own_vectors @ all_vectors.T / self.score_temperature
            places = torch.arange(len(all_vectors), device=vectors.device)
            own_places = places[first_text : first_text + len(own_vectors)]
            is_itself = own_places[:, None] == places
            return logits.masked_fill(is_itself, -1e9).log_softmax(dim=1)

        with torch.no_grad():
            target = log_probabilities(teacher_vectors)
        return F.kl_div(log_probabilities(student_vectors), target, reduction="sum", log_target=True)

    def _task_term(self, columns: list[Features], outputs: list[Features], labels: Tensor | None) -> Tensor:
        """Compute the task loss, reusing the vectors of the columns that the student has just embedded."""
        assert self.task_loss is not None
        known_vectors = {id(column): output["sentence_embedding"] for column, output in zip(columns, outputs)}
        unmodified_forward = self.model.forward

        def reusing_forward(column: Features, **options: Any) -> Features:
            if id(column) in known_vectors:
                return {**column, "sentence_embedding": known_vectors[id(column)]}
            return unmodified_forward(column, **options)

        can_reuse = isinstance(self.task_loss, GlobalMeanLoss) and self.gather_across_devices
        with override(self.model, "forward", reusing_forward if can_reuse else unmodified_forward):
            value = self.task_loss(columns, labels)
        if isinstance(value, dict):
            return torch.stack(list(value.values())).sum()
        return value

    def get_config_dict(self) -> dict[str, object]:
        names = ("weights", "layer_map", "layer_growth", "embedding_distance", "score_temperature", "progressive_steps")
        return {name: getattr(self, name) for name in names}


def _keep_nonzero_weights(**weights: float) -> dict[str, float]:
    for name, weight in weights.items():
        checked_number(f"The {name} weight", weight, may_be_zero=True)
    return {name: weight for name, weight in weights.items() if weight}


def _depth_and_width(model: SentenceTransformer) -> tuple[int, int]:
    if not isinstance(model[0], Transformer):
        raise ValueError(f"A {type(model[0]).__name__} has no hidden states to match. Set hidden_weight=0.")
    return model[0].config.num_hidden_layers, model[0].config.hidden_size


def _space_evenly(student_depth: int, teacher_depth: int) -> list[int]:
    """Map the student's layers evenly onto the teacher's. Both count from 1, and last maps to last."""
    return [math.ceil(layer * teacher_depth / student_depth) for layer in range(1, student_depth + 1)]


def _make_projection(student_width: int, teacher_width: int, device: torch.device) -> nn.Module:
    if student_width == teacher_width:
        return nn.Identity()
    return nn.Linear(student_width, teacher_width, device=device)


def _project(projection: nn.Module, vectors: Tensor) -> Tensor:
    weight = getattr(projection, "weight", None)
    if weight is not None:
        vectors = vectors.to(weight.dtype)
    return at_least_fp32(projection(vectors))


def _relative_distance(found: Tensor, target: Tensor, power: int) -> Tensor:
    """Return sum(|found - target| ** power) / sum(|target| ** power) for each vector."""
    target = at_least_fp32(target)
    error = (found - target).abs().pow(power).sum(dim=-1)
    norm = target.abs().pow(power).sum(dim=-1)
    return error / norm.clamp(min=1e-12)


def _zero_with_gradient(like: Tensor) -> Tensor:
    """Return the term of a rank without rows, on which `backward` can be called."""
    return like.new_zeros((), requires_grad=True)
