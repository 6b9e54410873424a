"""The outputs of `mine` and `train` in each released format."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated import mine_negatives
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune, retrieval
from sentence_transformers.accelerated.mining.candidates import Results
from sentence_transformers.accelerated.readers.pairs.inputs import Pair
from sentence_transformers.sentence_transformer.modules import Normalize

from ..support import models
from ..support.reference import assert_same_training, weights

STORED = Path(__file__).parents[1] / "stored"
PAIRS = list(zip(models.texts(24, seed=1, longest=4), models.texts(24, seed=2, longest=6)))
RECIPE = {"epochs": 1, "batch_size": 8, "learning_rate": 1e-3, "temperature": 0.05, "num_negatives": 2}
RECIPE |= {"hard_term": False, "symmetric": False}

pytestmark = pytest.mark.usefixtures("one_worker")


@pytest.mark.parametrize("version", [1, 2])
def test_mined_negatives_need_no_new_work(tmp_path, version):
    output = shutil.copytree(STORED / f"negatives-{version}", tmp_path / "mined")
    stored = pd.read_parquet(output)
    with mock.patch.object(Results, "write", side_effect=AssertionError):
        rows = mine_negatives(models.by_formula(), PAIRS, num_negatives=2, output=output, devices=["cpu"])
    assert rows["negatives"] == list(map(list, stored["negatives"])) and len(rows) == 24


@pytest.mark.parametrize("change", [None, "activation", "pooler"])
def test_a_teachers_scores_of_format_1_are_reused_only_if_they_are_its_logits(model, teacher, tmp_path, change):
    def mine():
        return mine_negatives(model, PAIRS, None, 2, teacher, output=tmp_path / "out", devices=["cpu"])["scores"][:]

    if change != "activation":
        teacher.activation_fn = torch.nn.Identity()
    mine()
    (folder,) = tmp_path.glob("out/.work/scored-*")
    (folder / "teacher.json").unlink()
    for path in folder.iterdir():
        pq.write_table(pq.read_table(path).drop_columns("logits"), path)
    if change == "pooler":
        teacher.model.bert.pooler.dense.weight.data.neg_()
    with mock.patch.object(Results, "write", autospec=True, side_effect=Results.write) as write:
        positives = [scores[0] for scores in mine()]
    assert write.called == (change is not None)
    assert positives == pytest.approx(teacher.predict(PAIRS, activation_fn=torch.nn.Identity()), abs=1e-4)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_training_run_is_recognised_as_finished(tmp_path, version):
    output = shutil.copytree(STORED / f"training-run-{version}", tmp_path / "model")
    with mock.patch.object(Recipe, "fit", side_effect=AssertionError):
        outcome = fine_tune(models.by_formula(), PAIRS, output, Recipe(**RECIPE))
    stored = json.loads((STORED / f"training-run-{version}/.work/run.json").read_text())
    assert (outcome.before, outcome.after) == (stored["before"], stored["after"])


def test_a_run_of_format_2_that_missed_a_column_of_negatives_opens_or_is_replaced(tmp_path):
    output = shutil.copytree(STORED / "training-run-2", tmp_path / "model")
    pairs = [{"query": query, "positive": text, "hard_negatives": [f"lot lot {query}"]} for query, text in PAIRS]
    with mock.patch.object(Recipe, "fit", side_effect=InterruptedError):
        assert fine_tune(models.by_formula(), pairs, output, Recipe(**RECIPE)).after
        with pytest.raises(InterruptedError):
            fine_tune(models.by_formula(), pairs, output, Recipe(**RECIPE), overwrite=True)


def test_a_run_with_the_faults_of_format_2_gets_true_scores_or_is_replaced(tmp_path):
    """It scored a dot-product model by cosine, left out its passage prompt, and trained on reversed held-out pairs."""

    def load():
        model = models.by_formula()
        model.similarity_fn_name, model.prompts["passage"] = "dot", "lot "
        return model

    def true_scores(model):
        found = model.similarity(model.encode([*kept]), model.encode(passages))
        ranks = [(row > row[passages.index(kept[query])]).sum().item() for query, row in zip(kept, found)]
        return [1 / math.log2(rank + 2) if rank < 10 else 0 for rank in ranks]

    one_way = list(zip(models.texts(60, seed=1, longest=4), models.texts(60, seed=2, longest=6)))
    pairs = one_way + [pair[::-1] for pair in one_way[:30]]
    passages = [positive for _, positive in pairs]
    held_out = retrieval.held_out(lambda: (Pair(*pair, []) for pair in pairs)).queries
    trained = {text for pair in pairs if pair[0] not in held_out for text in pair}
    kept = {query: dict(pairs)[query] for query in held_out if query not in trained}
    output = shutil.copytree(STORED / "training-run-2-faults", tmp_path / "model")
    assert 0 < len(kept) < len(held_out)

    other = load()
    other.append(Normalize())
    with pytest.raises(ValueError, match="same weights, but other modules"):
        fine_tune(other, pairs, output, Recipe(**RECIPE))
    with mock.patch.object(Recipe, "fit", side_effect=AssertionError):
        outcome = fine_tune(load(), pairs, output, Recipe(**RECIPE), say=(said := []).append)
    assert f"on {len(held_out) - len(kept)} evaluation queries" in said[0] and "no document prompt" in said[1]
    assert outcome.before == pytest.approx(true_scores(load()))
    assert outcome.after == pytest.approx(true_scores(SentenceTransformer(str(output))))

    assert len(fine_tune(load(), pairs, output, Recipe(**RECIPE), overwrite=True).after) == len(held_out)
    assert SentenceTransformer(str(output)).prompts["document"] == "lot " and (output / "notes.txt").exists()


def test_an_unfinished_run_in_half_precision_begins_again(zoo, tmp_path):
    expected = fine_tune(models.load(zoo).bfloat16(), PAIRS, tmp_path, Recipe(num_negatives=0))
    state = json.loads((path := tmp_path / ".work/run.json").read_text())
    del state["after"]
    path.write_text(json.dumps(state | {"version": 2}))
    with mock.patch.object(Recipe, "fit", autospec=True, side_effect=Recipe.fit) as fit:
        assert fine_tune(models.load(zoo).bfloat16(), PAIRS, tmp_path, Recipe(num_negatives=0)) == expected
    assert not fit.call_args.kwargs["resume_from_checkpoint"]


def test_an_unfinished_run_of_format_1_goes_on_at_one_rate(zoo, model, tmp_path):
    recipe = Recipe(**RECIPE | {"epochs": 5, "learning_rate": 1e-4})
    one_rate = replace(recipe, embedding_learning_rate=1e-4)
    fine_tune(whole := models.load(zoo), PAIRS, tmp_path / "out", one_rate)
    shutil.rmtree(tmp_path / "out/.work/checkpoints/checkpoint-15")
    state = json.loads((path := tmp_path / "out/.work/run.json").read_text())
    del state["after"], state["settings"]["embedding_learning_rate"]
    path.write_text(json.dumps(state | {"version": 1}))

    with pytest.raises(ValueError, match="another embedding_learning_rate"):
        fine_tune(models.load(zoo), PAIRS, tmp_path / "out", replace(recipe, embedding_learning_rate=1e-3))
    fine_tune(resumed := models.load(zoo), PAIRS, tmp_path / "out", recipe, say=(said := []).append)
    assert "one learning rate" in said[0]
    assert_same_training([weights(resumed)], (weights(model), weights(whole)), tolerance=0)
