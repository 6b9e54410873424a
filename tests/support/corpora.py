"""Small corpora, and reading the corpus job's output as another program would."""

import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from . import models


def documents(count, seed=0, first=0):
    texts = models.texts(count, seed)
    return [{"id": f"{row:03d}", "text": f"{text} {row}"} for row, text in enumerate(texts, first)]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = path.name.removesuffix(".gz").rpartition(".")[2]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=50)
        return path
    text = io.StringIO()
    if kind == "jsonl":
        text.writelines(json.dumps(row) + "\n" for row in rows)
    elif kind == "json":
        json.dump(rows, text, indent=1)
    else:
        writer = csv.DictWriter(text, list(rows[0]), delimiter="," if kind == "csv" else "\t")
        writer.writeheader()
        writer.writerows(rows)
    data = text.getvalue().encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def shard(folder, rows, suffixes=("parquet", "jsonl", "csv.gz")):
    """Replace the folder's files with one for each suffix."""
    for old in folder.glob("*"):
        old.unlink()
    for number, suffix in enumerate(suffixes):
        run = rows[len(rows) * number // len(suffixes) : len(rows) * (number + 1) // len(suffixes)]
        write(folder / f"{number}.{suffix}", run)
    return folder


def vectors(output, **options):
    table = pq.read_table(output, **options)
    found = dict(zip(table["id"].to_pylist(), table["embedding"].to_numpy()))
    assert len(found) == len(table), "an id is repeated"
    return found


def manifest(output):
    return json.loads((output / "_manifest.json").read_text())


def assert_holds(output, model, rows, **options):
    found = output if isinstance(output, dict) else vectors(output)
    assert found.keys() == {row["id"] for row in rows}
    expected = model.encode_document([row["text"] for row in rows], **options)
    np.testing.assert_allclose(np.stack([found[row["id"]] for row in rows]), expected, atol=1e-5, rtol=0)
    assert isinstance(output, dict) or manifest(output)["complete"]


def changes(path):
    return {row["id"]: row["change"] for row in map(json.loads, path.read_text().splitlines())}


def counts(report):
    return report.encoded, report.reused, report.removed
