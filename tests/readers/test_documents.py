"""Files as they are published: JSON arrays, tables without a header, passages in rows, and Arrow's newer types."""

import bz2
import gzip
import io
import json
import lzma
from dataclasses import replace
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from sentence_transformers.accelerated.readers.batches import BATCH_BYTES, estimate_bytes
from sentence_transformers.accelerated.readers.documents import DocumentReader
from sentence_transformers.accelerated.readers.formats.columns import ReadFindings
from sentence_transformers.accelerated.readers.options import ReadOptions
from sentence_transformers.accelerated.readers.rows import as_list, raise_fault
from sentence_transformers.accelerated.readers.shards import find_shards
from sentence_transformers.accelerated.readers.tables import TableReader
from sentence_transformers.accelerated.storage.folder import UnreachableError

from ..support import models
from ..support.corpora import assert_holds, shard, write


def read(source, id_column="id", texts=("text",), keep=(), on_fault=raise_fault, **options):
    reader = DocumentReader(id_column, list(texts), list(keep), ReadOptions(**options))
    batches = [batch for each in find_shards(source) for batch in reader.documents(each, on_fault)]
    return [pair for batch in batches for pair in zip(batch.table["id"].to_pylist(), batch.texts)]


def test_json_arrays_in_a_folder(job, model, rows, inputs, output):
    job(inputs=shard(inputs, rows, ["json", "json.gz", "jsonl"]), encoding="cp1252")
    assert_holds(output, model, rows)


def test_ms_marcos_collection(command, zoo, model, rows, tmp_path, output):
    path = tmp_path / "collection.tsv"
    path.write_text("".join(f"{row['id']}\t{row['text']}\n" for row in rows))
    assert command("encode", zoo / "bert", path, output, "--id", "id")[0].endswith("pass --no-header.")
    assert command("encode", zoo / "bert", path, output, "--no-header", "--device", "cpu")[0] == 0
    assert_holds(output, model, rows)


@pytest.mark.parametrize(
    ("name", "content", "id_column", "texts", "expected"),
    [
        ("a.tsv", "7\ta, b\n", "id", ["text"], ("7", "a, b")),
        ("a.tsv", "a b\t7\n", "2", ["text"], ("7", "a b")),
        ("a.tsv", "a b\n", None, ["text"], ("a.tsv:0", "a b")),
        ("a.tsv", "7\turl\ta\tb\n", "1", ["3", "4"], ("7", "a b")),
        ("a.tsv", "7\ta\tb\n", "id", ["title", "text"], ("7", "a b")),
        ("a.tsv", "text\tid\na\t7\n", "id", ["text"], ("7", "a")),
        ("a.csv", '7,"a; b\nc"\n', None, ["text"], ("7", "a; b\nc")),
        ("a.csv", "sep=;\n7;a, b\n", None, ["text"], ("7", "a, b")),
    ],
)
def test_the_columns_of_a_table_without_a_header(tmp_path, name, content, id_column, texts, expected):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name, id_column, texts, header=False) == [expected]


@pytest.mark.parametrize(("name", "mark"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
@pytest.mark.parametrize("title", ["Export 2024|\n", "Export\n\n", "All passages|\nas of May|\n|\n"])
def test_a_title_above_a_table_without_a_header_is_no_document(tmp_path, name, mark, title):
    content = "d1|\nd2|bap dip\nd3|dir\n"
    (tmp_path / name).write_text(content.replace("|", mark))
    clean = read(tmp_path / name, "1", ["2"], header=False)
    assert len(clean) == 3  # a first document without a text is no title
    (tmp_path / name).write_text((title + content).replace("|", mark))
    assert read(tmp_path / name, "1", ["2"], header=False) == read(tmp_path / name, None, header=False) == clean


def test_a_line_that_may_be_a_title_is_named(tmp_path):
    (tmp_path / "a.tsv").write_text("My texts\na text\t1\nanother text\t2\n")
    with pytest.raises(ValueError, match="If line 1 is a title, remove it"):
        read(tmp_path / "a.tsv", None, ["1"], header=False)


def test_json_arrays_that_were_joined_into_one_file(tmp_path):
    (tmp_path / "a.json").write_text('[{"id": 1, "text": "a"}]\n[{"id": 2, "text": "b"}]')
    assert read(tmp_path / "a.json", "id") == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("content", ["7\ta\tb\n", "hello\tlabel\na text\tlabel\n"])
def test_columns_without_names_are_not_guessed(tmp_path, content):
    (tmp_path / "a.tsv").write_text(content)
    with pytest.raises(ValueError, match="by their numbers"):
        read(tmp_path / "a.tsv", None, header=False)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_reader_tells_all_column_names(tmp_path, suffix):
    (found,) = find_shards(write(tmp_path / f"a.{suffix}", [{"q": "a", "p": "b", "n": "c"}]))
    assert TableReader(["absent"]).column_names(found) == ["q", "p", "n"]
    seen = ReadFindings()
    list(TableReader(["p"]).batches(found, raise_fault, seen))
    assert list(seen.columns) == ["q", "p", "n"]


def test_a_passage_is_its_title_and_text(tmp_path):
    values = [{"title": "a", "text": "b"}, [{"docid": "7", "title": "", "text": "c"}], {"contents": "d"}]
    values += [[{"text": "e"}, {"docid": "8", "text": "f"}], [{"title": "g", "text": 1.5}], [{"text": "\ud83d"}], []]
    path = write(tmp_path / "a.jsonl", [{"id": i, "text": each} for i, each in enumerate(values)])
    faults = []
    assert read(path, on_fault=faults.append) == [(0, "a b"), (1, "c"), (2, "d")]
    causes = ["holds 2 passages", "'text.text' is 1.5", "not valid Unicode", "in place of a text"]
    assert len(faults) == 4 and all(cause in fault.reason for cause, fault in zip(causes, faults))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_tevatrons_passages_become_documents(job, model, tmp_path, output, suffix):
    texts = models.texts(8)
    passages = [{"docid": str(number), "title": "bap", "text": text} for number, text in enumerate(texts)]
    given = [
        {"query": "bar", "positive_passages": [passages[row]], "negative_passages": passages[row + 1 : row + 4]}
        for row in range(8)
    ]
    options = {"inputs": write(tmp_path / f"a.{suffix}", given), "id_column": "docid", "keep_columns": "title"}
    options["text_columns"] = ["positive_passages", "negative_passages"]
    report = [job(task=(task, 2), **options) for task in range(2)][-1]
    assert (report.documents, report.rejected, report.left_out) == (8, 0, ("query",))
    assert_holds(output, model, [{"id": each["docid"], "text": f"bap {each['text']}"} for each in passages])
    given[0]["negative_passages"][0] = passages[1] | {"text": "another"}
    write(options["inputs"], given)
    with pytest.raises(ValueError, match="the id '1' repeats"):
        job(**options)


def test_views_work_as_ids_texts_and_carried_columns(job, model, rows, tmp_path, output):
    view = pa.string_view()
    texts = [row["text"] for row in rows]
    lists = [None if row % 7 == 0 else texts[row : row + row % 3] for row in range(90)]
    columns = {
        "id": pa.array([row["id"] for row in rows], view),
        "text": pa.array(texts, view),
        "raw": pa.array(map(str.encode, texts), pa.binary_view()),
        "list": pa.array(lists, pa.list_view(view)),
        "large": pa.array(lists, pa.large_list_view(pa.string())),
        "coded": pa.array(lists, pa.list_(pa.dictionary(pa.int32(), pa.string()))),
        "struct": pa.array([{"a": each} if each else None for each in lists], pa.struct({"a": pa.list_(view)})),
        "map": pa.array([[(text, text)] for text in texts], pa.map_(view, view)),
    }
    table = pa.table(columns)
    kept = list(columns)[1:]
    for first in (0, 3):
        pq.write_table(pa.Table.from_pylist(table[first:].to_pylist(), table.schema), tmp_path / "a.parquet")
        for task in range(2):
            job(inputs=tmp_path / "a.parquet", keep_columns=kept, task=(task, 2))
        assert pq.read_table(output, columns=list(columns)).sort_by("id").to_pylist() == table[first:].to_pylist()
    assert_holds(output, model, rows[3:])


def test_odd_carried_values_stay_what_they_are(job, tmp_path, output):
    deep = json.loads("[" * 150 + "]" * 150)
    given = [{"id": 1, "text": "bap", "deep": deep, "flags": [0.5, True], "meta": {"a": 0.5}}]
    given += [{"id": 2, "text": "bar", "deep": deep, "flags": [], "meta": {"a": True}}]
    job(inputs=write(tmp_path / "a.jsonl", given), keep_columns=["deep", "flags", "meta"])
    found = pq.read_table(output).sort_by("id")
    for name in ("deep", "flags", "meta"):
        assert found[name].to_pylist() == [json.dumps(row[name]) for row in given]


def test_a_parquet_row_with_invalid_values_spoils_no_other(tmp_path):
    texts = pa.array([b"a", b"caf\xe9", b"c"]).view(pa.string())
    days = pa.array([1, 2, 2**30], pa.int32()).view(pa.date32())
    pq.write_table(pa.table({"id": [1, 2, 3], "text": texts, "day": days}), tmp_path / "a.parquet")
    faults = []
    assert read(tmp_path / "a.parquet", keep=["day"], on_fault=faults.append) == [(1, "a"), (3, "c")]
    assert [fault.row for fault in faults] == [1]


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


@pytest.mark.parametrize("codec", COMPRESSORS)
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_cut_archive_is_damaged_wherever_it_ends(tmp_path, rows, suffix, codec):
    whole = COMPRESSORS[codec](write(tmp_path / f"a.{suffix}", rows).read_bytes())
    path = tmp_path / f"a.{suffix}.{codec}"
    path.write_bytes(whole)
    assert len(read(path)) == 90
    for size in (0, 1, 5, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="the file is damaged"):
            read(path)


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz", "zst"])
def test_a_garbled_archive_is_damaged_whichever_library_unpacks_it(tmp_path, rows, codec):
    whole = COMPRESSORS[codec](write(tmp_path / "a.jsonl", rows).read_bytes())
    path = tmp_path / f"a.jsonl.{codec}"
    path.write_bytes(whole[:10] + b"\xff" * 16 + whole[26:])
    (found,) = find_shards(path)
    assert TableReader(()).damage(found).kind == "damaged file"


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_a_store_that_fails_within_an_archive_is_not_taken_for_damage(tmp_path, rows, codec):
    path = tmp_path / f"a.jsonl.{codec}"
    path.write_bytes(COMPRESSORS[codec](write(tmp_path / "a.jsonl", rows).read_bytes()))

    class CutOff(io.BytesIO):
        def readinto(self, buffer):
            if self.tell():
                raise ConnectionResetError
            return super().readinto(memoryview(buffer)[:100])

    (found,) = find_shards(path)
    store = mock.Mock(open=lambda *_, **__: CutOff(path.read_bytes()))
    with pytest.raises(UnreachableError):
        list(TableReader(["text"]).parts(replace(found, system=store)))


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", "data set", "transform"])
def test_batches_are_bounded_by_bytes_also_within_lists(tmp_path, kind):
    given = [{"passages": [{"text": "a" * (BATCH_BYTES // 64)}]}] * 400
    source = write(tmp_path / f"a.{kind}", given) if kind in ("jsonl", "json", "parquet") else Dataset.from_list(given)
    shards = find_shards(source.with_transform(dict) if kind == "transform" else source)
    whole = replace(shards[0], stop=shards[-1].stop)
    batches = list(TableReader(["passages"]).batches(whole, raise_fault))
    assert [row for batch in batches for row in batch.rows] == list(range(400))
    assert max(estimate_bytes(as_list(batch.columns[0])) for batch in batches) < 2 * BATCH_BYTES
