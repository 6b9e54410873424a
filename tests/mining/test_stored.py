"""The outputs of `mine` and `train` in each released format."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from sentence_transformers.accelerated import mine_negatives
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune
from sentence_transformers.accelerated.mining.candidates import Results

from ..support import models
from ..support.reference import assert_same_training, weights

STORED = Path(__file__).parents[1] / "stored"
PAIRS = list(zip(models.texts(24, seed=1, longest=4), models.texts(24, seed=2, longest=6)))
RECIPE = {"epochs": 1, "batch_size": 8, "learning_rate": 1e-3, "temperature": 0.05, "num_negatives": 2}
RECIPE |= {"hard_term": False, "symmetric": False}


def test_mined_negatives_of_format_1_need_no_new_work(tmp_path):
    output = shutil.copytree(STORED / "negatives-1", tmp_path / "mined")
    stored = pd.read_parquet(output)
    with mock.patch.object(Results, "write", side_effect=AssertionError):
        rows = mine_negatives(models.by_formula(), PAIRS, num_negatives=2, output=output, devices=["cpu"])
    assert rows["negatives"] == list(map(list, stored["negatives"])) and len(rows) == 24


@pytest.mark.parametrize("version", [1, 2])
def test_a_training_run_is_recognised_as_finished(tmp_path, version):
    output = shutil.copytree(STORED / f"training-run-{version}", tmp_path / "model")
    with mock.patch.object(Recipe, "fit", side_effect=AssertionError):
        outcome = fine_tune(models.by_formula(), PAIRS, output, Recipe(**RECIPE))
    assert len(outcome.before) == len(outcome.after) == 2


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
