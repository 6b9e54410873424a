"""The outputs of `mine` in each released format."""

import shutil
from pathlib import Path
from unittest import mock

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from sentence_transformers.accelerated import mine_negatives
from sentence_transformers.accelerated.mining.candidates import CandidateStore
from sentence_transformers.accelerated.mining.faiss_index import FaissSettings

from ..support import models

STORED = Path(__file__).parents[1] / "stored"
PAIRS = list(zip(models.texts(24, seed=1, longest=4), models.texts(24, seed=2, longest=6)))


@pytest.mark.parametrize("version", [1, 2])
def test_mined_negatives_need_no_new_work(tmp_path, version):
    output = shutil.copytree(STORED / f"negatives-{version}", tmp_path / "mined")
    stored = pd.read_parquet(output)
    with mock.patch.object(CandidateStore, "write", side_effect=AssertionError):
        rows = mine_negatives(models.by_formula(), PAIRS, num_negatives=2, output=output, devices=["cpu"])
    assert len(rows) == 24
    assert rows["negatives"] == [list(negatives) for negatives in stored["negatives"]]


def test_a_faiss_index_keeps_the_name_under_which_its_candidates_are_stored():
    assert FaissSettings("HNSW32", "efSearch=8").stored_name == "Faiss(description='HNSW32', parameters='efSearch=8')"


@pytest.mark.parametrize("change", [None, "activation", "pooler"])
def test_a_teachers_scores_of_format_1_are_reused_only_if_they_are_its_logits(model, teacher, tmp_path, change):
    def mine():
        return mine_negatives(model, PAIRS, None, 2, teacher, output=tmp_path / "out", devices=["cpu"])

    if change != "activation":
        teacher.activation_fn = torch.nn.Identity()
    mine()
    (folder,) = tmp_path.glob("out/.work/scored-*")
    (folder / "teacher.json").unlink()
    for path in folder.iterdir():
        pq.write_table(pq.read_table(path).drop_columns("logits"), path)
    if change == "pooler":
        teacher.model.bert.pooler.dense.weight.data.neg_()

    with mock.patch.object(CandidateStore, "write", autospec=True, side_effect=CandidateStore.write) as write:
        positive_scores = [scores[0] for scores in mine()["scores"]]
    assert write.called == (change is not None)
    assert positive_scores == pytest.approx(teacher.predict(PAIRS, activation_fn=torch.nn.Identity()), abs=1e-4)
