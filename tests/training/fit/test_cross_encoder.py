"""`CrossEncoder.fit`, against a plain loop in one process."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from sentence_transformers import CrossEncoder
from sentence_transformers.accelerated.utils.compat.distributed import preserving_accelerate_state
from sentence_transformers.cross_encoder.evaluation import CrossEncoderCorrelationEvaluator
from torch import nn
from torch.utils.data import DataLoader

from ...support import models, reference
from ...support.models import examples
from ...support.ranks import rank
from ...support.reference import SGD, assert_same_training, batches, weights
from ...support.spy import numbered
from ...support.stock import unpatched
from ...support.trainers import dataset_of

SCORED = examples(13)
CLASSES = examples(13, label=lambda row: row % 3)


def label_or_ignored(row):
    return -100 if row in (0, 3, 6) else row % 3


def ranking(scores, labels):
    return -(scores.log_softmax(0) * labels).sum()


CASES = {
    "one label": (1, SCORED, {}, F.binary_cross_entropy_with_logits),
    "classes": (3, CLASSES, {}, F.cross_entropy),
    "ignored rows": (3, examples(13, label=label_or_ignored), {}, F.cross_entropy),
    "a target a class": (3, examples(13, label=lambda _: [0.2, 0.7, 0.1]), {"loss_fct": nn.MSELoss()}, F.mse_loss),
    "own criterion": (
        *(1, SCORED, {"loss_fct": nn.MSELoss(), "activation_fct": nn.Sigmoid()}),
        lambda scores, labels: F.mse_loss(scores.sigmoid(), labels),
    ),
    "rows interact": (1, SCORED, {"loss_fct": ranking}, ranking),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_cases(4)
def test_any_ranks_give_the_weights_of_one_process(ranks, zoo, tmp_path, name):
    labels, rows, options, criterion = CASES[name]
    model = models.cross_encoder(zoo, tmp_path, num_labels=labels)

    def train():
        model = CrossEncoder(str(tmp_path))
        model.fit(DataLoader(rows, 6 // ranks.size), **options, **SGD)
        return weights(model)

    def step(rows):
        scores = model(model.preprocess([row.texts for row in rows]))["scores"].squeeze(1)
        return criterion(scores, torch.tensor([row.label for row in rows]))

    expected = reference.descend([model], [lambda rows=rows: step(rows) for rows in batches(rows, 6)])
    assert_same_training(ranks.run(train), expected)


class Noting(nn.MSELoss):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, scores, labels):
        self.seen += labels.tolist()
        return super().forward(scores, labels)


def test_unseeded_ranks_use_each_row_once_and_each_saves_the_same_model(two, zoo, tmp_path):
    def train():
        torch.seed()
        model = CrossEncoder(str(zoo / "bert-base"), num_labels=1)
        loss = Noting()
        model.fit(DataLoader(numbered(33), 4, shuffle=True), loss_fct=loss, warmup_steps=0)
        model.save(str(tmp_path / f"at-second-{rank()}"))
        return loss.seen, weights(model)

    for number, (seen, trained) in enumerate(two.run(train)):
        assert sorted(seen) == list(range(33))
        assert torch.equal(weights(CrossEncoder(str(tmp_path / f"at-second-{1 - number}"))), trained)


def test_it_evaluates_saves_and_resumes_from_a_data_set(two, zoo, tmp_path):
    before = weights(models.cross_encoder(zoo, tmp_path / "base"))

    def train(batch, **options):
        model = CrossEncoder(str(tmp_path / "base"))
        scores = []
        evaluator = CrossEncoderCorrelationEvaluator.from_input_examples(SCORED)
        options |= {"callback": lambda score, *_: scores.append(score), "output_path": str(tmp_path / "best")}
        with preserving_accelerate_state():
            options["accelerator"] = Accelerator(cpu=True)
            model.fit(dataset_of(SCORED), evaluator, 2, batch_size=batch, **options, **SGD)
        return weights(model), scores, evaluator(CrossEncoder(str(tmp_path / "best")))["spearman"]

    after, scores, saved = two.run(lambda: train(3, checkpoint_path=tmp_path / "run", checkpoint_save_steps=2))[0]
    assert (len(scores), saved) == (2, pytest.approx(max(scores)))
    assert "BCEWithLogitsLoss" in (tmp_path / "best" / "README.md").read_text()
    assert_same_training([train(6, resume_from_checkpoint=tmp_path / "run" / "checkpoint-4")[0]], (before, after))


def test_stocks_arguments_keep_their_name_position_and_default():
    with unpatched():
        theirs = list(inspect.signature(CrossEncoder.fit).parameters.values())
    ours = list(inspect.signature(CrossEncoder.fit).parameters.values())[: len(theirs)]
    assert [(each.name, repr(each.default)) for each in ours] == [(each.name, repr(each.default)) for each in theirs]
