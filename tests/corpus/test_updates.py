"""Running the job again: after edits, kills and damage."""

import itertools
import os
import random
import shutil
import signal
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sentence_transformers.accelerated.corpus import database, parts
from sentence_transformers.accelerated.storage.folder import Folder

from ..support import corpora, models
from ..support.corpora import EDITS, assert_holds, changes, counts, edited, manifest, shard, vectors, write


@pytest.fixture
def model():
    """These tests are not about the model, and this one costs nothing to start."""
    return models.by_formula()


def test_an_unchanged_corpus_touches_no_part(job, output):
    job()
    before = {path: path.stat().st_mtime_ns for path in output.glob("*.parquet")}
    assert counts(job()) == (0, 90, 0)
    assert {path: path.stat().st_mtime_ns for path in output.glob("*.parquet")} == before


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.quick_cases(1)
def test_other_files_of_changes(job, rows, inputs, tmp_path, suffix):
    job()
    shard(inputs, edited(rows))
    path = tmp_path / f"changes.{suffix}"
    job(changes=path)
    frame = pd.read_csv(path, dtype=str) if suffix == "csv" else pd.read_parquet(path)
    assert dict(zip(frame["id"], frame["change"])) == EDITS


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.quick_cases(1)
def test_any_series_of_edits_gives_the_fresh_result(job, model, inputs, tmp_path, output, monkeypatch, seed):
    monkeypatch.setattr(parts, "_PART_BYTES", 1000)
    rng = random.Random(seed)
    texts = models.texts(25)
    before = {}
    for _ in range(5):
        now = {name: value for name, value in before.items() if rng.random() < 0.8}
        now |= {str(rng.randrange(40)): (rng.choice(texts), rng.choice("ab")) for _ in range(rng.randint(4, 20))}
        rows = [{"id": name, "text": text, "tag": tag} for name, (text, tag) in now.items()]
        shard(inputs, rng.sample(rows, len(rows)))
        report = job(keep_columns="tag", changes=tmp_path / "changes.jsonl")
        assert_holds(output, model, rows)
        assert dict(pd.read_parquet(output)[["id", "tag"]].values) == {name: tag for name, (_, tag) in now.items()}
        known_texts = {text for text, _ in before.values()}
        new = len([text for text, _ in now.values() if text not in known_texts])
        assert counts(report) == (new, len(now) - new, len(before.keys() - now.keys()))
        expected = {name: "changed" if name in now else "removed" for name, _ in now.items() ^ before.items()}
        assert changes(tmp_path / "changes.jsonl") == expected
        before = now


def killed(run, names, at):
    """Run in a child that gets SIGKILL at its `at`-th call of these methods of `Folder`. Return whether it did."""
    pid = os.fork()
    if pid == 0:
        calls = itertools.count(1)

        def deadly(method):
            def call(*args, **kwargs):
                if next(calls) == at:
                    os.kill(os.getpid(), signal.SIGKILL)
                return method(*args, **kwargs)

            return call

        try:
            for name in names:
                setattr(Folder, name, deadly(getattr(Folder, name)))
            run()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def test_a_kill_keeps_the_finished_part_of_one_large_file(job, model, tmp_path, output):
    rows = corpora.documents(4000)
    path = write(tmp_path / "large.jsonl.gz", rows)
    assert killed(lambda: job(inputs=path, pool=None, devices=["cpu"]), ["writing"], at=6)
    kept = len(vectors(output))
    assert 500 < kept < 4000 and not manifest(output)["complete"]
    assert counts(job(inputs=path)) == (4000 - kept, kept, 0)
    assert_holds(output, model, rows)


@pytest.mark.slow
def test_a_kill_at_any_step_of_an_update_loses_no_vector_and_no_change(job, model, rows, inputs, tmp_path, output):
    job()
    before = vectors(output)
    listed = tmp_path / "changes.jsonl"
    shutil.copytree(output, tmp_path / "before")
    rows = edited(rows)
    shard(inputs, rows)
    for at in itertools.count(1):
        shutil.rmtree(output)
        shutil.copytree(tmp_path / "before", output)
        if not killed(lambda: job(pool=None, devices=["cpu"], changes=listed), ["writing", "move", "remove"], at):
            break
        assert set(pq.read_table(output)["id"].to_pylist()) >= before.keys() - EDITS.keys()
        if manifest(output)["complete"]:
            assert vectors(output).keys() == before.keys()
        assert job(changes=listed).encoded == (6 if at <= 2 else 0)
        assert_holds(output, model, rows)
        assert changes(listed) == EDITS
    assert at > 8


@pytest.mark.parametrize("harm", ["deleted part", "damaged part", "no log"])
@pytest.mark.quick_cases(1)
def test_a_harmed_output_is_made_whole(job, model, rows, output, harm):
    job()
    part = next(output.glob("*.parquet"))
    if harm == "no log":
        shutil.rmtree(output / "_job")
    elif harm == "deleted part":
        part.unlink()
    else:
        part.write_bytes(part.read_bytes()[:-20])
    assert (job().encoded == 0) == (harm == "no log")
    assert_holds(output, model, rows)


def test_a_join_that_cannot_spill_gets_more_memory(job, model, rows, output, monkeypatch):
    monkeypatch.setattr(database, "_LEAST_MEMORY", 1 << 20)
    monkeypatch.setattr(database, "_MEMORY_PER_THREAD", 1 << 20)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="more memory"):
        patch.setattr(database, "_MOST_DOUBLINGS", 0)
        job()
    job()
    assert_holds(output, model, rows)


def test_only_the_statement_that_needs_more_memory_gets_it(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_LEAST_MEMORY", 8 << 20)
    monkeypatch.setattr(database, "_MEMORY_PER_THREAD", 8 << 20)
    limit = "SELECT current_setting('memory_limit')"
    hungry = "SELECT len(list(range)) FROM range(2_000_000)"
    with database.open_database(tmp_path) as opened:
        before = opened.execute(limit)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="more memory"):
            patch.setattr(database, "_MOST_DOUBLINGS", 0)
            opened.execute(hungry)
        assert opened.fetch_number(hungry) == 2_000_000
        assert opened.execute(limit) == before


def test_any_carried_type_survives_an_update(job, tmp_path, output):
    columns = {
        "uuid": pa.array([b"0123456789abcdef", None, b"fedcba9876543210"], pa.uuid()),
        "wide": pa.array([Decimal("1.5"), Decimal(10**40), None], pa.decimal256(50, 1)),
        "halves": pa.FixedSizeListArray.from_arrays(pa.array(np.arange(6, dtype=np.float16)), 2),
        "keys": pa.array([{"": 1, "a": 2, "A": 3}] * 3),
    }
    table = pa.table({"id": ["a", "b", "c"], "text": ["bap", "bar", "bes"], **columns})
    for some in (table, table[1:]):
        pq.write_table(some, tmp_path / "typed.parquet")
        job(inputs=tmp_path / "typed.parquet", keep_columns=list(columns))
    assert pq.read_table(output, columns=list(columns)).to_pylist() == table[1:].select(list(columns)).to_pylist()


def test_ids_that_become_text_are_listed_as_changed(job, tmp_path):
    for ids in ([1, 2], [1, 2, "x"]):
        path = write(tmp_path / "ids.jsonl", [{"id": each, "text": "bap"} for each in ids])
        job(inputs=path, changes=tmp_path / "changes.jsonl")
    assert changes(tmp_path / "changes.jsonl") == dict.fromkeys(["1", "2", "x"], "changed")
