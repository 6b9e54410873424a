"""Our Trainers. Their loop is stock's, with our batches, gradient exchange and way of writing checkpoints."""

from __future__ import annotations

from functools import wraps
from typing import Any

import sentence_transformers

from .checkpoint_mixin import CheckpointMixin
from .evaluation_mixin import EvaluationMixin


class ExactTrainer(CheckpointMixin, EvaluationMixin):
    """All that makes one of upstream's Trainers exact, for any kind of model. It goes before that class as a base."""


class SentenceTransformerTrainer(ExactTrainer, sentence_transformers.SentenceTransformerTrainer):
    """Upstream's Trainer, with the weights of one process with batch N * b on N processes with batch b.

    It takes upstream's arguments. Every loss and batch sampler sees the global batch, the last batch of an epoch is
    kept, and a checkpoint resumes on any number of processes. DeepSpeed and FSDP are refused: use `model.fit`.
    """

    @wraps(sentence_transformers.SentenceTransformerTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # shows upstream's signature
        super().__init__(*args, **kwargs)
