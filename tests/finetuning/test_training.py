"""The training that a `Recipe` stands for: its loss, and the rate of the token embeddings."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune
from sentence_transformers.accelerated.finetuning.training import fit_call
from sentence_transformers.accelerated.finetuning.training.defaults import choose_settings
from sentence_transformers.accelerated.finetuning.training.lessons import build_dense_loss
from sentence_transformers.accelerated.finetuning.training.rates import default_embedding_rate
from sentence_transformers.accelerated.finetuning.training.scale import ScoreScale

from ..support import models
from ..support.reference import assert_same_training, weights
from .helpers import NO_PROMPTS, ONE_STEP, PAIRS, PASSAGES, QUERIES

ROWS = {"query": models.texts(8, seed=1), "positive": models.texts(8, seed=2)}


def build_loss(recipe, model, rows, by_cosine=True):
    scale = ScoreScale.measure(model, rows, NO_PROMPTS)
    settings = choose_settings(recipe, model, rows, scale)
    return settings, build_dense_loss(recipe, settings, model, False, None if by_cosine else scale.typical_length)


def measure_rates(model, accelerator=None, **settings):
    """Return each parameter's learning rate, by which Adam's first step moves it."""
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    recipe = Recipe(**{"select": "last", "learning_rate": 5e-5, **settings})
    rows = Dataset.from_dict(ROWS)
    chosen, loss = build_loss(recipe, model, rows)
    lesson = fit_call.Lesson(rows, loss, NO_PROMPTS)
    fit_call.train_model(recipe, chosen, model, lesson, accelerator or Accelerator(), show_progress_bar=False)
    return {name: float((weight.detach() - before[name]).abs().max()) for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("architecture", "table"),
    [("bert", "word_embeddings"), ("modernbert", "tok_embeddings"), ("qwen3", "embed_tokens"), ("gpt2", "wte")],
)
def test_only_the_token_embeddings_move_faster(zoo, tmp_path, architecture, table):
    rates = measure_rates(models.of_architecture(zoo, tmp_path, architecture))
    (name,) = (name for name in rates if table in name)
    assert rates.pop(name) == pytest.approx(1e-3, rel=0.02)
    assert max(rates.values()) == pytest.approx(5e-5, rel=0.02)


@pytest.mark.parametrize("rate", [0, 1e-5, 3e-2])
def test_a_given_rate_is_used(model, rate):
    rates = measure_rates(model, embedding_learning_rate=rate)
    assert [rates[name] for name in rates if "word_embeddings" in name] == pytest.approx([rate], rel=0.02)


def test_a_limit_on_tokens_reaches_the_loss(model):
    _, loss = build_loss(Recipe(mini_batch_num_tokens=64), model, Dataset.from_dict(ROWS))
    assert loss.mini_batch_num_tokens == 64


def test_a_static_model_has_one_rate():
    rates = measure_rates(models.by_formula(), learning_rate=1e-4)
    assert list(rates.values()) == pytest.approx([1e-4], rel=0.02)


@pytest.mark.parametrize("rate", [0, 0.2])
def test_a_rate_that_no_weight_would_get_is_refused_before_any_work(tmp_path, rate):
    with pytest.raises(ValueError, match="none were found"):
        fine_tune(models.by_formula(), PAIRS, tmp_path, Recipe(embedding_learning_rate=rate))
    assert not (tmp_path / ".work/run.json").exists()


@pytest.mark.parametrize(
    ("rate", "steps", "expected"), [(1e-5, 25, 2e-4), (5e-5, 400, 3e-4), (5e-5, 20_000, 5e-5), (2e-3, 25, 2e-3)]
)
def test_a_long_run_or_a_high_rate_gets_less_or_nothing(rate, steps, expected):
    assert default_embedding_rate(rate, steps) == pytest.approx(expected)


@pytest.mark.parametrize("similarity", ["dot", "euclidean"])
def test_a_model_trains_on_its_own_similarity(ranks, zoo, similarity):
    columns = {"query": QUERIES[:5], "positive": PASSAGES[:5], "negative": PASSAGES[5:10]}

    def load():
        model = models.load(zoo)
        model.similarity_fn_name = similarity
        return model

    def take_one_sgd_step_on_the_recipes_loss():
        model = load()
        rows = Dataset.from_dict(columns)
        _, loss = build_loss(Recipe(symmetric=False, temperature=0.05), model, rows, by_cosine=False)
        objectives = [(rows, loss)]
        options = {"optimizer_class": torch.optim.SGD, "optimizer_params": {"lr": 0.1}, "scheduler": "constantlr"}
        model.fit(objectives, weight_decay=0, max_grad_norm=0, show_progress_bar=False, **options)
        return weights(model)

    model = load()
    before = weights(model)
    queries, positives, negatives = (model(model.preprocess(texts))["sentence_embedding"] for texts in columns.values())
    scores = model.similarity(queries, torch.cat([positives, negatives]))
    if similarity == "euclidean":
        scores = -scores.square() / 2
    squared_length = (queries.norm(dim=1).mean() * positives.norm(dim=1).mean()).detach()
    logits = 20 * scores / squared_length
    own_logits = torch.stack([logits.diagonal(), logits.diagonal(5)], dim=1)
    loss = F.cross_entropy(logits, torch.arange(5)) + F.cross_entropy(own_logits, torch.zeros(5, dtype=torch.long))
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_same_training(ranks.run(take_one_sgd_step_on_the_recipes_loss), (before, weights(model)))


def test_a_similarity_method_that_the_loss_cannot_train_is_refused(model, tmp_path):
    class WithOwnSimilarity(SentenceTransformer):
        def similarity(self, first, second):
            return -torch.cdist(first, second, p=3)

    model.__class__ = WithOwnSimilarity
    with pytest.raises(ValueError, match="`similarity` method of its own"):
        fine_tune(model, PAIRS, tmp_path, ONE_STEP)


def test_the_temperature_follows_the_spread_of_the_models_cosines(model):
    rows = Dataset.from_dict(ROWS)
    temperatures = [
        choose_settings(Recipe(), model, rows, ScoreScale(0, spread, 1)).temperature for spread in (0, 0.06, 1)
    ]
    assert temperatures == sorted(set(temperatures))
    assert temperatures[-1] == 0.07


def test_a_teachers_scores_may_have_any_scale(model):
    scores = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))

    def choose(factor, shift):
        rows = Dataset.from_dict({**ROWS, "scores": (factor * scores + shift).tolist()})
        return choose_settings(Recipe(), model, rows, ScoreScale(0, 0.1, 1), learns_scores=True).teacher

    logits = choose(10, -3)
    probabilities = choose(0.1, 0.5)
    assert logits.teacher_temperature == pytest.approx(100 * probabilities.teacher_temperature)
    assert logits.teacher_margin == pytest.approx(100 * probabilities.teacher_margin)


@pytest.mark.parametrize(
    ("steps", "epochs_in_time", "expected"),
    [
        (14, None, ("warmuplinear", 0, 0.29)),
        (14, 1.2, ("warmupconstant", 0, 0.29)),
        (5, 0, ("warmupconstant", 0, 0)),
        (50, 1, ("warmuplinear", 12, 0.8)),
        (400, None, ("warmuplinear", 100, 0.9)),
    ],
)
def test_a_short_run_has_little_momentum_and_keeps_its_full_rate(model, steps, epochs_in_time, expected):
    rows = Dataset.from_dict({"query": ["a"] * steps, "positive": ["b"] * steps})
    settings = choose_settings(Recipe(batch_size=1), model, rows, ScoreScale(0, 0.1, 1), epochs_in_time=epochs_in_time)
    assert (settings.scheduler, settings.warmup_steps, settings.momentum) == expected


def test_a_short_run_takes_the_steps_of_adam_without_momentum(zoo, model):
    rows = Dataset.from_dict(ROWS)
    recipe = Recipe(select="last", batch_size=4, learning_rate=1e-3, embedding_learning_rate=1e-3, temperature=0.05)
    settings, loss = build_loss(recipe, model, rows)
    lesson = fit_call.Lesson(rows, loss, NO_PROMPTS, order=np.arange(8))
    fit_call.train_model(recipe, settings, model, lesson, Accelerator(), weight_decay=0, max_grad_norm=0)

    plain = models.load(zoo).eval()
    before = weights(plain)
    optimizer = torch.optim.Adam(plain.parameters(), lr=1e-3, betas=(0.0, 0.999))
    for batch in rows.iter(4):
        queries, positives = (plain(plain.preprocess(texts))["sentence_embedding"] for texts in batch.values())
        logits = 20 * plain.similarity(queries, positives)
        optimizer.zero_grad()
        (F.cross_entropy(logits, torch.arange(4)) + F.cross_entropy(logits.T, torch.arange(4))).backward()
        optimizer.step()
    assert_same_training([weights(model)], (before, weights(plain)), tolerance=0.05)  # Adam magnifies rounding
