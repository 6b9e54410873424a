"""The main process's model counts: as it was built, and as an evaluator or a callback changes it."""

import random
import threading

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses as L
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.modules.tokenizer import WhitespaceTokenizer
from torch.utils.data import DataLoader

from ...support import models, reference
from ...support.ranks import logged, rank
from ...support.reference import SGD, assert_same_training, batches, loss_value, weights
from ...support.sharding import sharding

ROWS = models.examples(16)
TEXTS = models.texts(96)


def words(seed):
    """As a set orders them under another hash seed."""
    return random.Random(seed).sample(models.WORDS, len(models.WORDS))


def bag_of_words(seed):
    torch.manual_seed(seed)
    bag = modules.BoW(words(seed), {word: 1 + index % 3 for index, word in enumerate(models.WORDS)})
    return SentenceTransformer(modules=[bag, modules.Dense(len(models.WORDS), 8)], device="cpu")


def word_vectors(seed):
    torch.manual_seed(seed)
    table = modules.WordEmbeddings(WhitespaceTokenizer(words(seed)), torch.randn(len(models.WORDS), 8), True)
    return SentenceTransformer(modules=[table, modules.Pooling(8)], device="cpu")


@pytest.mark.parametrize("name", ["bag of words", "word vectors", "max_seq_length"])
def test_the_main_processs_vocabulary_and_settings_count(two, zoo, name):
    def build(seed):
        if name == "bag of words":
            return bag_of_words(seed)
        if name == "word vectors":
            return word_vectors(seed)
        model = models.load(zoo)
        model.max_seq_length = 6 + 50 * seed
        return model

    def train():
        model = build(rank())
        model.fit([(DataLoader(ROWS, 4), L.CosineSimilarityLoss(model))], **SGD)
        return weights(model), model.encode(TEXTS)

    results, vectors = zip(*two.run(train))
    model = build(0)
    assert_same_training(results, reference.train(model, L.CosineSimilarityLoss(model), batches(ROWS, 8)))
    assert np.array_equal(*vectors)


def test_a_checkpoint_is_not_resumed_with_words_in_another_order(tmp_path):
    def train(model, epochs):
        objectives = [(DataLoader(ROWS, 4), L.CosineSimilarityLoss(model))]
        model.fit(objectives, epochs=epochs, checkpoint_path=tmp_path, resume_from_checkpoint=True, **SGD)
        return weights(model)

    train(bag_of_words(0), 1)
    with pytest.raises(ValueError, match=r"vocabulary.*from a set"):
        train(bag_of_words(1), 2)
    model = bag_of_words(0)
    expected = reference.train(model, L.CosineSimilarityLoss(model), 2 * batches(ROWS, 4))
    assert_same_training([train(SentenceTransformer(str(tmp_path / "checkpoint-4")), 2)], expected)


FOR_A_WHILE = {
    "max_seq_length": (lambda m: setattr(m, "max_seq_length", 4), lambda m: setattr(m, "max_seq_length", 128)),
    "weights": (lambda m: next(m.parameters()).data.neg_(),) * 2,
    "a module": (lambda m: m.append(modules.Normalize()), lambda m: m.pop(2)),
}


@pytest.mark.parametrize("group", ["one", "two"])
@pytest.mark.parametrize("name", FOR_A_WHILE)
def test_an_evaluator_encodes_with_the_model_as_it_has_changed_it(request, zoo, group, name):
    change, undo = FOR_A_WHILE[name]

    def train():
        model = models.load(zoo)
        found = []

        def evaluator(model, **_):
            change(model)
            found.append(model.encode(TEXTS))
            undo(model)
            found.append(model.encode(TEXTS))
            return 0.0

        model.fit([(DataLoader(ROWS, 4), L.CosineSimilarityLoss(model))], evaluator, **SGD)
        plain = model.encode(TEXTS)
        change(model)
        return found, [model.encode(TEXTS), plain]

    found, expected = request.getfixturevalue(group).run(train)[0]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def first_layer(model):
    return model.transformers_model.encoder.layer[0]


class Doubling(torch.nn.Module):
    def forward(self, features):
        return {**features, "sentence_embedding": features["sentence_embedding"].square() * 2}


CALLBACKS = {
    "unfreeze": lambda model, loss: first_layer(model).requires_grad_(True),
    "freeze": lambda model, loss: model.transformers_model.embeddings.requires_grad_(False),
    "max_seq_length": lambda model, loss: setattr(model, "max_seq_length", 5),
    "padding_side": lambda model, loss: setattr(model.tokenizer, "padding_side", "left"),
    "the loss's scale": lambda model, loss: setattr(loss, "scale", 3.0),
    "a function of the loss": lambda model, loss: setattr(loss, "similarity_fct", lambda a, b: a @ b.T / 50),
    "a module of the model": lambda model, loss: model.append(Doubling()),
    "weights": lambda model, loss: model.transformers_model.embeddings.word_embeddings.weight.data.mul_(0.9),
}


def build(zoo):
    model = models.load(zoo)
    first_layer(model).requires_grad_(False)
    return model, L.MultipleNegativesRankingLoss(model)


def train_with_callback(zoo, name, size, **options):
    model, loss = build(zoo)

    def callback(score, epoch, steps):
        if epoch == 1:
            CALLBACKS[name](model, loss)

    options = {**SGD, "epochs": 3, "callback": callback, **options}
    model.fit([(DataLoader(ROWS, size), loss)], lambda *_, **__: 0.0, **options)
    return weights(model)


def expected_with_callback(zoo, name):
    model, loss = build(zoo)
    before, _ = reference.train(model, loss, batches(ROWS, 8))
    CALLBACKS[name](model, loss)
    return before, reference.train(model, loss, 2 * batches(ROWS, 8))[1]


@pytest.mark.parametrize("group", ["one", "two"])
@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.quick_cases(4)
def test_what_a_callback_changes_counts_on_every_rank(request, zoo, group, name):
    ranks = request.getfixturevalue(group)
    results = ranks.run(lambda: train_with_callback(zoo, name, 8 // ranks.size))
    assert_same_training(results, expected_with_callback(zoo, name))


class Tracker:
    def __init__(self, model):
        self.model = model
        self.lock = threading.Lock()
        self.scores = []
        self.started = rank()


class Tracked(L.CosineSimilarityLoss):
    def forward(self, features, labels):
        vectors = [self.tracker.model(column)["sentence_embedding"] for column in features]
        return self.rank_weight * self.loss_fct(torch.cosine_similarity(*vectors), labels)


def test_a_callback_may_change_a_losss_helpers_whatever_else_they_hold(two, zoo):
    def train(size):
        model = models.load(zoo)
        loss = Tracked(model)
        loss.tracker = Tracker(model)
        loss.rank_weight = 1.0
        model[1].tracker = Tracker(None)

        def callback(score, *_):
            loss.tracker.scores.append(score)
            loss.rank_weight = 0.5
            loss.loss_fct = torch.nn.L1Loss()

        model.fit([(DataLoader(ROWS, size), loss)], lambda *_, **__: 0.0, epochs=2, callback=callback, **SGD)
        assert loss.tracker.model is model
        return weights(model)

    assert_same_training(two.run(lambda: train(4)), (weights(models.load(zoo)), train(8)))


@pytest.mark.slow
@pytest.mark.parametrize("back_end", ["zero2", "fsdp2"])
def test_a_sharded_run_follows_a_callback_or_refuses(two, zoo, back_end):
    def train(name):
        with sharding(back_end) as made:
            return train_with_callback(zoo, name, 4, accelerator=made)

    for name in ("max_seq_length", "the loss's scale", "weights"):
        assert_same_training(two.run(lambda name=name: train(name)), expected_with_callback(zoo, name))
    assert all("frozen or unfrozen during the run" in str(error) for error in two.errors(lambda: train("unfreeze")))


@pytest.mark.parametrize("step", [2, 3])
@pytest.mark.quick_cases(1)
def test_a_run_resumes_with_the_layers_that_it_had_unfrozen(two, zoo, tmp_path, step):
    def train(**options):
        adam = {"optimizer_class": torch.optim.AdamW, "scheduler": "warmuplinear", "warmup_steps": 1}
        return two.run(lambda: train_with_callback(zoo, "unfreeze", 4, **adam, **options))[0]

    whole = train(checkpoint_path=tmp_path, checkpoint_save_steps=1)
    assert torch.equal(train(resume_from_checkpoint=tmp_path / f"checkpoint-{step}"), whole)


def test_a_rollback_also_restores_a_layer_that_was_unfrozen_since(zoo):
    model, _ = build(zoo)
    before = weights(model)
    rows = ROWS[:8] + models.examples(4, label=lambda row: 50.0)
    options = {"evaluation_steps": 2, "rollback_on_spike": 20, "rollback_window": 1}
    with logged() as messages:
        model.fit(
            [(DataLoader(rows, 4), L.CosineSimilarityLoss(model))],
            lambda *_, **__: 0.0,
            callback=lambda *_: first_layer(model).requires_grad_(True),
            **options,
            **SGD,
        )
    assert "weights of step 1" in messages[0]
    expected, _ = build(zoo)
    _, after = reference.descend([expected], [lambda: loss_value(expected, L.CosineSimilarityLoss(expected), ROWS[:4])])
    assert_same_training([weights(model)], (before, after))
