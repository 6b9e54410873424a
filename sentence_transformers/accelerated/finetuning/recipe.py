"""The settings of `st-accelerated train`, and the call of `fit` that they stand for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from sentence_transformers import CrossEncoder
from torch import nn
from transformers import PreTrainedModel

from ..distributed.process_group import world_group
from ..jobs.loading import default_prompt
from ..losses import GatheredInBatchNegativesLoss, InBatchPlusHardNegativesLoss
from ..mining import mine_negatives
from ..mining.similarity import CUSTOM, Similarity
from ..utils.checks import checked_count, checked_number, checked_real
from ..utils.patching import override
from .similarity_loss import OwnSimilarityLoss

_MEASURED_ROWS = 64


@dataclass(frozen=True)
class Recipe:
    epochs: float = 1
    batch_size: int = 32  # of all processes together
    learning_rate: float = 5e-5
    temperature: float = 0.05
    num_negatives: int = 1  # mined for each query
    negatives_per_row: int = 1  # drawn from those at each use
    relative_margin: float | None = 0.05
    false_negative_margin: float | None = None
    teacher_weight: float = 1.0
    teacher_temperature: float = 1.0
    hard_term: bool = True
    symmetric: bool = True
    dropout: bool = False
    mini_batch_size: int | None = None
    seed: int = 0
    embedding_learning_rate: float | None = None  # of a transformer's token embeddings; None chooses by the steps

    def __post_init__(self) -> None:
        for name in ("epochs", "learning_rate", "temperature", "teacher_temperature"):
            checked_number(name, getattr(self, name))
        for name, least in {"batch_size": 1, "num_negatives": 0, "negatives_per_row": 1, "seed": 0}.items():
            checked_count(name, getattr(self, name), least)
        checked_count("mini_batch_size", 1 if self.mini_batch_size is None else self.mini_batch_size)
        checked_number("teacher_weight", self.teacher_weight, may_be_zero=True)
        if self.embedding_learning_rate is not None:
            checked_number("embedding_learning_rate", self.embedding_learning_rate, may_be_zero=True)
        checked_real("relative_margin", self.relative_margin)
        checked_real("false_negative_margin", self.false_negative_margin)

    def check(self, model: Any) -> None:
        """Refuse a model that the recipe cannot train, before anything is scored or mined."""
        if Similarity(model).name == CUSTOM:
            raise ValueError(
                f"{type(model).__name__} has a `similarity` method of its own, which this recipe's loss cannot train. "
                "Use mine_negatives, and fit with a loss that takes it, such as "
                "MultipleNegativesRankingLoss(model, similarity_fct=model.similarity)."
            )
        self.learning_rates(model, steps=1)

    @staticmethod
    def prepared(teacher: CrossEncoder, max_seq_length: int | None) -> CrossEncoder:
        """Make the teacher give logits, for no more of a pair than the student reads."""
        teacher.activation_fn = nn.Identity()
        teacher.max_seq_length = min(teacher.max_seq_length, 2 * (max_seq_length or math.inf))
        return teacher

    def mine(self, model: Any, rows: Any, teacher: CrossEncoder | None, corpus: Any = None, **options: Any) -> Any:
        if not self.num_negatives:
            return rows
        # A teacher's scores are learnt, so its candidates need no filter, and each of them costs a forward pass.
        rules: dict[str, Any] = {"relative_margin": self.relative_margin} if teacher is None else {}
        return mine_negatives(model, rows, corpus, self.num_negatives, teacher, keep_negatives=True, **rules, **options)

    def loss(self, model: Any, has_teacher: bool, typical_length: float | None = None) -> nn.Module:
        """Return a loss on cosines, or, given the typical length of the model's vectors, on its own similarity."""
        options: dict[str, Any] = {"include_hard_negatives": True, "false_negative_margin": self.false_negative_margin}
        options |= {
            "temperature": self.temperature,
            "mini_batch_size": self.mini_batch_size,
            "symmetric": self.symmetric,
        }
        hard_term = self.hard_term
        if has_teacher and self.teacher_weight:
            options |= {"teacher_weight": self.teacher_weight, "teacher_temperature": self.teacher_temperature}
            hard_term = True
        if typical_length is not None:
            return OwnSimilarityLoss(model, typical_length, hard_term, **options)
        return (InBatchPlusHardNegativesLoss if hard_term else GatheredInBatchNegativesLoss)(model, **options)

    def steps(self, rows: int) -> int:
        return math.ceil(self.epochs * math.ceil(rows / self.batch_size))

    def learning_rates(self, model: nn.Module, steps: int) -> dict[str, float]:
        """Return the `learning_rates` of `fit` that give the token embeddings a rate of their own."""
        rate = self.embedding_learning_rate
        if rate is None:
            # A short run meets a token in few steps, so its row hardly moves at the rate of the other weights. Adam's
            # noise adds up as the root of the steps, and the limit keeps that sum the same in a long run.
            rate = max(self.learning_rate, min(20 * self.learning_rate, 6e-3 / math.sqrt(max(1, steps))))
        if rate == self.learning_rate:
            return {}
        tables = {id(each) for module in model.modules() for each in _token_embeddings(module)}
        if not tables and self.embedding_learning_rate is not None:
            raise ValueError(
                "--embedding-learning-rate is for a transformer's token embeddings, and none were found in this model. "
                "Set the rate of all its weights with --learning-rate."
            )
        names = (name for name, each in model.named_parameters() if id(each) in tables and each.requires_grad)
        return {"." + ".".join(name.split(".")[-2:]): rate for name in names}

    def fit(
        self,
        model: Any,
        rows: Any,
        has_teacher: bool,
        accelerator: Accelerator,
        prompts: Mapping[str, str] | None = None,
        by_cosine: bool = False,
        **options: Any,
    ) -> None:
        """Train on the model's own similarity, and save the prompts as its `query` and `document` prompts."""
        steps = self.steps(len(rows))
        prompts = prompts or {role: default_prompt(model, role) for role in ("query", "document")}
        options |= {f"{role}_prompt": prompt for role, prompt in prompts.items()}
        by_cosine = by_cosine or Similarity(model).ignores_length
        loss = self.loss(model, has_teacher, None if by_cosine else _typical_length(model, rows, prompts))
        torch.manual_seed(self.seed)
        with override(accelerator.dataloader_config, "split_batches", True), self._dropout(model):
            model.fit(
                {"pairs": (rows, loss)},
                epochs=self.epochs,
                batch_size=self.batch_size,
                optimizer_params={"lr": self.learning_rate},
                learning_rates=self.learning_rates(model, steps),
                warmup_steps=steps // 10,
                negatives_per_row=self.negatives_per_row,
                logging_steps=max(1, steps // 50),
                accelerator=accelerator,
                **options,
            )

    @contextmanager
    def _dropout(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in () if self.dropout else model.modules():
                for name in (
                    ("p",) if isinstance(module, nn.Dropout) else ("attention_dropout", "dropout_prob", "dropout")
                ):
                    if isinstance(vars(module).get(name), float):
                        stack.enter_context(override(module, name, 0.0))
            yield


def _typical_length(model: Any, rows: Any, prompts: Mapping[str, str]) -> float:
    """Return the geometric mean of the lengths of some queries' and positives' vectors, the same on every rank."""
    queries, positives, *_ = rows[:: -(-len(rows) // _MEASURED_ROWS)].values()
    sides = (
        model.encode_query(queries, prompt=prompts["query"], show_progress_bar=False),
        model.encode_document(positives, prompt=prompts["document"], show_progress_bar=False),
    )
    product = math.prod(float(np.linalg.norm(vectors, axis=1).mean()) for vectors in sides)
    return world_group().broadcast_object(lambda: math.sqrt(product) or 1.0)


def _token_embeddings(module: nn.Module) -> Iterator[nn.Parameter]:
    if isinstance(module, PreTrainedModel):
        with suppress(NotImplementedError, AttributeError):  # it reads no tokens, or holds models that do
            if isinstance(table := module.get_input_embeddings(), nn.Embedding):
                yield from table.parameters()
