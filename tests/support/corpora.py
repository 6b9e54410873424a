"""Small corpora, and reading the corpus job's output as another program would."""

import csv
import gzip
import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from . import models


def documents(count, seed=0, first=0):
    """Return rows with distinct texts, and ids such as "007"."""
    texts = models.texts(count, seed)
    return [{"id": f"{row:03d}", "text": f"{text} {row}"} for row, text in enumerate(texts, first)]


def edited(rows):
    """Return the rows with three documents removed, two changed and four added, in another order."""
    result = []
    for row in rows[3:]:
        is_changed = row["id"] in ("010", "080")
        result.append({**row, "text": row["text"] + " bap"} if is_changed else row)
    result += documents(4, seed=1, first=100)
    return random.Random(0).sample(result, len(result))


# What a file of changes lists after `edited`.
EDITS = {
    **dict.fromkeys(["000", "001", "002"], "removed"),
    **dict.fromkeys(["010", "080", "100", "101", "102", "103"], "changed"),
}


def write(path, rows):
    """Write the rows in the format that the file's name says."""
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
        start = len(rows) * number // len(suffixes)
        stop = len(rows) * (number + 1) // len(suffixes)
        write(folder / f"{number}.{suffix}", rows[start:stop])
    return folder


def vectors(output, **options):
    """Return an output's vectors by their id."""
    table = pq.read_table(output, **options)
    found = dict(zip(table["id"].to_pylist(), table["embedding"].to_numpy()))
    assert len(found) == len(table), "an id is repeated"
    return found


def manifest(output):
    return json.loads((output / "_manifest.json").read_text())


def assert_holds(output, model, rows, **options):
    """Check that a complete output, or a dict of vectors by id, has the model's vectors for just these rows."""
    found = output if isinstance(output, dict) else vectors(output)
    assert found.keys() == {row["id"] for row in rows}
    expected = model.encode_document([row["text"] for row in rows], **options)
    np.testing.assert_allclose(np.stack([found[row["id"]] for row in rows]), expected, atol=1e-5, rtol=0)
    if not isinstance(output, dict):
        assert manifest(output)["complete"]


def changes(path):
    """Return what a .jsonl file of changes says of each id."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return {row["id"]: row["change"] for row in rows}


def counts(report):
    return report.encoded, report.reused, report.removed
