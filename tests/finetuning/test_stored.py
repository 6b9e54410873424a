"""The outputs of `train` in each released format."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune
from sentence_transformers.accelerated.finetuning.state import RUN_FORMAT, RunState
from sentence_transformers.accelerated.finetuning.training import train_model
from sentence_transformers.sentence_transformer.modules import Normalize

from ..support import models
from ..support.reference import assert_same_training, weights
from .helpers import Stop, patch_training
from .test_leaks import held_out_queries

STORED = Path(__file__).parents[1] / "stored"
PAIRS = list(zip(models.texts(24, seed=1, longest=4), models.texts(24, seed=2, longest=6)))
RECIPE = Recipe(
    epochs=1, batch_size=8, learning_rate=1e-3, temperature=0.05, num_negatives=2, hard_term=False, symmetric=False
)


def read_state(output):
    return json.loads((output / ".work/run.json").read_text())


def make_unfinished(output, version):
    """Make a finished run look like one that an earlier format began."""
    state = read_state(output)
    state["version"] = version
    del state["after"]
    if version == 1:
        del state["settings"]["embedding_learning_rate"]
    (output / ".work/run.json").write_text(json.dumps(state))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_training_run_is_recognised_as_finished(tmp_path, version):
    original = STORED / f"training-run-{version}"
    output = shutil.copytree(original, tmp_path / "model")
    with patch_training(AssertionError):
        result = fine_tune(models.by_formula(), PAIRS, output, RECIPE)
        assert fine_tune(models.by_formula(), PAIRS, output, RECIPE) == result  # from the state that the first wrote
    stored = read_state(original)
    assert result.before == stored["before"]
    assert result.after == stored["after"]


def test_the_state_is_written_as_it_was_read():
    stored = read_state(STORED / "training-run-3")
    rewritten = {**RUN_FORMAT.header(), **RunState.from_json(stored).to_json()}
    assert json.dumps(rewritten) == json.dumps(stored)


def test_a_run_of_format_2_that_missed_a_column_of_negatives_opens_or_is_replaced(tmp_path):
    output = shutil.copytree(STORED / "training-run-2", tmp_path / "model")
    pairs = [{"query": query, "positive": text, "hard_negatives": [f"lot lot {query}"]} for query, text in PAIRS]
    with patch_training(Stop):
        assert fine_tune(models.by_formula(), pairs, output, RECIPE).after
        with pytest.raises(Stop):
            fine_tune(models.by_formula(), pairs, output, RECIPE, overwrite=True)


def true_scores(model, positives_by_query, passages):
    all_scores = model.similarity(model.encode(list(positives_by_query)), model.encode(passages))
    ndcg = []
    for positive, scores in zip(positives_by_query.values(), all_scores):
        rank = (scores > scores[passages.index(positive)]).sum().item()
        ndcg.append(1 / math.log2(rank + 2) if rank < 10 else 0)
    return ndcg


def test_a_run_with_the_faults_of_format_2_gets_true_scores_or_is_replaced(tmp_path):
    """It scored a dot-product model by cosine, left out its passage prompt, and trained on reversed held-out pairs."""

    def load():
        model = models.by_formula()
        model.similarity_fn_name = "dot"
        model.prompts["passage"] = "lot "
        return model

    one_way = list(zip(models.texts(60, seed=1, longest=4), models.texts(60, seed=2, longest=6)))
    pairs = one_way + [(positive, query) for query, positive in one_way[:30]]
    passages = [positive for _, positive in pairs]
    held_out = held_out_queries(pairs)
    trained_texts = {text for pair in pairs if pair[0] not in held_out for text in pair}
    unseen = {query: dict(pairs)[query] for query in held_out if query not in trained_texts}
    output = shutil.copytree(STORED / "training-run-2-faults", tmp_path / "model")
    assert 0 < len(unseen) < len(held_out)

    other = load()
    other.append(Normalize())
    with pytest.raises(ValueError, match="same weights, but other modules"):
        fine_tune(other, pairs, output, RECIPE)

    said = []
    with patch_training(AssertionError):
        result = fine_tune(load(), pairs, output, RECIPE, say=said.append)
    assert f"on {len(held_out) - len(unseen)} evaluation queries" in said[0]
    assert "no document prompt" in said[1]
    assert result.before == pytest.approx(true_scores(load(), unseen, passages))
    assert result.after == pytest.approx(true_scores(SentenceTransformer(str(output)), unseen, passages))

    assert len(fine_tune(load(), pairs, output, RECIPE, overwrite=True).after) == len(held_out)
    assert SentenceTransformer(str(output)).prompts["document"] == "lot "
    assert (output / "notes.txt").exists()


@pytest.mark.slow
def test_an_unfinished_run_in_half_precision_begins_again(zoo, tmp_path):
    recipe = Recipe(num_negatives=0)
    expected = fine_tune(models.load(zoo).bfloat16(), PAIRS, tmp_path, recipe)
    make_unfinished(tmp_path, version=2)
    with patch_training(train_model) as train:
        assert fine_tune(models.load(zoo).bfloat16(), PAIRS, tmp_path, recipe) == expected
    assert not train.call_args.kwargs["resume_from_checkpoint"]


def test_an_unfinished_run_of_format_1_goes_on_at_one_rate(zoo, model, tmp_path):
    recipe = replace(RECIPE, epochs=5, learning_rate=1e-4)
    whole = models.load(zoo)
    fine_tune(whole, PAIRS, tmp_path, replace(recipe, embedding_learning_rate=1e-4))
    shutil.rmtree(tmp_path / ".work/checkpoints/checkpoint-15")
    make_unfinished(tmp_path, version=1)

    with pytest.raises(ValueError, match="another `embedding_learning_rate`"):
        fine_tune(models.load(zoo), PAIRS, tmp_path, replace(recipe, embedding_learning_rate=1e-3))
    resumed = models.load(zoo)
    said = []
    fine_tune(resumed, PAIRS, tmp_path, recipe, say=said.append)
    assert "one learning rate" in said[0]
    assert_same_training([weights(resumed)], (weights(model), weights(whole)), tolerance=0)
