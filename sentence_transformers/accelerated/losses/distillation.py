"""Knowledge distillation: training a student to match a teacher's hidden states, embeddings and scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import extract_model_from_parallel
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer
from torch import Tensor, nn

from ..data.collate import features_of
from ..distributed.process_group import ProcessGroup
from ..modeling.autocast import at_least_fp32
from ..modeling.features import Features, is_flat, padded_rows, real_tokens, repadded, take, to_device
from ..modeling.optimize import ModelOptimizations, optimize
from ..utils.checks import checked_count, checked_number
from ..utils.compat import ForwardDecorator, untruncated_width
from ..utils.fingerprint import format1_vocabulary_digest, lasting_digest, stored_fingerprint
from ..utils.patching import override
from .base import GlobalMeanLoss

_PROBE = ["Ünïcode, CamelCase and 1,024 spaces  tell tokenizers apart.", "Short."]


def evenly_spaced(layers: int, among: int) -> list[int]:
    """Map `layers` student layers evenly onto `among` teacher layers. Both count from 1, and last maps to last."""
    return [math.ceil(layer * among / layers) for layer in range(1, layers + 1)]


class Teacher:
    """A frozen teacher. It is no torch module, so that nothing optimises, synchronises, shards or saves it."""

    def __init__(self, model: SentenceTransformer, student: SentenceTransformer) -> None:
        if not isinstance(model, SentenceTransformer) or not isinstance(student, SentenceTransformer):
            raise TypeError("The student and the teacher must be SentenceTransformer models.")
        if set(map(id, model.parameters())) & set(map(id, student.parameters())):
            raise ValueError("The student shares weights with the teacher. Make it with shrink or copy.deepcopy.")
        self.model = model.eval()
        self.shares_tokens = _tokenise_alike(model, student)
        self._student_side = _padding_side(student)
        self._optimized: tuple[torch.device, ModelOptimizations] | None = None

    def __deepcopy__(self, memo: Any) -> Teacher:
        return self

    @cached_property
    def digest(self) -> str:
        """The hash of the teacher's weights that a checkpoint stores."""
        return lasting_digest(self.model)

    @cached_property
    def fingerprint(self) -> str:
        return repr(stored_fingerprint(self.model))

    @torch.no_grad()
    def outputs(self, column: Features, hidden_states: bool) -> Features:
        device = next(value.device for value in column.values() if isinstance(value, Tensor))
        self.model.eval()
        if self._optimized is None or self._optimized[0] != device:
            self._optimized = device, optimize(self.model.to(device))
        if not self.shares_tokens:
            if getattr(column, "texts", None) is None:
                raise ValueError("A teacher with another tokenizer needs batches from fit() or smart_batching_collate.")
            column = to_device(self._tokenized(column), device)
        elif "attention_mask" in column or is_flat(column):
            column = self._in_own_layout(column)
        return outputs_of(self._optimized[1].for_inference(divide=True), dict(column), hidden_states)

    def _tokenized(self, column: Any) -> Features:
        """Tokenise the column's texts for the teacher, with the padding that a single process would give them."""
        texts, places = column.cut_from or (column.texts, None)
        features = features_of(self.model, texts, column.is_query, column.prompt)
        if places is None:
            return features
        if padded_rows(features):
            return take(features, places)
        return features_of(self.model, column.texts, column.is_query, column.prompt)

    def _in_own_layout(self, column: Features) -> Features:
        """Pad the student's tokens so that the teacher gives the same vectors as its own `encode`."""
        # Positions in a flat batch count from each text's start, as they do with padding on the right.
        side = "right" if getattr(self.model[0], "can_flatten_inputs", False) else _padding_side(self.model)
        if is_flat(column) or side != self._student_side:
            return repadded(column, self.model.tokenizer.pad_token_id, side)
        return column


def _padding_side(model: SentenceTransformer) -> str:
    return getattr(getattr(model, "tokenizer", None), "padding_side", "right")


def _tokenise_alike(teacher: SentenceTransformer, student: SentenceTransformer) -> bool:
    """Whether two models give the same tokens, apart from where they truncate a long text."""
    vocabulary = format1_vocabulary_digest(teacher)
    if vocabulary is None or vocabulary != format1_vocabulary_digest(student):
        return False
    models = teacher, student
    with ExitStack() as stack:
        if all(isinstance(each[0], Transformer) for each in models):
            shortest = min(each.max_seq_length for each in models)
            for each in models:
                stack.enter_context(override(each, "max_seq_length", shortest))
        return all(torch.equal(*(each.preprocess([text])["input_ids"] for each in models)) for text in _PROBE)


def outputs_of(model: SentenceTransformer, features: Features, hidden_states: bool) -> Features:
    if not hidden_states:
        return model(features)
    with override(extract_model_from_parallel(model)[0].model.config, "output_hidden_states", True):
        return model(features)


def depth_and_width(model: SentenceTransformer) -> tuple[int, int]:
    if not isinstance(model[0], Transformer):
        raise ValueError(f"A {type(model[0]).__name__} has no hidden states to match. Set hidden_weight=0.")
    return model[0].config.num_hidden_layers, model[0].config.hidden_size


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
        """Note the step, for `progressive_steps`. Outside `fit`, each call in training mode counts as a step."""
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
        group, columns, states = self.group, self.filled_columns(sentence_features), self._matched_states()
        names = list(self.weights) if states == len(self.layer_map) else ["hidden"]
        ours = [outputs_of(self.model, dict(column), bool(states)) for column in columns]
        theirs = [self.teacher.outputs(column, bool(states)) for column in columns]
        count = sum(len(output["sentence_embedding"]) for output in ours)
        counts, teachers = zip(*group.all_gather_object((count, self.teacher.fingerprint)))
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
                sums["scores"] = self._scores(vectors, targets, sum(counts[: group.rank]), group)
        parts = {name: each * (group.size / max(1, sum(counts))) for name, each in sums.items()}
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
        token_weights = (1 / lengths).repeat_interleave(lengths)  # each text counts once, however long it is
        layer_weights = [self.layer_growth**layer for layer in range(states)]
        total = token_weights.new_zeros(())
        for layer, (weight, depth, projection) in enumerate(zip(layer_weights, self.layer_map, self.projections)):
            found = ours["all_layer_embeddings"][layer][real]
            target = theirs["all_layer_embeddings"][depth][teachers_real]
            total = total + weight / sum(layer_weights) * _distance(projection, found, target, 2)
        return (total * token_weights).sum()

    def _scores(self, vectors: Tensor, targets: Tensor, first: int, group: ProcessGroup) -> Tensor:
        def log_probabilities(own: Tensor) -> Tensor:
            everyone = group.gather_rows(own := F.normalize(own, dim=1))
            places = torch.arange(len(everyone), device=own.device)
            itself = places == places[first : first + len(own), None]
            return (own @ everyone.T / self.score_temperature).masked_fill(itself, -1e9).log_softmax(dim=1)

        with torch.no_grad():
            taught = log_probabilities(targets)
        return F.kl_div(log_probabilities(vectors), taught, reduction="sum", log_target=True)

    def _task(self, columns: list[Features], outputs: list[Features], labels: Tensor | None) -> Tensor:
        """Compute the task loss, reusing the vectors of the columns that the student has just embedded."""
        assert self.task_loss is not None
        known = {id(column): output["sentence_embedding"] for column, output in zip(columns, outputs)}

        def forward(plain: Callable[..., Features], column: Features, **options: Any) -> Features:
            if id(column) in known:
                return {**column, "sentence_embedding": known[id(column)]}
            return plain(column, **options)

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
