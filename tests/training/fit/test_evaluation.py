"""`fit`'s evaluator, callback and best model."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.curves import read_curves
from sentence_transformers.sentence_transformer import losses as L
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from torch.utils.data import DataLoader

from ...support import models
from ...support.ranks import logged, rank
from ...support.reference import SGD, weights

ROWS = models.examples(24)


def fit(model, **options):
    model.fit([(DataLoader(ROWS, batch_size=4), L.CosineSimilarityLoss(model))], **SGD, **options)


def test_one_report_from_encoding_that_the_ranks_share(two, zoo, tmp_path):
    def train():
        model = models.load(zoo)
        calls = []
        encoded = []
        model.register_forward_pre_hook(
            lambda _, call: encoded.append(0 if model.training else len(call[0]["input_ids"]))
        )
        evaluator = EmbeddingSimilarityEvaluator.from_input_examples(models.examples(100, seed=1))
        options = {"evaluation_steps": 2, "epochs": 2, "callback": lambda *call: calls.append(call)}
        fit(model, evaluator=evaluator, output_path=tmp_path, **options)
        return calls, sum(encoded), model.best_score, evaluator(model)["spearman_cosine"]

    (calls, encoded, best, last), (other_calls, other_encoded, other_best, _) = two.run(train)
    assert [(epoch, step) for _, epoch, step in calls] == [(pytest.approx(step / 3), step) for step in (2, 3, 4, 6)]
    assert other_calls == []
    assert best == other_best == max(score for score, _, _ in calls)
    assert calls[-1][0] == pytest.approx(last, abs=1e-4)
    assert 300 < encoded < 500
    assert 300 < other_encoded < 500
    (table,) = (tmp_path / "eval").iterdir()
    assert len(table.read_text().splitlines()) == 1 + 4


class Scripted:
    def __init__(self, scores, greater_is_better=True):
        self.scores = list(scores)
        self.greater_is_better = greater_is_better
        self.weights = []

    def __call__(self, model, output_path=None, epoch=-1, steps=-1):
        self.weights.append(weights(model))
        return self.scores.pop(0)


@pytest.mark.parametrize(
    ("scores", "greater", "save_best", "saved"),
    [
        ([1, 3, 2], True, True, 1),
        ([1, 3, 2], False, True, 0),
        ([np.nan, 1, 0], True, True, 1),
        ([3, 2, 1], True, False, 2),
    ],
)
@pytest.mark.quick_cases(2)
def test_the_right_model_is_saved(model, tmp_path, scores, greater, save_best, saved):
    evaluator = Scripted(scores, greater)
    fit(model, evaluator=evaluator, epochs=3, output_path=tmp_path, save_best_model=save_best)
    assert torch.equal(weights(SentenceTransformer(str(tmp_path))), evaluator.weights[saved])


@pytest.mark.parametrize("exists", [False, True])
def test_each_rank_can_load_from_its_own_output_path(two, zoo, tmp_path, exists):
    def train():
        model = models.load(zoo)
        path = tmp_path / f"run-at-second-{rank()}"
        if exists:
            path.mkdir()
        saves = []
        model.save = lambda *arguments, save=model.save: saves.append(save(*arguments))
        fit(model, output_path=str(path))
        return len(saves), torch.equal(weights(SentenceTransformer(str(path))), weights(model))

    assert two.run(train) == [(1, True), (0, True)]


@pytest.mark.parametrize("primary", [None, "ndcg"])
def test_without_a_primary_metric_all_are_logged_and_the_last_model_is_saved(two, zoo, tmp_path, primary):
    def train():
        model = models.load(zoo)
        calls = []
        evaluator = Scripted([{"recall": 0.5, "mrr": 0.3, "note": "text"}, {"recall": 0.4, "mrr": 0.2}])
        evaluator.primary_metric = primary
        with logged() as messages:
            fit(model, evaluator=evaluator, epochs=2, output_path=tmp_path, callback=lambda *call: calls.append(call))
        return weights(model), calls, messages

    (last, calls, messages), _ = two.run(train)
    assert torch.equal(weights(SentenceTransformer(str(tmp_path))), last)
    assert (calls, ["gives no score" in message for message in messages]) == ([], [True])
    assert read_curves(tmp_path)["evaluator/mrr"] == {3: 0.3, 6: 0.2}


@pytest.mark.parametrize(("primary", "key"), [("mrr", "dev_mrr"), ("eval_mrr", "mrr"), (None, "my_evaluator")])
def test_the_score_is_found_as_stock_finds_it(model, primary, key):
    evaluator = Scripted([{"recall": 0.5, key: 0.3}])
    evaluator.primary_metric = primary
    fit(model, evaluator=evaluator)
    assert model.best_score == 0.3
