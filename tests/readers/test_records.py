import bz2
import gzip
import io
import json
import lzma
import os
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from sentence_transformers.accelerated.readers.formats import json_stream
from sentence_transformers.accelerated.readers.formats.columns import ReadFindings, WantedColumns
from sentence_transformers.accelerated.readers.formats.files import SourceFile
from sentence_transformers.accelerated.readers.options import ReadOptions
from sentence_transformers.accelerated.readers.records import read_numbered_records, read_records, read_texts

TEXTS = ["Grüße, world", 'say "hi"; bye']
CSV = 'id,text\n1,"Grüße, world"\n2,"say ""hi""; bye"\n'
FILES = {
    "a.txt": "\n".join(TEXTS) + "\n",
    "no-last-newline.txt": "\n".join(TEXTS),
    "a.csv": CSV,
    "semicolons.csv": 'ID; Text\n1; Grüße, world\n\n2; "say ""hi""; bye"\n;\n',
    "hint.csv": "sep=,\n" + CSV,
    "one-column.csv": 'text\nGrüße, world\n"say ""hi""; bye"\n',
    "a.tsv": f"id\tTEXT\n1\t{TEXTS[0]}\n2\t{TEXTS[1]}\n",
    "a.jsonl": "\n\n".join(json.dumps({"Text": text}) for text in TEXTS),
    "lines.json": "\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps([{"text": text} for text in TEXTS]),
    "strings.json": json.dumps(TEXTS),
    "indented.json": "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS),
}
SAVED = {
    "plain": str.encode,
    "BOM": lambda content: content.encode("utf-8-sig"),
    "UTF-16": lambda content: content.encode("utf-16"),
    "UTF-16, big-endian": lambda content: f"\ufeff{content}".encode("utf-16-be"),
    "UTF-32": lambda content: content.encode("utf-32"),
    "CRLF": lambda content: content.replace("\n", "\r\n").encode(),
    "blank lines at the end": lambda content: f"{content}\n\n".encode(),
    "CR": lambda content: content.replace("\n", "\r").encode(),
    "gzip": lambda content: gzip.compress(content.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name, saved):
    path = tmp_path / (f"{name}.gz" if saved == "gzip" else name)
    path.write_bytes(SAVED[saved](FILES[name]))
    assert list(read_texts(path)) == TEXTS


@pytest.mark.parametrize(("name", "saved"), [("a.csv", "gzip"), ("a.csv.gz", "plain")])
def test_gzip_is_known_by_the_content(tmp_path, name, saved):
    (tmp_path / name).write_bytes(SAVED[saved](CSV))
    assert list(read_texts(tmp_path / name)) == TEXTS


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs a path for a pipe")
@pytest.mark.parametrize("saved", ["plain", "UTF-16", "gzip"])
def test_a_pipe_is_read_like_a_file(saved):
    reading_end, writing_end = os.pipe()
    with open(writing_end, "wb") as pipe:
        pipe.write(SAVED[saved](CSV))
    with open(reading_end, "rb"):
        assert list(read_texts(f"/dev/fd/{reading_end}", format="csv")) == TEXTS


@pytest.mark.parametrize("zipped", [False, True])
def test_parquet(tmp_path, zipped):
    import pandas

    data = pandas.DataFrame({"id": [1, 2], "Text": TEXTS}).to_parquet()
    path = tmp_path / ("a.parquet.gz" if zipped else "a.parquet")
    path.write_bytes(gzip.compress(data) if zipped else data)
    assert list(read_records(path, ["text"], optional=["absent", "id"])) == [[TEXTS[0], None, 1], [TEXTS[1], None, 2]]


@pytest.mark.parametrize(
    ("name", "content", "message", "options", "expected"),
    [
        ("a.txt", b"a\n\nb\n\n", "line 2 is blank", {"blank": "keep"}, ["a", "", "b", ""]),
        ("a.csv", b"text\na\n\nb\n", "line 3 is blank", {"blank": "skip"}, ["a", "b"]),
        ("a.txt", b"Gr\xfc\xdfe\n", "Set `encoding`", {"encoding": "cp1252"}, ["Grüße"]),
        ("a.tsv", b'id\ttext\n1\t"a ""b"""\n', "line 2 looks quoted", {"quoted": True}, ['a "b"']),
        ("a.tsv", b'text\n"a\nb"\n', "line 2 looks quoted", {"quoted": True}, ["a\nb"]),
        ("a.tsv", b'id\ttext\n1\t"Paris, France"\n', "line 2 looks quoted", {"quoted": True}, ["Paris, France"]),
        ("a.tsv", b'id\ttext\n1\t"Yes"\n', "line 2 looks quoted", {"quoted": False}, ['"Yes"']),
        ("a.tsv", b'text\tnote\na\t"b\nc"\n', "line 3 has 1 fields.*`quoted`", {"quoted": True}, ["a"]),
        ("a.csv", b'text\n"Yes," he said\n', "line 2 is malformed.*`quoted`", {"quoted": False}, ['"Yes," he said']),
        ("a.txt", b"id\tText\n1\ta, b\n", "line 1 may be a table's header.*`format`", {"format": "tsv"}, ["a, b"]),
        ("a.txt", b"id,text\n1,a\n", "line 1 may be a table's header", {"format": "csv"}, ["a"]),
        ("a.txt", b"text\na\n", "line 1 may be a table's header", {"format": "lines"}, ["text", "a"]),
        ("a.csv", b"body\na\n", "no column 'text'", {"column": "body"}, ["a"]),
        ("a.dat", b"a\n", "unknown format", {"format": "lines"}, ["a"]),
    ],
)
def test_what_is_ambiguous_is_refused_until_an_option_decides(tmp_path, name, content, message, options, expected):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(read_texts(tmp_path / name))
    assert list(read_texts(tmp_path / name, **options)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,text\n1,a, b\n", "line 2 has 3 fields"),
        ("a.csv", b"id,text,source\n1,a, b,\n", "line 2 has 4 fields"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "malformed"),
        ("a.csv", b"Text,TEXT\na,b\n", "more than one column"),
        ("a.csv", b"id,text\n1,a\nid,text\n", "line 3 repeats the header"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}\n', "record 1 has None"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        ("a.tsv", b"text\na\tb\n", "line 2 has 2 fields"),
        ("a.txt.gz", gzip.compress(b"a\n" * 99, mtime=0)[:-9], "ended before"),
    ],
)
def test_a_broken_file_gets_a_message_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(read_texts(tmp_path / name))


@pytest.mark.parametrize("column", ["body", "misspelt"])
def test_a_column_is_never_ignored_in_a_tab_separated_txt_file(tmp_path, column):
    (tmp_path / "a.txt").write_text("id\tbody\n1\ta\n")
    with pytest.raises(ValueError, match=f"Set `format` to tsv or csv to read the column '{column}'"):
        list(read_texts(tmp_path / "a.txt", column))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", b'id\ttext\n1\t"Yes"\n2\t"No," he said\n', ['"Yes"', '"No," he said']),
        ("a.tsv", b'text\ttitle\na\t"b, c"\n', ["a"]),
        ("a.txt", b"a\tb\nthe text\n", ["a\tb", "the text"]),
        ("a.csv", b"text\r\r\na\r\r\nb\r\r\n", ["a", "b"]),
        ("a.csv", b'id,text\r1,"a\nb"\r2,c\r', ["a\nb", "c"]),
        ("a.csv", b'text\na,b;c\td\n"e, f"\n', ["a,b;c\td", "e, f"]),
    ],
)
def test_what_has_one_reading_needs_no_option(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert list(read_texts(tmp_path / name)) == expected


@pytest.mark.parametrize("rows", [3, 30])
def test_a_column_whose_name_holds_the_delimiter_loses_no_row(tmp_path, rows):
    texts = [f"text {row}" for row in range(rows)]
    (tmp_path / "a.csv").write_text('id,"Question, in full"\n' + "".join(f"7,{text}\n" for text in texts))
    assert list(read_texts(tmp_path / "a.csv", "Question, in full")) == texts


def test_a_table_without_a_header(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('a, b\tc\n"d, e"\tf\n')
    assert list(read_records(path, ["x", "y"], header=False, quoted=True)) == [["a, b", "c"], ["d, e", "f"]]
    with pytest.raises(ValueError, match="line 2 looks quoted"):
        list(read_records(path, ["x", "y"], header=False))


@pytest.mark.parametrize(("name", "content"), [("a.csv", b"1,a\n2,b\rc\n"), ("a.tsv", b"1\ta\n2\tb\rc\n")])
def test_a_stray_carriage_return_near_the_top_of_a_table_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match="line 2 is malformed"):
        list(read_records(tmp_path / name, ["id", "text"], header=False))


def test_only_a_line_feed_ends_a_record(tmp_path):
    (tmp_path / "a.txt").write_bytes("a\u2028b\x0cc\rd\ne\n".encode())
    assert list(read_texts(tmp_path / "a.txt")) == ["a\u2028b\x0cc\rd", "e"]


def rows_of(content, name, longest_line=-1, **options):
    """Each record's text, or the message of its error."""
    source = SourceFile(
        name, lambda: io.BufferedReader(io.BytesIO(content)), ReadOptions(**options), longest_line=longest_line
    )
    numbered = read_numbered_records(source, WantedColumns(["text"]), ReadFindings())
    records = (values for _, values in numbered if values is not None)
    return [str(each) if isinstance(each, ValueError) else each[0] for each in records]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saved", ["BOM", "UTF-16"])
def test_a_byte_order_mark_overrules_an_encoding_for_other_files(name, saved):
    assert rows_of(SAVED[saved](FILES[name]), name, encoding="cp1252") == TEXTS


@pytest.mark.parametrize("name", [name for name in FILES if ".json" in name])
def test_json_is_utf8_whatever_the_encoding(name):
    assert rows_of(FILES[name].encode(), name, encoding="cp1252") == TEXTS


@pytest.mark.parametrize("encoding", ["cp1252", "gbk"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv"])
def test_utf8_is_refused_where_the_encoding_would_garble_it(name, encoding):
    with pytest.raises(ValueError, match=f"is UTF-8, and reading it as {encoding} would garble it.*`encoding`"):
        rows_of(FILES[name].encode(), name, encoding=encoding)


def test_a_file_in_the_given_encoding_may_have_bytes_that_are_valid_utf8():
    texts = ["„groß“", "ascii"]  # the last two characters of the first text are one character in UTF-8
    assert rows_of("\n".join(texts).encode("cp1252"), "a.txt", encoding="cp1252") == texts


VALUES = some.recursive(
    some.none() | some.integers() | some.text('a"\\[]{},\né😀'),
    lambda inner: some.lists(inner, max_size=3) | some.dictionaries(some.text("a]"), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(some.lists(VALUES, max_size=5), some.integers(1, 30), some.sampled_from([None, 2]), some.booleans())
def test_an_array_is_read_alike_wherever_its_chunks_end(values, chunk, indent, escaped):
    content = json.dumps([{"text": value} for value in values], indent=indent, ensure_ascii=escaped).encode()
    with mock.patch.object(json_stream, "_CHUNK_CHARACTERS", chunk):
        assert rows_of(content, "a.json") == values
        with pytest.raises(EOFError):
            rows_of(content[:-1], "a.json")


BAD_RECORDS = {
    "nested more than": b'{"text": "x", "unused": %s}' % (b"[" * 20_000 + b"]" * 20_000),
    "more than 200 deep": b'{"text": %s}' % (b'{"a":' * 300 + b"1" + b"}" * 300),
    "too many digits": b'{"text": %s}' % (b"1" * 5000),
    "has the byte 0xe9": b'{"text": "caf\xe9"}',
    "not JSON": b'{"text": "x",}',
    "holds a int": b"7",
}


@pytest.mark.parametrize(("cause", "record"), BAD_RECORDS.items(), ids=BAD_RECORDS)
@pytest.mark.parametrize("layout", [b'{"text": "a"}\n%s\n{"text": "b"}', b'[{"text": "a"},\n%s,\n{"text": "b"}]'])
def test_a_bad_json_record_spoils_no_other(layout, cause, record):
    first, error, last = rows_of(layout % record, "a.json", encoding="cp1252")
    assert (first, last) == ("a", "b") and cause in error and "line 2 " in error


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        *((name, b"caf\xe9", "0xe9") for name in ("a.txt", "a.csv")),
        *((name, b"a\0b", "NUL") for name in ("a.txt", "a.csv")),
        *((name, b"a" * 250, "longer than 100") for name in ("a.txt", "a.csv")),
        ("a.csv", b'"Yes," he said', "malformed"),
        ("a.csv", b'"caf\xe9\nau lait"', "0xe9"),
    ],
)
def test_a_bad_line_spoils_no_other(name, line, cause):
    content = (b"text\n" if name == "a.csv" else b"") + b"a\n%s\nb\n" % line
    first, error, last = rows_of(content, name, longest_line=100)
    assert (first, last) == ("a", "b") and cause in error


@pytest.mark.parametrize(("name", "start"), [("a.csv", b'text\n"a\n'), ("a.json", b'[{"text": "a\n')])
def test_a_quote_that_never_closes_does_not_take_in_the_file(name, start):
    with pytest.raises(ValueError, match="longer than 100 characters"):
        rows_of(start + b"b\n" * 100, name, longest_line=100)


def test_carriage_returns_end_lines_only_in_a_file_without_line_feeds():
    long = "a" * 300_000
    assert rows_of(f"b\r{long}\rc".encode(), "a.txt") == ["b", long, "c"]
    assert rows_of(f"a\nb\r{long}\nc".encode(), "a.txt") == ["a", f"b\r{long}", "c"]
    with pytest.raises(ValueError, match="both CR and LF line ends"):
        rows_of(f"b\r{long}\nc".encode(), "a.txt")


@pytest.mark.parametrize(("suffix", "compress"), [("bz2", bz2.compress), ("xz", lzma.compress), ("gz", gzip.compress)])
def test_no_stream_of_an_archive_is_lost(tmp_path, suffix, compress):
    path = tmp_path / f"a.txt.{suffix}"
    first = compress(b"a\n" * 50_000)
    second = compress(b"b\n")
    for padding in (b"", bytes(4), bytes(1 << 17)):
        path.write_bytes(first + padding + second + padding)
        assert list(read_texts(path)) == ["a"] * 50_000 + ["b"]
    flipped = bytes([second[0] ^ 1]) + second[1:]
    for damaged in (flipped, second[:-5]):
        path.write_bytes(first + damaged)
        with pytest.raises(ValueError, match=path.name):
            list(read_texts(path))


@pytest.mark.parametrize("first", ["BZh is a text", "+/v8 is a text+more", "long " * 60_000], ids=len)
@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_the_first_line_does_not_change_how_a_file_is_read(tmp_path, first, end):
    path = tmp_path / "a.txt"
    path.write_bytes(end.join([first, "b", "c"]).encode())
    assert list(read_texts(path)) == [first, "b", "c"]
