"""The outputs of `train` in each released format."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune
from sentence_transformers.accelerated.finetuning.run.state import RUN_FORMAT, RunState
from sentence_transformers.accelerated.finetuning.selection import validation
from sentence_transformers.accelerated.finetuning.training.fit_call import train_model
from sentence_transformers.accelerated.utils.fingerprint import lasting_digest
from sentence_transformers.sentence_transformer.modules import Normalize

from ..support import models
from ..support.reference import assert_same_training, weights
from .helpers import Stop, learnable_pairs, patch_training, read_report
from .test_leaks import held_out_queries

STORED = Path(__file__).parents[1] / "stored"
PAIRS = list(zip(models.texts(24, seed=1, longest=4), models.texts(24, seed=2, longest=6)))
RECIPE = Recipe(
    epochs=1,
    batch_size=8,
    learning_rate=1e-3,
    temperature=0.05,
    num_negatives=2,
    hard_term=False,
    symmetric=False,
    select="last",
)


def read_state(output):
    return json.loads((output / ".work/run.json").read_text())


def copy_unfinished(tmp_path, version):
    """Copy a run that format 3 has left after 10 of its 15 steps, and make it look like one of this version."""
    output = shutil.copytree(STORED / "training-run-3-unfinished", tmp_path / "model")
    if version < 3:
        state = {**read_state(STORED / f"training-run-{version}"), "files": []}
        state["settings"]["epochs"] = 5
        del state["after"]
        (output / ".work/run.json").write_text(json.dumps(state))
    return output


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_a_training_run_is_recognised_as_finished(tmp_path, version):
    original = STORED / f"training-run-{version}"
    output = shutil.copytree(original, tmp_path / "model")
    with patch_training(AssertionError):
        result = fine_tune(models.by_formula(), PAIRS, output, RECIPE)
        assert fine_tune(models.by_formula(), PAIRS, output, RECIPE) == result  # from the state that the first wrote
    stored = read_state(original)
    assert result.before == stored["before"]
    assert result.after == stored["after"]


def test_a_finished_run_of_format_3_opens_with_the_arguments_of_its_day(tmp_path):
    output = shutil.copytree(STORED / "training-run-3", tmp_path / "model")
    model = models.by_formula()
    with patch_training(AssertionError):
        assert (
            fine_tune(model, PAIRS, output, replace(RECIPE, epochs=None, temperature=None, select="best")).choice
            is None
        )
    assert torch.equal(weights(model), weights(SentenceTransformer(str(output))))
    with pytest.raises(ValueError, match="another `matryoshka`"):
        fine_tune(models.by_formula(), PAIRS, output, replace(RECIPE, matryoshka=[2]))


def test_a_report_has_the_keys_of_its_format(tmp_path):
    fine_tune(models.by_formula(), PAIRS, tmp_path, RECIPE)
    stored = read_report(STORED / "training-run-4")
    report = read_report(tmp_path)
    assert report.keys() == stored.keys()
    assert [report[name].keys() >= stored[name].keys() for name in ("choice", "settings", "change")] == [True] * 3


def test_the_state_is_written_as_it_was_read():
    stored = read_state(STORED / "training-run-5")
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


def test_an_unfinished_run_in_half_precision_begins_again(tmp_path):
    output = copy_unfinished(tmp_path, version=2)
    state = read_state(output)
    state["settings"]["model"] = lasting_digest(models.by_formula().bfloat16())
    (output / ".work/run.json").write_text(json.dumps(state))
    with patch_training(train_model) as train:
        fine_tune(models.by_formula().bfloat16(), PAIRS, output, replace(RECIPE, epochs=5))
    assert not train.call_args.kwargs["resume_from_checkpoint"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_unfinished_run_goes_on_to_the_weights_that_its_release_gave(tmp_path, version):
    output = copy_unfinished(tmp_path, version)
    recipe = replace(RECIPE, epochs=5)
    with pytest.raises(ValueError, match="another `learning_rate`"):
        fine_tune(models.by_formula(), PAIRS, output, replace(recipe, learning_rate=0.1))
    said = []
    with patch_training(train_model) as train:
        fine_tune(models.by_formula(), PAIRS, output, recipe, say=said.append)
    assert train.call_args.kwargs["resume_from_checkpoint"]
    assert ("one learning rate" in " ".join(said)) == (version == 1)
    (expected,) = load_file(STORED / "training-run-3-unfinished/expected.safetensors").values()
    trained = weights(SentenceTransformer(str(output)))
    assert_same_training([trained], (weights(models.by_formula()), expected.flatten()))
    assert not (output / ".work/mined").exists()


def test_an_unfinished_run_of_format_4_keeps_its_schedule_and_its_mined_order(tmp_path):
    output = shutil.copytree(STORED / "training-run-4-unfinished", tmp_path / "model")
    model = models.by_formula()
    with patch_training(train_model) as train:
        fine_tune(model, learnable_pairs(100), output, Recipe(epochs=3, batch_size=4, select="last"))
    assert train.call_args.kwargs["resume_from_checkpoint"]
    (expected,) = load_file(output / "expected.safetensors").values()
    assert_same_training([weights(model)], (weights(models.by_formula()), expected))


def test_a_run_of_format_4_is_validated_on_the_scale_of_its_stored_scores(model, tmp_path):
    def limits_sharpness():
        spy = mock.patch.object(validation, "limit_sharpness", wraps=validation.limit_sharpness)
        with spy as limit, patch_training(Stop), pytest.raises(Stop):
            fine_tune(model, learnable_pairs(60), tmp_path)
        return limit.called

    assert limits_sharpness()
    (tmp_path / ".work/run.json").write_text(json.dumps({**read_state(tmp_path), "version": 4}))
    assert not limits_sharpness()
