"""An output of `mine_negatives` resumes, is reused only where that is right, and spares the user's files."""

import json
import os
import pickle
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from sentence_transformers.accelerated import mine_negatives
from sentence_transformers.accelerated.mining import teacher as teacher_stage
from sentence_transformers.accelerated.mining import texts
from sentence_transformers.accelerated.mining.candidates import CandidateStore
from sentence_transformers.accelerated.mining.output import MiningOutput
from sentence_transformers.accelerated.readers.batches import in_batches
from sentence_transformers.accelerated.readers.pairs.pair_reader import Pair

from ..support import models
from ..support.corpora import write
from .test_mining import ON_CPU, assert_same
from .test_negatives import PAIRS


def write_pairs(folder, pairs):
    write(folder / "pairs.jsonl", [{"query": query, "positive": positive} for query, positive in pairs])


@pytest.mark.slow
def test_a_kill_loses_no_scores(model, pairs, corpus, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher_stage, "_FIRST_BLOCK_PAIRS", 30)
    monkeypatch.setattr(teacher_stage, "_MOST_BLOCK_PAIRS", 50)
    output = tmp_path / "mined"
    scored_queries = []
    real_write = CandidateStore.write

    def mine(**options):
        return mine_negatives(model, pairs, corpus, 3, teacher, **ON_CPU, **options)

    def write_and_count(store, rows):
        real_write(store, rows)
        if store.folder.name.startswith("scored"):
            scored_queries.extend(rows)

    def write_until_killed(store, rows):
        write_and_count(store, rows)
        if len(scored_queries) >= 8:
            os.kill(os.getpid(), signal.SIGKILL)

    expected = mine()
    child = os.fork()
    if child == 0:
        try:
            torch.set_num_threads(1)
            CandidateStore.write = write_until_killed
            mine(output=output)
        finally:
            os._exit(1)
    _, status = os.waitpid(child, 0)
    assert status == signal.SIGKILL
    assert not (output / "negatives.parquet").exists()
    monkeypatch.setattr(CandidateStore, "write", write_and_count)
    assert_same(mine(output=output), expected)
    assert 0 < len(scored_queries) <= expected.report.queries - 8

    scored_queries.clear()
    mine(output=output, range_min=1, range_max=6)  # other rules, on the same candidates
    assert not scored_queries

    next(output.glob(".work/scored-*/*.parquet")).write_bytes(b"damaged")
    assert_same(mine(output=output), expected)

    teacher.model.classifier.weight.data.neg_()
    of_other_teacher = mine()
    assert_same(mine(output=output), of_other_teacher)
    assert of_other_teacher["negatives"] != expected["negatives"]


def test_changed_input_gives_new_rows_and_another_model_is_refused(zoo, model, pairs, corpus, tmp_path):
    output = tmp_path / "mined.parquet"
    mine_negatives(model, pairs, corpus, output=output, **ON_CPU)
    fewer = pairs.select(range(20, 2, -1))
    expected = mine_negatives(model, fewer, **ON_CPU)
    assert_same(mine_negatives(model, fewer, output=output, **ON_CPU), expected)
    assert_same(Dataset.from_pandas(pd.read_parquet(output)), expected)

    other = models.load(zoo, "gpt2")
    with pytest.raises(ValueError, match="another model"):
        mine_negatives(other, fewer, output=output, **ON_CPU)
    replaced = mine_negatives(other, fewer, output=output, overwrite=True, **ON_CPU)
    assert_same(replaced, mine_negatives(other, fewer, **ON_CPU))


def test_stored_scores_of_a_teacher_with_another_pooler_or_tokenizer_are_not_reused(model, teacher, tmp_path):
    def mine_and_check():
        rows = mine_negatives(model, PAIRS, None, 2, teacher, output=tmp_path / "out", **ON_CPU)
        positive_scores = [scores[0] for scores in rows["scores"]]
        logits = teacher.predict(PAIRS, activation_fn=torch.nn.Identity())
        np.testing.assert_allclose(positive_scores, logits, atol=1e-4)
        return positive_scores

    teacher.max_seq_length = 12
    first = mine_and_check()
    teacher.model.bert.pooler.dense.weight.data.neg_()
    second = mine_and_check()
    teacher.tokenizer.truncation_side = "left"
    third = mine_and_check()
    assert first != second != third


def test_returned_rows_stay_as_they_are_after_another_run(model, pairs, tmp_path):
    first = mine_negatives(model, pairs, ["", " "], 30, output=tmp_path / "out", **ON_CPU)
    mine_negatives(model, pairs, ["", " "], 2, output=tmp_path / "out", **ON_CPU)
    assert pickle.loads(pickle.dumps(first)).to_list() == first.to_list()
    assert all(text.strip() for negatives in first["negatives"] for text in negatives)


def test_the_input_is_never_overwritten(model, pairs, tmp_path):
    path = tmp_path / "pairs.parquet"
    pairs.to_parquet(path)
    for output in (path, tmp_path):
        with pytest.raises(FileExistsError, match=r"pairs\.parquet.* is not from this command"):
            mine_negatives(model, path, output=output, **ON_CPU)


@pytest.mark.parametrize(
    ("name", "file_name"), [("mined", "mined/negatives.parquet"), ("mined.parquet", "mined.parquet")]
)
@pytest.mark.quick_cases(1)
def test_the_output_is_never_input_and_only_its_own_files_are_deleted(model, tmp_path, name, file_name):
    data = tmp_path / "data"
    output = data / name
    write_pairs(data, PAIRS)
    mine_negatives(model, data, output=output, **ON_CPU)
    work = next(data.rglob("*.work"))
    notes = [folder / "notes.parquet" for folder in (work, work / "queries", next(work.glob("found-*")))]
    for path in notes:
        path.write_text("mine")

    write_pairs(data, PAIRS[:2])
    link = tmp_path / "link"
    link.symlink_to(data)
    assert len(mine_negatives(model, link, output=output, **ON_CPU)) == 2
    assert all(path.read_text() == "mine" for path in notes)

    mined_file = link / file_name
    for pairs, corpus in [(mined_file, None), (data, str(mined_file))]:
        with pytest.raises(ValueError, match="is the output"):
            mine_negatives(model, pairs, corpus, output=output, **ON_CPU)


def test_another_runs_output_is_read_only_if_it_is_all_that_is_named(model, tmp_path):
    data = tmp_path / "data"
    write_pairs(data, PAIRS)
    mine_negatives(model, data, output=data / "first", **ON_CPU)
    write_pairs(data, PAIRS[:2])
    (data / "model/.work").mkdir(parents=True)
    (data / "model/modules.json").write_text("[]")
    (data / "model/README.md").write_text("A model from train.")
    said = []
    assert len(mine_negatives(model, data, say=said.append, **ON_CPU)) == 2
    assert "Left out as the output of another run: 'first/negatives.parquet'." in said
    assert len(mine_negatives(model, data / "first", **ON_CPU)) == len(PAIRS)


@pytest.mark.parametrize("file_name", ["manifest.json", "texts.sqlite"])
@pytest.mark.parametrize(("output", "work"), [("out", "out/.work"), ("out.parquet", ".out.parquet.work")])
def test_another_programs_work_folder_is_left_alone(model, tmp_path, output, work, file_name):
    (tmp_path / work).mkdir(parents=True)
    (tmp_path / work / file_name).write_text(json.dumps({"version": 1}))
    with pytest.raises(FileExistsError, match="not from this command"):
        mine_negatives(model, PAIRS, output=tmp_path / output, **ON_CPU)


def test_a_second_job_is_kept_out_of_the_output(model, tmp_path):
    with MiningOutput(tmp_path).lock(), pytest.raises(RuntimeError, match="Another job is mining"):
        mine_negatives(model, PAIRS, output=tmp_path, **ON_CPU)


def test_long_texts_make_shorter_shards_and_the_same_digest(tmp_path, monkeypatch):
    def store(folder):
        folder.mkdir()
        passages = (f"{number} " * 20 for number in range(5000))
        summary = texts.store_texts(folder, [Pair("q", "p", [])], passages, {"query": "", "document": ""})
        return summary.digest, len(texts.list_shards(folder, "passages"))

    def in_small_batches(items, most_items, most_size=1000, *more):
        return in_batches(items, most_items, most_size, *more)

    digest, shard_count = store(tmp_path / "whole")
    assert shard_count == 1
    monkeypatch.setattr(texts, "_SHARD_CHARACTERS", 100_000)
    monkeypatch.setattr(texts, "in_batches", in_small_batches)
    assert store(tmp_path / "cut") == (digest, 5)
