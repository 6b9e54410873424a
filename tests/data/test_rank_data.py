"""Ranks that divided their data are refused, and ranks that drew theirs at random use the main process's."""

import random

import numpy as np
import pytest
import sentence_transformers as st
from datasets import Dataset, concatenate_datasets
from hypothesis import given, settings
from hypothesis import strategies as some
from sentence_transformers import InputExample
from sentence_transformers.accelerated.data.rank_data import are_from_one_source
from sentence_transformers.accelerated.data.row_hashes import RowHashes, dataset_digest
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ..support import models, trainers
from ..support.models import examples, texts
from ..support.ranks import rank
from ..support.reference import SGD, assert_same_training, weights

ROWS = examples(16)
QUERIES = texts(200, 1, 60)
PASSAGES = texts(400, 2, 60)


def row(*parts, label=0):
    return InputExample(texts=list(parts), label=label)


def pairs():
    return [row(query, passage) for query, passage in zip(QUERIES, PASSAGES)]


DIVIDED = {
    "pairs": pairs,
    "a few repeated rows": lambda: pairs() + pairs()[1:10],
    "shared passages": lambda: [row(query, PASSAGES[number // 5]) for number, query in enumerate(QUERIES)],
    "a right and a wrong answer": lambda: [row(QUERIES[n // 2], PASSAGES[n], label=n % 2) for n in range(400)],
    "two positives": lambda: [row(QUERIES[n // 2], PASSAGES[n]) for n in range(400)],
    "many triplets": lambda: [row(QUERIES[n // 8], PASSAGES[n // 8], PASSAGES[n]) for n in range(400)],
    "a grid": lambda: [row(query, passage) for query in QUERIES[:20] for passage in PASSAGES[:21]],
}
DRAWN = {
    "shuffled": lambda draws: draws.sample(pairs(), 200),
    "a sample": lambda draws: draws.sample(pairs(), 80),
    "with replacement": lambda draws: draws.choices(pairs(), k=200),
    "a positive": lambda draws: [row(query, draws.choice(PASSAGES)) for query in QUERIES],
    "a negative": lambda draws: [row(*each.texts, str(draws.random())) for each in pairs()],
}


@pytest.mark.parametrize("name", DIVIDED)
def test_divided_rows_are_not_taken_for_a_draw(name):
    rows = DIVIDED[name]()
    half = len(rows) // 2
    for parts in ((rows[::2], rows[1::2]), (rows[:half], rows[half:])):
        assert not are_from_one_source(*map(RowHashes.of_rows, parts), at_random=False)


@pytest.mark.parametrize("name", DRAWN)
def test_drawn_rows_are_recognised(name):
    for seed in range(10):
        parts = (DRAWN[name](random.Random(2 * seed + number)) for number in range(2))
        assert are_from_one_source(*map(RowHashes.of_rows, parts), at_random=False)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    some.lists(some.tuples(some.text(max_size=4), some.lists(some.integers(0, 9), max_size=3)), min_size=2), some.data()
)
def test_a_data_sets_digest_follows_its_rows_and_not_its_storage(rows, data):
    def digest(dataset):
        return dataset_digest(dataset, ["text", "scores"])

    def of(rows):
        return Dataset.from_dict({"text": [text for text, _ in rows], "scores": [[0, *scores] for _, scores in rows]})

    order = data.draw(some.permutations(range(len(rows))))
    cut = data.draw(some.integers(1, len(rows) - 1))
    reordered = [rows[place] for place in order]
    assert digest(concatenate_datasets([of(rows[:cut]), of(rows[cut:])]).select(order)) == digest(of(reordered))
    assert digest(of(rows * 40).select(order)) == digest(of(reordered))
    assert (digest(of(reordered)) == digest(of(rows))) == (reordered == rows)


def whole():
    return trainers.dataset_of(ROWS)


SHARDS = {
    "contiguous": lambda: whole().shard(2, rank()),
    "strided": lambda: whole().shard(2, rank(), contiguous=False),
    "shuffled first": lambda: whole().shuffle(seed=1).shard(2, rank()),
    "built apart": lambda: trainers.dataset_of(ROWS[rank() :: 2]),
    "transformed": lambda: whole().shard(2, rank()).with_transform(dict),
    "a stream": lambda: whole().to_iterable_dataset(2).shard(2, rank()),
    "each shuffled first": lambda: whole().shuffle(seed=rank()).shard(2, rank()),
    "padded to one length": lambda: whole().select([[0, 9, 3, 14, 6, 11, 5, 2], [1, 4, 7, 8, 13, 12, 10, 0]][rank()]),
    "a stream of right and wrong answers": lambda: trainers.dataset_of(
        DIVIDED["a right and a wrong answer"]()[rank() :: 2]
    ).to_iterable_dataset(),
}


def fit(zoo, data, **options):
    model = models.load(zoo)
    model.fit([(data, L.CosineSimilarityLoss(model))], shuffle=False, max_steps=2, **SGD, **options)
    return weights(model)


def train(zoo, data, *kind):
    def build():
        model = models.load(zoo)
        return {"model": model, "loss": L.CosineSimilarityLoss(model), "train_dataset": data}

    return trainers.run(build, *kind, max_steps=2, batch=4)


@pytest.mark.parametrize("name", SHARDS)
@pytest.mark.quick_cases(3)
def test_a_sharded_data_set_is_refused_on_every_rank(two, zoo, name):
    def run(entry):
        random.seed(0)
        np.random.seed(0)
        entry(zoo, SHARDS[name]())

    for entry in (fit, train):
        errors = two.errors(lambda entry=entry: run(entry))
        assert all("Give every rank all the rows" in str(error) for error in errors)


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("part", [lambda: slice(rank(), None, 2), lambda: slice(8 * rank(), 8 * rank() + 8)])
def test_a_slice_of_a_list_is_refused_also_where_its_rows_look_drawn(two, zoo, part, shuffles):
    def divided():
        triplets = [row(QUERIES[n // 2], PASSAGES[n // 2], PASSAGES[-n]) for n in range(16)]
        if shuffles:
            random.Random(rank()).shuffle(triplets)
        fit(zoo, DataLoader(triplets[part()], 2))

    assert all("loader.sharded = True" in str(error) for error in two.errors(divided))


DRAWS = {
    "a selection": lambda seed: whole().shuffle(seed=seed).select(range(12)),
    "a sample": lambda seed: trainers.dataset_of(random.Random(seed).sample(ROWS, 12)),
    "a stream": lambda seed: whole().to_iterable_dataset().shuffle(seed=seed),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.quick_cases(1)
def test_a_drawn_data_set_gives_the_weights_of_the_main_processs(two, zoo, model, name):
    results = two.run(lambda: fit(zoo, DRAWS[name](rank()), batch_size=2))
    assert_same_training(results, (weights(model), fit(zoo, DRAWS[name](0), batch_size=4)))
    results = two.run(lambda: train(zoo, DRAWS[name](rank()))[1])
    assert_same_training(results, train(zoo, DRAWS[name](0), st.SentenceTransformerTrainer)[:2])


def test_pairs_drawn_from_the_same_texts_and_a_loader_declared_whole_use_the_main_processs_rows(two, zoo, model):
    def drawn(seed, size):
        np.random.seed(seed)
        return fit(zoo, DataLoader([row(*np.random.choice(QUERIES[:40], 2).tolist()) for _ in range(100)], size))

    def declared(own, size):
        loader = DataLoader(ROWS[own::2], size)
        loader.sharded = False
        return fit(zoo, loader)

    for run in (drawn, declared):
        assert_same_training(two.run(lambda run=run: run(rank(), 2)), (weights(model), run(0, 4)))


def noised(text):
    return " ".join(word for word in text.split() if random.random() < 0.5) + f" {random.random()}"


MANY = [row(f"bap {number}", f"dor {number}", label=0.5) for number in range(2000)]
UNSEEDED = {
    "a few of many rows": lambda: trainers.dataset_of(MANY).shuffle().select(range(8)),
    "a sixteenth": lambda: trainers.dataset_of(random.sample(MANY, 125)),
    "noise and a split": lambda: trainers.dataset_of(
        random.sample([row(noised(text), text, label=0.5) for text in QUERIES], 170)
    ),
}


def as_unseeded(seed, make):
    """Draw as a script does whose generators begin in another state on each rank."""
    random.seed(seed)
    np.random.seed(seed)
    return make()


@pytest.mark.parametrize("name", UNSEEDED)
@pytest.mark.quick_cases(1)
def test_an_unseeded_script_trains_on_the_main_processs_draw(two, zoo, model, name):
    make = UNSEEDED[name]
    results = two.run(lambda: fit(zoo, as_unseeded(rank(), make), batch_size=2))
    assert_same_training(results, (weights(model), fit(zoo, as_unseeded(0, make), batch_size=4)))
    results = two.run(lambda: train(zoo, as_unseeded(rank(), make))[1])
    assert_same_training(results, train(zoo, as_unseeded(0, make), st.SentenceTransformerTrainer)[:2])


def test_a_few_rows_drawn_from_a_long_list_are_the_main_processs(two, zoo, model):
    def drawn(seed, size):
        return fit(zoo, DataLoader(as_unseeded(seed, lambda: random.sample(MANY, 8)), size))

    assert_same_training(two.run(lambda: drawn(rank(), 2)), (weights(model), drawn(0, 4)))


def test_the_trainer_evaluates_on_an_unseeded_split_that_was_mapped(two, zoo):
    def evaluate(seed):
        split = as_unseeded(seed, lambda: trainers.dataset_of(MANY).train_test_split(test_size=8))
        model = models.load(zoo)
        given = {
            "model": model,
            "loss": L.CosineSimilarityLoss(model),
            "train_dataset": split["train"].map(dict),
            "eval_dataset": split["test"].map(dict),
        }
        log = trainers.run(lambda: given, max_steps=1, eval_strategy="steps", eval_steps=1)[2]
        return next(entry["eval_loss"] for entry in log if "eval_loss" in entry)

    assert two.run(lambda: evaluate(rank())) == pytest.approx([evaluate(0)] * 2, rel=1e-4)


def test_a_new_process_has_not_drawn_at_random(two, zoo):
    def divided(entry):
        random.seed()
        random.getrandbits(24)  # as importing the libraries does
        np.random.set_state(np.random.RandomState().get_state())
        entry(zoo, trainers.dataset_of(DIVIDED["many triplets"]()[rank() :: 2]))

    for entry in (fit, train):
        assert all("rows of its own" in str(error) for error in two.errors(lambda entry=entry: divided(entry)))
