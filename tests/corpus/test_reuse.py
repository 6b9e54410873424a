"""A transformer's vectors are reused to the bit, and never under another model or other options."""

import numpy as np
import pytest
from sentence_transformers.accelerated import encode_corpus
from sentence_transformers.accelerated.corpus import load_ranges

from ..support import models
from ..support.corpora import EDITS, assert_holds, changes, counts, edited, manifest, shard, vectors


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.quick_cases(1)
def test_only_new_and_changed_texts_are_encoded(job, model, rows, inputs, tmp_path, output, dtype):
    job(dtype=dtype)
    before = vectors(output)
    ranges = manifest(output)["record"]["ranges"]
    rows = edited(rows)
    shard(inputs, rows, ("tsv", "jsonl.gz", "parquet", "parquet", "csv"))
    assert counts(job(dtype=dtype, changes=tmp_path / "changes.jsonl")) == (6, 85, 3)
    assert changes(tmp_path / "changes.jsonl") == EDITS
    after = vectors(output)
    assert all(np.array_equal(after[name], before[name]) for name in before.keys() - EDITS.keys())
    if dtype == "float32":
        assert_holds(output, model, rows)
    else:
        np.testing.assert_array_equal(load_ranges(output), np.float32(ranges))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"prompt": "bap "}, "prompt"),
        ({"dtype": "float16"}, "dtype"),
        ({"truncate_dim": 8}, "truncate_dim"),
        ({"normalize_embeddings": True}, "normalize_embeddings"),
        ({"text_columns": ["id", "text"]}, "text_columns"),
        ({"id_column": None}, "id_column"),
        ({"keep_columns": "text"}, "keep_columns"),
    ],
)
@pytest.mark.quick_cases(2)
def test_another_option_is_refused_by_name(job, model, rows, output, options, named):
    job()
    with pytest.raises(ValueError, match=f"{named}.*--overwrite"):
        job(**options)
    assert_holds(output, model, rows)
    assert job(overwrite=True, **options).encoded == (0 if named in ("id_column", "keep_columns") else 90)
    assert len(vectors(output)) == 90 and job(**options).encoded == 0


def test_another_model_is_refused_unless_it_overwrites(job, zoo, rows, inputs, tmp_path, output):
    job()
    other = models.load(zoo, "roberta")
    with pytest.raises(ValueError, match="model"):
        encode_corpus(other, inputs, output, "id")
    shard(inputs, rows[1:])
    encode_corpus(other, inputs, output, "id", overwrite=True, changes=tmp_path / "changes.jsonl")
    assert_holds(output, other, rows[1:])
    assert changes(tmp_path / "changes.jsonl") == {row["id"]: "changed" for row in rows} | {"000": "removed"}


def test_advice_to_overwrite_names_the_prompt_that_would_be_lost(job):
    job(prompt="dip ")
    with pytest.raises(ValueError, match=r"--overwrite.*set `prompt` to 'dip '"):
        job(keep_columns="text")
    with pytest.raises(ValueError, match=r"\(overwrite=True\)\.$"):
        job(keep_columns="text", prompt="dip ")
