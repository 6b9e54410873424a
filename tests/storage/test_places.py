"""Where a job reads and writes: its own output among the inputs, other spellings, and servers."""

import os
import socket
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sentence_transformers.accelerated.readers import tables
from sentence_transformers.accelerated.readers.rows import raise_fault
from sentence_transformers.accelerated.readers.shards import find_shards
from sentence_transformers.accelerated.readers.tables import TableReader
from sentence_transformers.accelerated.storage import folder as storage
from sentence_transformers.accelerated.storage.folder import Folder
from sentence_transformers.accelerated.storage.places import is_within

from ..support import models
from ..support.corpora import assert_holds, shard, write
from ..support.servers import refusing_store, web_server


@pytest.fixture
def spellings(tmp_path, inputs):
    """Other names for the folder of inputs."""
    (tmp_path / "link").symlink_to(inputs)
    (tmp_path / "far" / "away").mkdir(parents=True)
    (tmp_path / "up").symlink_to(tmp_path / "far" / "away")
    relative = os.path.relpath(inputs)
    return [f"{inputs}/", f"{tmp_path}/link", f"{tmp_path}/up/../../in", f"file://{tmp_path}/far/../in", relative]


def test_an_output_is_never_listed_as_input(inputs, spellings, rows):
    write(inputs / "vectors" / "part.parquet", rows)
    write(inputs / "mined.parquet", rows)
    (inputs / "latest").symlink_to(inputs / "vectors")
    (inputs / "loop").symlink_to(inputs)
    for spelling in spellings:
        own = [Folder(f"{spelling}/vectors"), Folder(f"{spelling}/mined.parquet")]
        for given in (inputs, [inputs / "*.parquet", inputs / "[12].*", inputs / "vectors"]):
            assert [each.name for each in find_shards(given, output=own)] == ["0.parquet", "1.jsonl", "2.csv.gz"]
        for given in ("vectors", "latest/part.parquet", "latest/*.parquet", "mined.parquet"):
            with pytest.raises(ValueError, match="is the output, or is in it"):
                find_shards(inputs / given, output=own)


def test_the_vectors_of_another_run_are_no_input(job, inputs):
    assert [job(output=inputs / name).documents for name in ("first", "second", "first")] == [90] * 3


def test_changes_never_replace_an_input(job, inputs, tmp_path, spellings):
    os.link(inputs / "1.jsonl", tmp_path / "hard.jsonl")
    before = (inputs / "1.jsonl").read_bytes()
    assert is_within(tmp_path / "hard.jsonl", inputs / "1.jsonl") and not is_within(f"{inputs}2", inputs)
    for name in [tmp_path / "hard.jsonl", *(f"{spelling}/1.jsonl" for spelling in spellings)]:
        with pytest.raises(ValueError, match="among the input"):
            job(inputs=inputs / "1.jsonl", changes=name)
    for given in (inputs, inputs / "**" / "*.jsonl"):
        with pytest.raises(ValueError, match="among the input"):
            job(inputs=given, changes=tmp_path / "link" / "new.jsonl")
    with pytest.raises(ValueError, match="rejected rows"):
        job(changes=tmp_path / "out" / "_rejected.jsonl")
    assert (inputs / "1.jsonl").read_bytes() == before


@pytest.mark.parametrize(("ranges", "length"), [(True, True), (False, True), (False, False)])
@pytest.mark.quick_cases(1)
def test_files_from_a_web_server(job, model, rows, inputs, output, monkeypatch, ranges, length):
    monkeypatch.setattr(storage, "_REMOTE_BUFFER", 256)
    shard(inputs, rows, ["parquet", "json", "csv.gz"])
    with web_server(inputs, ranges, length) as server:
        job(inputs=[f"{server.url}/0.parquet?signature=a/b.c", f"{server.url}/*.json", f"{server.url}/2.csv.gz"])
        with pytest.raises(FileNotFoundError, match="404"):
            job(inputs=f"{server.url}/absent.csv")
        with pytest.raises(ValueError, match="is a web page"):
            job(inputs=server.url + "/")
        with pytest.raises(ValueError, match="HTTP is for reading"):
            job(output=f"{server.url}/vectors")
    assert_holds(output, model, rows)


def test_an_update_fetches_only_the_row_groups_that_it_encodes(job, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_SMALL_FILE", 0)
    random = np.random.default_rng(0)
    rows = [{"id": row, "text": random.bytes(1000).hex()} for row in range(1000)]
    with web_server(write(tmp_path / "in" / "a.parquet", rows).parent) as server:
        run = partial(job, model=models.by_formula(), pool=None, devices=["cpu"], inputs=f"{server.url}/a.parquet")
        run()
        size = write(tmp_path / "in" / "a.parquet", [*rows[:-1], {"id": 999, "text": "bap"}]).stat().st_size
        server.sent.clear()
        assert run().encoded == 1
    assert size < sum(server.sent) < 1.2 * size


def test_only_the_needed_bytes_of_a_parquet_file_are_fetched(tmp_path):
    random = np.random.default_rng(0)
    columns = {name: [random.bytes(150).hex() for _ in range(10_000)] for name in ("id", "text", "unused")}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", compression="none")
    with web_server(tmp_path) as server:
        (found,) = find_shards(f"{server.url}/a.parquet")
        assert sum(len(batch.rows) for batch in TableReader(["id", "text"]).batches(found, raise_fault)) == 10_000
    assert sum(server.sent) < 0.7 * found.size


@pytest.fixture
def endpoint(monkeypatch):
    """Give the options for an S3 server on the loopback address."""
    for name in [name for name in os.environ if "proxy" in name.lower() or name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(storage, "_PATIENCE", 2)
    return lambda url: {"key": "test", "secret": "test", "endpoint_url": url, "skip_instance_cache": True}


@pytest.mark.parametrize(
    ("refusal", "message"), [((404, "NoSuchBucket"), "Create the bucket"), ((403, "AccessDenied"), "AccessDenied")]
)
@pytest.mark.quick_cases(1)
def test_a_store_that_takes_no_output_is_named_before_any_work(job, endpoint, output, monkeypatch, refusal, message):
    monkeypatch.setattr(storage, "_PATIENCE", 30)
    with refusing_store(*refusal) as server:
        for place in ({"output": "s3://absent/vectors"}, {"changes": "s3://absent/changes.csv"}):
            with pytest.raises(OSError, match=f"s3://absent/.*{message}"):
                job(storage_options=endpoint(server.url), **place)
    assert not output.exists()


def test_a_store_that_does_not_answer_is_given_up(job, endpoint):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = endpoint(f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(ConnectionError, match=r"Cannot reach s3://bucket/in \(no answer"):
            job(inputs="s3://bucket/in", storage_options=options)
