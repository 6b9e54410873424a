"""Tasks and ranks that share one Parquet file."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from sentence_transformers.accelerated import encode_corpus
from sentence_transformers.accelerated.readers.row_groups import group_shares
from sentence_transformers.accelerated.readers.rows import raise_fault
from sentence_transformers.accelerated.readers.shards import find_shards, share_of
from sentence_transformers.accelerated.readers.tables import TableReader

from ..support import models
from ..support.corpora import assert_holds, documents, write
from ..support.servers import web_server


def rows_of(shares):
    return [share.rows[index] for share in shares for index in share.owns(share.rows)]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(some.lists(some.integers(0, 200), max_size=12), some.lists(some.integers(1, 3), min_size=1, max_size=5))
def test_each_row_has_one_reader_and_the_shares_are_even(sizes, ranks_of_tasks):
    tasks = len(ranks_of_tasks)
    taken = []
    for task, ranks in enumerate(ranks_of_tasks):
        assert len(rows_of(group_shares(sizes, [(task, tasks)]))) <= 1.1 * sum(sizes) / tasks + 1
        for rank in range(ranks):
            taken += rows_of(group_shares(sizes, [(task, tasks), (rank, ranks)]))
    assert sorted(taken) == list(range(sum(sizes)))


@pytest.mark.parametrize("sizes", [[4000], [100] * 40])
def test_rows_at_the_end_of_a_file_reach_every_reader(sizes):
    for reader in range(4):
        assert 80 <= sum(row >= 3600 for row in rows_of(group_shares(sizes, [(reader, 4)]))) <= 120


def test_the_readers_of_a_file_fetch_it_about_once(tmp_path):
    random = np.random.default_rng(0)
    texts = [random.bytes(500).hex() for _ in range(6050)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=200, write_statistics=False)
    with web_server(tmp_path) as server:
        shards = find_shards(f"{server.url}/a.parquet")
        pieces = [
            piece for task in range(2) for rank in range(2) for piece in share_of(share_of(shards, task, 2), rank, 2)
        ]
        batches = [batch for piece in pieces for batch in TableReader(["text"]).batches(piece, raise_fault)]
    found = sorted(pair for batch in batches for pair in zip(batch.rows, batch.columns[0].to_pylist()))
    assert found == list(enumerate(texts))
    assert sum(server.sent) < 1.2 * shards[0].size


@pytest.mark.parametrize("tasks", [1, 2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_damaged_row_group_costs_the_same_rows_with_any_number_of_tasks(job, model, tmp_path, output, tasks):
    rows = documents(150)
    path = write(tmp_path / "a.parquet", rows)
    start = pq.read_metadata(path).row_group(1).column(1).data_page_offset
    content = path.read_bytes()
    path.write_bytes(content[:start] + b"\xff" * 16 + content[start + 16 :])
    reports = [job(inputs=path, task=(task, tasks), on_error="skip") for task in range(tasks)]
    assert reports[-1].dropped == {"damaged file": 1}
    assert_holds(output, model, rows[:50] + rows[100:])


def test_tasks_share_the_passages_of_one_file(job, model, tmp_path, output):
    rows = documents(120)
    path = write(tmp_path / "a.parquet", [{"passages": rows[row : row + 2]} for row in range(120)])
    for task in range(3):
        job(inputs=path, task=(task, 3), text_columns="passages")
    assert_holds(output, model, rows)


def test_ranks_make_and_update_an_output_from_one_file(two, zoo, model, tmp_path, output):
    for count, encoded in ((140, 140), (160, 20)):
        rows = documents(160)[:count]
        path = write(tmp_path / "a.parquet", rows)
        assert two.run(lambda path=path: encode_corpus(models.load(zoo), path, output, "id").encoded) == [encoded] * 2
        assert_holds(output, model, rows)
