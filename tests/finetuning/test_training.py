"""The rate of the token embeddings in `st-accelerated train`."""

import pytest
from accelerate import Accelerator
from datasets import Dataset
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune

from ..support import models

ROWS = {"query": models.texts(8, seed=1), "positive": models.texts(8, seed=2)}


def moves(model, **options):
    """Adam's first step moves a weight by its rate."""
    before = {name: each.detach().clone() for name, each in model.named_parameters()}
    Recipe(**options).fit(model, Dataset.from_dict(ROWS), False, Accelerator(), show_progress_bar=False)
    return {name: float((each.detach() - before[name]).abs().max()) for name, each in model.named_parameters()}


@pytest.mark.parametrize(
    ("architecture", "table"),
    [("bert", "word_embeddings"), ("modernbert", "tok_embeddings"), ("qwen3", "embed_tokens"), ("gpt2", "wte")],
)
def test_only_the_token_embeddings_move_faster(zoo, tmp_path, architecture, table):
    found = moves(models.of_architecture(zoo, tmp_path, architecture))
    (name,) = (name for name in found if table in name)
    assert found.pop(name) == pytest.approx(1e-3, rel=0.02)
    assert max(found.values()) == pytest.approx(5e-5, rel=0.02)


@pytest.mark.parametrize("rate", [0, 1e-5, 3e-2])
def test_a_given_rate_is_used(model, rate):
    found = moves(model, embedding_learning_rate=rate)
    assert [found[name] for name in found if "word_embeddings" in name] == pytest.approx([rate], rel=0.02)


def test_a_static_model_has_one_rate():
    assert list(moves(models.by_formula(), learning_rate=1e-4).values()) == pytest.approx([1e-4], rel=0.02)


@pytest.mark.parametrize("rate", [0, 0.2])
def test_a_rate_that_no_weight_would_get_is_refused_before_any_work(tmp_path, rate):
    pairs = list(zip(models.texts(24, seed=1), models.texts(24, seed=2)))
    with pytest.raises(ValueError, match="none were found"):
        fine_tune(models.by_formula(), pairs, tmp_path, Recipe(embedding_learning_rate=rate))
    assert not (tmp_path / ".work/run.json").exists()


@pytest.mark.parametrize(
    ("rate", "steps", "expected"), [(1e-5, 25, [2e-4]), (5e-5, 400, [3e-4]), (5e-5, 20_000, []), (2e-3, 25, [])]
)
def test_a_long_run_or_a_high_rate_gets_less_or_nothing(model, rate, steps, expected):
    assert list(Recipe(learning_rate=rate).learning_rates(model, steps).values()) == pytest.approx(expected)
