"""`fit` stops when the score no longer improves, and ends with the best weights."""

import math

import pytest
import torch
from sentence_transformers import SentenceTransformer

from ...support import models
from ...support.reference import SGD, weights
from ...support.trainers import dataset_of
from ..step.test_upstream_losses import MNRL, TRIPLES

SCORES = [1, 0, 3, 3, math.nan, 2, 9, 9, 9, 9]  # by step; the third is best when patience runs out


def train(zoo, **options):
    """Return the final weights, and those that the evaluator saw at each step."""
    model = models.load(zoo)
    seen = {}

    def evaluator(model, output_path, epoch, steps):
        seen[steps] = weights(model)
        return SCORES[steps - 1]

    options |= {"batch_size": 2, "max_steps": 10, "evaluation_steps": 1, "early_stopping_patience": 3}
    model.fit([(dataset_of(TRIPLES), MNRL(model))], evaluator, **SGD, **options)
    return weights(model), seen


def test_all_ranks_stop_and_end_with_the_best_weights_also_after_a_resume(two, zoo, tmp_path):
    folders = {"output_path": tmp_path / "model", "checkpoint_path": tmp_path / "run", "checkpoint_save_steps": 1}
    (first, seen), (second, _) = two.run(lambda: train(zoo, **folders))
    assert list(seen) == [1, 2, 3, 4, 5, 6]
    for found in (first, second, weights(SentenceTransformer(str(tmp_path / "model")))):
        assert torch.equal(found, seen[3])
    for step in (1, 4, 6):
        resume = {"resume_from_checkpoint": tmp_path / "run" / f"checkpoint-{step}", "output_path": tmp_path / "model"}
        (first, again), (second, _) = two.run(lambda resume=resume: train(zoo, **resume))
        assert list(again) == list(range(step + 1, 7))
        assert torch.equal(first, seen[3])
        assert torch.equal(second, seen[3])


def test_patience_needs_a_score(model):
    with pytest.raises(ValueError, match="needs a score"):
        model.fit([(dataset_of(TRIPLES), MNRL(model))], early_stopping_patience=1)
