"""Independent tasks, and a launcher's ranks, make the output that one process makes."""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as some
from sentence_transformers.accelerated import encode_corpus
from sentence_transformers.accelerated.corpus import parts
from sentence_transformers.accelerated.readers import tables
from sentence_transformers.accelerated.readers.shards import Shard, share_of

from ..support import models
from ..support.corpora import EDITS, assert_holds, changes, counts, edited, manifest, shard, vectors, write


@settings(max_examples=60, deadline=None, derandomize=True)
@given(some.lists(some.integers(0, 1000), min_size=1, max_size=6), some.integers(1, 5), some.integers(1, 3))
def test_each_row_has_one_reader(sizes, tasks, ranks):
    shards = [Shard(str(number), size, "", "csv", None, number=number) for number, size in enumerate(sizes)]
    taken = []
    for task, rank in itertools.product(range(tasks), range(ranks)):
        for piece in share_of(share_of(shards, task, tasks), rank, ranks):
            taken += [(piece.number, row) for row in range(40) if piece.takes(row)]
    assert sorted(taken) == [(number, row) for number in range(len(sizes)) for row in range(40)]


@pytest.mark.parametrize(("count", "first"), [(2, 0), (5, 1)])
@pytest.mark.quick_cases(1)
def test_tasks_in_any_order_make_and_update_one_output(job, model, rows, inputs, tmp_path, output, count, first):
    for corpus, encoded in ((rows, 90), (edited(rows), 6)):
        shard(inputs, corpus)
        reports = []
        for task in random.Random(0).sample(range(first, first + count), count):
            reports.append(job(task=f"{task}/{count}", changes=tmp_path / "changes.jsonl"))
            assert reports[-1].complete == manifest(output)["complete"] == (len(reports) == count)
        assert sum(report.encoded for report in reports) == encoded
        assert_holds(output, model, corpus)
    assert changes(tmp_path / "changes.jsonl") == EDITS
    assert job(task=f"1/{count}").encoded == 0
    assert_holds(output, model, corpus)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("int8", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_tasks_at_the_same_time(job, zoo, rows, inputs, tmp_path, output, dtype):
    copies = [models.load(zoo) for _ in range(4)]
    pools = [each.start_multi_process_pool(["cpu"]) for each in copies]
    for corpus in (rows, edited(rows)):
        shard(inputs, corpus)
        with ThreadPoolExecutor(4) as threads:
            runs = [threads.submit(job, model=copies[i], pool=pools[i], task=(i, 4), dtype=dtype) for i in range(4)]
        reports = [run.result() for run in runs]
        assert any(report.complete for report in reports) and manifest(output)["complete"]
        job(output=tmp_path / "alone", dtype=dtype)
        found = vectors(output)
        expected = vectors(tmp_path / "alone")
        assert found.keys() == expected.keys()
        for name, vector in expected.items():
            np.testing.assert_allclose(found[name], vector.astype(float), atol=1 if dtype == "int8" else 1e-5)
    for pool in pools:
        pool.stop()


def test_an_id_that_two_tasks_have_is_found_by_the_last(job, rows, inputs, output):
    write(inputs / "1.jsonl", rows[:1])
    with pytest.raises(ValueError, match="'000' repeats"):
        for task in range(3):
            job(task=(task, 3))
    assert not manifest(output)["complete"]


@pytest.mark.parametrize("layout", ["shards", "one file", "data set"])
@pytest.mark.quick_cases(1)
def test_ranks_divide_the_input(two, zoo, model, rows, inputs, output, layout):
    def run(corpus):
        source = Dataset.from_list(corpus) if layout == "data set" else inputs
        with mock.patch.object(tables, "open_for_reading", wraps=tables.open_for_reading) as opened:
            report = encode_corpus(models.load(zoo), source, output, "id")
        return counts(report), {call.args[1] for call in opened.call_args_list}

    for corpus, expected in ((rows, (90, 0, 0)), (edited(rows), (6, 85, 3))):
        shard(inputs, corpus, ["jsonl"] * (4 if layout == "shards" else 1))
        (first, mine), (second, theirs) = two.run(lambda corpus=corpus: run(corpus))
        assert first == second == expected
        if layout == "shards":
            assert (len(mine), len(theirs), mine & theirs) == (2, 2, set())
        assert_holds(output, model, corpus)


def test_a_bad_row_is_an_error_on_every_rank(two, zoo, inputs, output):
    write(inputs / "3.jsonl", [{"id": "x", "text": None}])
    for error in two.errors(lambda: encode_corpus(models.load(zoo), inputs, output, "id")):
        assert "3.jsonl, row 0" in str(error)
    reports = two.run(lambda: encode_corpus(models.load(zoo), inputs, output, "id", dtype="int8", on_error="skip"))
    assert [(report.encoded, report.rejected) for report in reports] == [(90, 1)] * 2


def test_tasks_on_different_datasets_do_not_complete_each_other(job, rows):
    changed = [{**row, "text": row["text"] + " bap"} for row in rows]
    job(inputs=Dataset.from_list(rows), task="0/2")
    assert not job(inputs=Dataset.from_list(changed), task="1/2").complete


def test_the_digest_by_which_tasks_know_their_job_is_that_of_earlier_releases(job, rows, tmp_path, output):
    path = write(tmp_path / "a.jsonl", rows)
    os.utime(path, (1_000_000_000, 1_000_000_000))
    job(inputs=path, keep_columns="text")
    assert manifest(output)["run"]["input"] == "aa85dffaaa37a7098116105bede3a77c"


def test_a_job_that_another_overtakes_leaves_no_repeated_ids(job, model, rows, output, monkeypatch):
    flush = parts.PartWriter.flush

    def overtaken(writer):
        monkeypatch.undo()
        job(pool=None, devices=["cpu"])
        flush(writer)
        assert_holds(output, model, rows)

    monkeypatch.setattr(parts.PartWriter, "flush", overtaken)
    assert job().complete
    assert_holds(output, model, rows)
