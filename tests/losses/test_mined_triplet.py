import pytest
import torch
import torch.nn.functional as F
from sentence_transformers import InputExample
from sentence_transformers.accelerated.losses.mined_triplet import MemoryBank
from sentence_transformers.sentence_transformer.losses import MinedTripletLoss
from torch.utils.data import DataLoader

from ..support import models, reference
from ..support.models import examples
from ..support.reference import SGD, assert_same_training, batches, weights
from ..training.backends import test_sharded as sharded
from .test_distillation import BACK_ENDS

ROWS = examples(13)
ROWS[1].texts[0] = ROWS[0].texts[0]  # a query with two positives
CORPUS = [row.texts[1] for row in ROWS] + models.texts(10, seed=77)


def triplets(model, rows, positive_term):
    """With the whole corpus in the bank, one text at a time."""

    def vector(text):
        return model(model.preprocess([text]))["sentence_embedding"][0]

    with torch.no_grad():
        bank = {text: vector(text) for text in CORPUS}
    total = 0
    for query, positive in (row.texts for row in rows):
        q = vector(query)
        p = vector(positive)
        allowed = set(CORPUS) - {row.texts[1] for row in rows if row.texts[0] == query}
        n = vector(min(allowed, key=lambda text: (bank[text] - q).norm()))
        total = total + F.softplus((q - p).norm() - (q - n).norm())
        if positive_term:
            total = total + F.softplus((q - p).norm() - (p - n).norm())
    return total / len(rows)


@pytest.mark.parametrize("positive_term", [False, True])
@pytest.mark.quick_cases(2)
def test_fit_gives_the_weights_of_the_formula(ranks, zoo, positive_term):
    def train():
        model = models.load(zoo)
        loss = MinedTripletLoss(model, CORPUS, samples=len(CORPUS), bank_steps=1, positive_term=positive_term)
        model.fit([(DataLoader(ROWS, 6 // ranks.size), loss)], **SGD)
        return weights(model)

    model = models.load(zoo)
    steps = [lambda rows=rows: triplets(model, rows, positive_term) for rows in batches(ROWS, 6)]
    assert_same_training(ranks.run(train), reference.descend([model], steps))


def test_each_rank_embeds_a_share_of_the_samples(two, zoo):
    def train():
        model = models.load(zoo)
        counts = []
        loss = MinedTripletLoss(model, CORPUS, samples=10, bank_steps=2)
        loss.register_forward_pre_hook(lambda *_: counts.clear())

        def count_samples(_, call):
            if not model.training:
                counts.append(len(call[0]["input_ids"]))

        model.register_forward_pre_hook(count_samples)
        model.fit([(DataLoader(ROWS[:12], 2), loss)], **SGD)
        return sum(counts), loss.bank.rows

    (first, rows), (second, other_rows) = two.run(train)
    assert first == second == 5
    assert torch.equal(rows, other_rows) and rows.shape == (2, 10) and (rows >= 0).all()


def test_older_entries_are_handicapped_and_then_leave():
    def closest(handicap, later):
        bank = MemoryBank(steps=2, samples=1, width=1, handicap=handicap)
        for row, place in enumerate([1.0, *[1.2] * later]):
            bank.add([row], torch.tensor([row]), torch.tensor([[place]]))
        return bank.closest(torch.zeros(3, 1), [(), (0,), (0, 1, 2)])

    assert closest(0.1, later=1) == [0, 1, -1]
    assert closest(0.3, later=1) == [1, 1, -1]
    assert closest(0.1, later=2) == [2, 2, -1]


def test_an_empty_bank_gives_a_random_negative_that_is_no_positive(model):
    query, positive, known, negative = models.texts(4)
    loss = MinedTripletLoss(model, [positive, known, negative], samples=0, positives={query: [known]})
    q, p, n = model.encode([query, positive, negative], convert_to_tensor=True)
    for _ in range(8):
        value = loss(*model.smart_batching_collate([InputExample(texts=[query, positive])]))
        assert value.item() == pytest.approx(F.softplus((q - p).norm() - (q - n).norm()).item(), abs=1e-5)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_on_sharded_back_ends(two, zoo, back_end):
    def objectives(model, size):
        return [(DataLoader(ROWS, size), MinedTripletLoss(model, CORPUS, samples=5, bank_steps=3))]

    results = two.run(lambda: sharded.train(zoo, back_end, objectives, **SGD))
    assert_same_training(results, sharded.expected(zoo, objectives, **SGD))


def test_a_bank_is_not_resumed_on_another_corpus(zoo, tmp_path):
    def train(corpus, **options):
        model = models.load(zoo)
        model.fit([(DataLoader(ROWS, 6), MinedTripletLoss(model, corpus))], checkpoint_path=tmp_path, **SGD, **options)

    train(CORPUS)
    with pytest.raises(ValueError, match="corpus"):
        train(CORPUS[::-1], resume_from_checkpoint=True, epochs=2)


@pytest.mark.parametrize(("corpus", "message"), [([], "empty"), ("text", "list"), (["a", None], "row 1")])
def test_a_bad_corpus_is_refused(model, corpus, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MinedTripletLoss(model, corpus)
