"""The user's files, the vectors and the list of changes outlast slips, retries and damage."""

import json
import random
import shutil
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from sentence_transformers.accelerated import encode_corpus
from sentence_transformers.accelerated.corpus import calibration, load_ranges

from ..support import corpora, models
from ..support.corpora import EDITS, assert_holds, changes, counts, edited, manifest, shard, vectors, write

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def model():
    """The model of the stored outputs, which also costs nothing to start."""
    return models.by_formula()


@pytest.fixture
def listed(tmp_path):
    return tmp_path / "changes.jsonl"


def with_a_flipped_bit(content, vector):
    at = content.index(vector.tobytes()) + 3
    return content[:at] + bytes([content[at] ^ 0x40]) + content[at + 1 :]


def test_only_the_jobs_own_files_are_deleted(job, rows, inputs, output):
    names = ["_job/submit.sh", ".notes.tmp", "_job/.notes.tmp", "_job/my.keys", "_job/task-list.json", "_job/logs/a"]
    for name in names:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_text("mine")
    job()
    backup = Path(shutil.copy(next(output.glob("*.parquet")), output / "_job"))
    litter = [output / ".0123456789ab.tmp", output / "_job" / "0123456789ab.keys"]
    for path in litter:
        path.touch()
    job(inputs=shard(inputs, edited(rows)))
    job(dtype="float16", overwrite=True)
    assert [(output / name).read_text() for name in names] == ["mine"] * 6 and backup.exists()
    assert not any(path.exists() for path in litter)


@pytest.mark.parametrize("tasks", [1, 2])
def test_removing_much_of_the_output_needs_a_flag(job, model, rows, inputs, output, tasks):
    job()
    with pytest.raises(ValueError, match=r"remove 60 of the 90 documents.*--allow-removal"):
        for task in range(tasks):
            job(inputs=inputs / "1.jsonl", task=(task, tasks), overwrite=True)
    assert_holds(vectors(output), model, rows)
    assert manifest(output)["complete"] == (tasks == 1)
    assert job(inputs=inputs / "1.jsonl", task=(tasks - 1, tasks), allow_removal=True).removed == 60
    assert_holds(output, model, rows[30:60])


def test_a_fifth_or_a_handful_may_go_unasked(job, rows, inputs, tmp_path):
    job()
    with pytest.raises(ValueError, match="remove 19 of"):
        job(inputs=shard(inputs, rows[19:]))
    assert job(inputs=shard(inputs, rows[18:])).removed == 18
    assert job(inputs=shard(inputs, rows[:13]), output=tmp_path / "small").removed == 0
    assert job(inputs=shard(inputs, rows[:3]), output=tmp_path / "small").removed == 10


def test_rejected_documents_and_other_columns_are_guarded_too(job, model, rows, inputs, output):
    job()
    with pytest.raises(ValueError, match="remove 60 of"):
        job(inputs=inputs / "1.jsonl", id_column=None, overwrite=True)
    (inputs / "2.csv.gz").write_bytes(b"")
    with pytest.raises(ValueError, match=r"2\.csv\.gz, row 0: the file is damaged"):
        job()
    with pytest.raises(ValueError, match=r"remove 30 of .* rejects them"):
        job(on_error="skip")
    assert_holds(output, model, rows)


def test_the_vectors_of_an_unfinished_first_run_are_guarded(job, inputs):
    assert job(task="0/2").encoded > 20
    with pytest.raises(ValueError, match="--allow-removal"):
        job(inputs=write(inputs / "3.jsonl", [{"id": "x", "text": "bap"}]))


def test_a_retry_keeps_the_list_of_changes(job, rows, inputs, tmp_path, listed):
    job()
    shard(inputs, edited(rows))
    for _ in range(3):
        job(changes=listed)
        assert changes(listed) == EDITS
    job(changes=tmp_path / "next.jsonl")
    assert changes(tmp_path / "next.jsonl") == {}


@pytest.mark.parametrize(("seed", "turns_without_prompt"), [(0, 3), (1, 6)])
@pytest.mark.quick_cases(1)
def test_changes_since_any_revision_are_the_rows_that_differ(job, inputs, output, listed, seed, turns_without_prompt):
    rng = random.Random(seed)
    texts = models.texts(3)
    known = {0: {}}
    options = {"keep_columns": "tag", "overwrite": True, "prompt": ""}
    for turn in range(6):
        options["prompt"] = "bap " if turn >= turns_without_prompt else ""
        now = {name: (rng.choice(texts), rng.choice("aab"), options["prompt"]) for name in rng.sample(range(14), 10)}
        write(inputs / "a.jsonl", [{"id": name, "text": text, "tag": tag} for name, (text, tag, _) in now.items()])
        report = job(inputs=inputs / "a.jsonl", **options)
        known[report.revision] = now
    for revision, before in known.items():
        job(inputs=inputs / "a.jsonl", changes=listed, changes_since=revision, **options)
        differing = {name for name, _ in now.items() ^ before.items()}
        assert changes(listed) == {name: "changed" if name in now else "removed" for name in differing}
    with pytest.raises(ValueError, match="only at revision"):
        job(inputs=inputs / "a.jsonl", changes=listed, changes_since=99, **options)


@pytest.mark.parametrize("harm", ["deleted", "cut"])
def test_an_id_that_left_while_its_part_was_damaged_is_listed(job, rows, inputs, output, listed, harm):
    job()
    (part,) = output.glob("*.parquet")
    if harm == "deleted":
        part.unlink()
    else:
        part.write_bytes(part.read_bytes()[:-20])
    assert job(inputs=shard(inputs, rows[1:]), changes=listed).removed == 1
    assert changes(listed) == {row["id"]: "changed" for row in rows} | {"000": "removed"}


def test_a_list_that_could_lack_an_id_is_refused(job, rows, inputs, output, listed):
    first = job().revision
    job(inputs=shard(inputs, rows[1:]))
    next(output.glob("_job/*.changes")).unlink()
    with pytest.raises(ValueError, match=r"is missing.*--changes-since 0"):
        job(changes=listed, changes_since=first)
    for path in (*output.glob("*.parquet"), *output.glob("_job/*.ids")):
        path.unlink()
    with pytest.raises(ValueError, match="ids of a lost part"):
        job(changes=listed)
    job(changes=listed, changes_since=0)
    assert changes(listed) == {row["id"]: "changed" for row in rows[1:]}


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_flipped_bit_is_found_and_mended(job, model, rows, output, tasks):
    job()
    (part,) = output.glob("*.parquet")
    part.write_bytes(with_a_flipped_bit(part.read_bytes(), vectors(output)["007"]))
    assert sum(job(task=(task, tasks)).encoded for task in range(tasks)) == 90
    assert_holds(output, model, rows)
    assert counts(job()) == (0, 90, 0)


def test_a_part_in_a_store_is_checked_when_it_is_read(job, model, rows, inputs, tmp_path):
    system = fsspec.filesystem("memory")
    root = f"/{tmp_path.name}"
    job(output=f"memory://{root}")
    (part,) = system.glob(f"{root}/*.parquet")
    system.pipe_file(part, with_a_flipped_bit(system.cat_file(part), vectors(root, filesystem=system)["007"]))
    assert counts(job(inputs=shard(inputs, rows[1:]), output=f"memory://{root}")) == (89, 0, 1)
    assert_holds(vectors(root, filesystem=system), model, rows[1:])
    system.rm(root, recursive=True)


@pytest.mark.parametrize("name", ["_manifest.json", "_job/revision-00000002.json", "_job/reported.json"])
@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": "sentence-transformers-accelerated corpus"}', None])
@pytest.mark.quick_cases(3)
def test_a_lost_record_is_made_again(job, model, rows, inputs, output, listed, name, content):
    job()
    if content is None:
        (output / name).unlink()
    else:
        (output / name).write_bytes(content)
    rows = edited(rows)
    shard(inputs, rows)
    assert counts(job(changes=listed)) == (6, 85, 3)
    assert changes(listed) == EDITS
    assert_holds(output, model, rows)


def test_vectors_of_an_unknown_model_are_not_replaced_unasked(job, model, rows, output):
    job()
    shutil.rmtree(output / "_job")
    (output / "_manifest.json").write_bytes(b"")
    with pytest.raises(FileExistsError, match="--overwrite"):
        job()
    job(overwrite=True)
    assert_holds(output, model, rows)


def stored_job(name, tmp_path, output):
    shutil.copytree(STORED / name, output)
    path = write(tmp_path / "a.jsonl", corpora.documents(7)[1:])
    return partial(encode_corpus, models.by_formula(), path, output, "id", devices=["cpu"])


def test_an_output_of_format_1_is_checked_and_loses_no_file(model, tmp_path, output, listed):
    job = stored_job("corpus-1", tmp_path, output)
    (part,) = output.glob("*.parquet")
    part.write_bytes(with_a_flipped_bit(part.read_bytes(), vectors(output)["003"]))
    (output / "_job" / "submit.sh").touch()
    log = output / "_job" / "revision-00000002.json"
    log.write_text(json.dumps(json.loads(log.read_text()) | {"obsolete": ["_job/submit.sh"]}))
    assert counts(job(changes=listed)) == (6, 0, 1)
    assert changes(listed) == {f"00{row}": "changed" if row else "removed" for row in range(7)}
    assert_holds(output, model, corpora.documents(7)[1:])
    assert (output / "_job" / "submit.sh").exists()


def test_an_output_of_format_2_is_updated_with_its_history(model, tmp_path, output, listed):
    assert counts(stored_job("corpus-2", tmp_path, output)(changes=listed, changes_since=2)) == (1, 5, 1)
    assert changes(listed) == {"000": "removed", "005": "changed", "006": "changed"}
    assert_holds(output, model, corpora.documents(7)[1:])


def sorted_by_topic(count):
    """Each word is a topic, whose vectors lie close together."""
    words = [models.WORDS[row * 8 // count] for row in range(count)]
    return [{"id": row, "text": f"{word} " * 30 + " ".join(str(row))} for row, word in enumerate(words)]


@pytest.mark.parametrize("tasks", [1, 3])
def test_int8_is_calibrated_on_all_of_a_sorted_corpus(job, model, inputs, output, monkeypatch, tasks):
    monkeypatch.setattr(calibration, "CALIBRATION_ROWS", 100)
    rows = sorted_by_topic(800)
    for task in range(tasks):
        job(inputs=shard(inputs, rows, ["jsonl"] * tasks), dtype="int8", task=(task, tasks))
    expected = model.encode([row["text"] for row in rows])
    assert np.abs(expected - np.clip(expected, *load_ranges(output))).max() < 0.05
    assert pq.read_table(output).num_rows == 800


def test_ranges_that_would_clip_an_update_are_refused_or_renewed(job, model, inputs, output, listed):
    rows = sorted_by_topic(200)
    job(inputs=shard(inputs, rows[:25]), dtype="int8")
    with pytest.raises(ValueError, match=r"would clip.*--overwrite"):
        job(inputs=shard(inputs, rows), dtype="int8")
    assert job(dtype="int8", overwrite=True, changes=listed).encoded == len(changes(listed)) == 200
    expected = model.encode([row["text"] for row in rows])
    np.testing.assert_allclose(load_ranges(output), [expected.min(0), expected.max(0)], atol=1e-6)
