"""The outputs of `mine` and `train` in each released format."""

import shutil
from pathlib import Path
from unittest import mock

import pandas as pd
from sentence_transformers.accelerated import mine_negatives
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune
from sentence_transformers.accelerated.mining.candidates import Results

from ..support import models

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


def test_a_training_run_of_format_1_is_recognised_as_finished(tmp_path):
    output = shutil.copytree(STORED / "training-run-1", tmp_path / "model")
    with mock.patch.object(Recipe, "fit", side_effect=AssertionError):
        outcome = fine_tune(models.by_formula(), PAIRS, output, Recipe(**RECIPE))
    assert len(outcome.before) == len(outcome.after) == 2
