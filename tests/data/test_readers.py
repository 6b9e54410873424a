import gzip
import json

import pytest
from sentence_transformers.accelerated.data.readers import read_records, read_texts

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
}
SAVED = {
    "plain": str.encode,
    "BOM": lambda content: content.encode("utf-8-sig"),
    "UTF-16": lambda content: content.encode("utf-16"),
    "CRLF": lambda content: content.replace("\n", "\r\n").encode(),
    "blank lines at the end": lambda content: f"{content}\n\n".encode(),
    "CR": lambda content: content.replace("\n", "\r").encode(),
    "gzip": lambda content: gzip.compress(content.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name, saved):
    path = tmp_path / (name + ".gz" * (saved == "gzip"))
    path.write_bytes(SAVED[saved](FILES[name]))
    assert list(read_texts(path)) == TEXTS


@pytest.mark.parametrize("zipped", [False, True])
def test_parquet(tmp_path, zipped):
    import pandas

    data = pandas.DataFrame({"id": [1, 2], "Text": TEXTS}).to_parquet()
    (path := tmp_path / ("a.parquet" + ".gz" * zipped)).write_bytes(gzip.compress(data) if zipped else data)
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
        ("a.txt.gz", gzip.compress(b"a\n" * 99)[:-9], "ended before"),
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


def test_a_table_without_a_header(tmp_path):
    (path := tmp_path / "a.tsv").write_text('a, b\tc\n"d, e"\tf\n')
    assert list(read_records(path, ["x", "y"], header=False, quoted=True)) == [["a, b", "c"], ["d, e", "f"]]
    with pytest.raises(ValueError, match="line 2 looks quoted"):
        list(read_records(path, ["x", "y"], header=False))


def test_only_a_line_feed_ends_a_record(tmp_path):
    (tmp_path / "a.txt").write_bytes("a\u2028b\x0cc\rd\ne\n".encode())
    assert list(read_texts(tmp_path / "a.txt")) == ["a\u2028b\x0cc\rd", "e"]
