import pytest
import torch
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ..support import models, reference
from ..support.models import WIDTH, examples
from ..support.reference import SGD, assert_same_training, batches, contrastive, weights
from ..training.backends import test_sharded as sharded
from .test_contrastive import BOTH, CASES, RAGGED
from .test_distillation import BACK_ENDS


@pytest.mark.parametrize("matryoshka", [False, True])
@pytest.mark.parametrize("name", ["in-batch", "hard", "both"])
@pytest.mark.quick_cases(2)
def test_mini_batches_give_the_gradient_of_the_whole_batch(two, zoo, name, matryoshka):
    make_loss, formula = CASES[name]
    widths = [WIDTH, 8] if matryoshka else [WIDTH]

    def train():
        model = models.load(zoo)
        loss = make_loss(model, mini_batch_size=2)
        model.fit([(DataLoader(RAGGED[:21], 5), L.MatryoshkaLoss(model, loss, widths) if matryoshka else loss)], **SGD)
        return weights(model)

    model = models.load(zoo)
    steps = [
        lambda rows=rows: sum(contrastive(model, rows, **formula, width=width) for width in widths)
        for rows in batches(RAGGED[:21], 10)
    ]
    assert_same_training(two.run(train), reference.descend([model], steps))


def test_dropout_is_replayed(zoo, monkeypatch):
    def train():
        torch.manual_seed(0)
        model = models.load(zoo, "dropout")
        model.fit([(DataLoader(RAGGED, 10), BOTH(model, mini_batch_size=3))], **SGD)
        return weights(model)

    replayed = train()
    monkeypatch.setattr(  # the same mini-batches and masks, with every activation kept
        "sentence_transformers.accelerated.losses.grad_cache.checkpoint", lambda run, *args, **_: run(*args)
    )
    assert_same_training([replayed], (weights(models.load(zoo, "dropout")), train()), tolerance=1e-4)


def test_no_activations_are_kept_between_the_passes(model):
    def kept(**options):
        sizes = []

        def record(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            BOTH(model, **options)(*model.smart_batching_collate(examples(32, 3)))
        return sum(sizes)

    assert kept(mini_batch_size=4) < kept() / 20


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_mini_batches_on_sharded_back_ends(two, zoo, back_end):
    def objectives(model, size):
        return [(DataLoader(examples(19, 3), 2 * size), BOTH(model, mini_batch_size=2))]

    results = two.run(lambda: sharded.train(zoo, back_end, objectives, **SGD))
    assert_same_training(results, sharded.expected(zoo, objectives, **SGD))


@pytest.mark.parametrize("size", [0, -1, 1.5, True])
def test_a_bad_mini_batch_size_is_refused(model, size):
    with pytest.raises(ValueError, match="mini_batch_size"):
        BOTH(model, mini_batch_size=size)
