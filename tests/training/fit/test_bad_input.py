"""`fit` refuses bad arguments and rows with an error that names them."""

import pytest
from sentence_transformers import InputExample
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ...data.test_loaders import Endless
from ...support import models
from ...support.ranks import rank
from ...support.reference import SGD, weights
from ...support.spy import Spy, numbered, watch

ROWS = numbered(16)


def ending_with(row):
    return lambda: DataLoader([*ROWS[:15], row], batch_size=4)


CASES = {
    "empty": (lambda: DataLoader([], batch_size=4), {}, ValueError, "is empty"),
    "all dropped": (lambda: DataLoader(ROWS[:5], batch_size=4, drop_last=True), {}, ValueError, "global batch of 8"),
    "empty stream": (lambda: iter(()), {"steps_per_epoch": 2}, ValueError, "is empty"),
    "no InputExample": (ending_with(("a", "b")), {}, TypeError, "Row 15 .* is a tuple, not an InputExample"),
    "None": (ending_with(InputExample(texts=["a", None])), {}, ValueError, "Row 15 .* None in place of a text"),
    "a string as texts": (ending_with(InputExample(texts="ab")), {}, ValueError, "Row 15 .* needs a list"),
    "ragged": (ending_with(InputExample(texts=["a"])), {}, ValueError, "same number of texts"),
    "label": (ending_with(InputExample(texts=["a", "b"], label="x")), {}, ValueError, "labels must be numbers"),
    "no batches": (lambda: ROWS, {}, TypeError, "Wrap the examples in DataLoader"),
    "no length": (lambda: DataLoader(Endless(), batch_size=4), {}, ValueError, "needs steps_per_epoch"),
    "scheduler": (ending_with(ROWS[0]), {"scheduler": "fast"}, ValueError, "Unknown scheduler fast"),
    "epochs": (ending_with(ROWS[0]), {"epochs": -1}, ValueError, "epochs must be"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_cases(4)
def test_every_rank_gets_an_error_that_names_the_cause(two, zoo, name):
    make_loader, options, kind, message = CASES[name]
    for error in two.errors(watch(zoo, make_loader, **options)):
        with pytest.raises(kind, match=message):
            raise error


@pytest.mark.parametrize("argument", ["output_path", "checkpoint_path"])
def test_an_unwritable_path_is_refused_before_training(two, zoo, tmp_path, argument):
    (tmp_path / "file").touch()

    def train():
        model = models.load(zoo)
        spy = Spy(model)
        with pytest.raises(OSError, match=f"{argument}: cannot write"):
            model.fit([(DataLoader(ROWS, batch_size=4), spy)], **{argument: tmp_path / "file" / "model"})
        return spy.seen

    assert two.run(train) == [[], []]


def test_fp16_weights_that_get_no_gradient_are_no_obstacle(zoo, model):
    before = weights(model)
    loss = L.CosineSimilarityLoss(model)
    loss.reference = models.load(zoo).half()
    model.fit([(DataLoader(models.examples(8), 4), loss)], warmup_steps=0)
    assert not weights(model).equal(before)


def test_a_loss_of_another_model_is_refused(zoo, model):
    with pytest.raises(ValueError, match="No loss holds this model"):
        model.fit([(DataLoader(ROWS, batch_size=4), Spy(models.load(zoo)))])


@pytest.mark.parametrize("place", ["forward", "backward", "evaluator", "shared encoding", "callback"])
@pytest.mark.parametrize(
    "loss", [L.CosineSimilarityLoss, L.MultipleNegativesRankingLoss, L.InBatchPlusHardNegativesLoss]
)
@pytest.mark.quick_cases(5)
def test_a_failure_on_one_rank_ends_all_with_its_traceback(two, zoo, place, loss):
    def planted_failure(here, on_rank):
        if here == place and rank() == on_rank:
            raise ZeroDivisionError("planted")

    def evaluator(model, **_):
        model.encode(models.texts(50))
        planted_failure("evaluator", 0)
        return 1.0

    def train():
        model = models.load(zoo)
        model[1].register_forward_hook(
            lambda *_: planted_failure("forward" if model.training else "shared encoding", 1)
        )
        next(model.parameters()).register_hook(lambda _: planted_failure("backward", 1))
        objective = (DataLoader(ROWS, batch_size=4), loss(model))
        model.fit([objective], evaluator, callback=lambda *_: planted_failure("callback", 0), **SGD)

    for error in two.errors(train):
        assert isinstance(error, ZeroDivisionError)
        assert "in planted_failure" in error.printed
