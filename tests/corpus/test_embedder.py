"""`Embedder`, called as Ray Data calls it."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sentence_transformers.accelerated import Embedder
from sentence_transformers.accelerated.corpus import load_ranges

from ..support.corpora import assert_holds, vectors

KINDS = {
    "numpy": lambda rows: {name: np.array([row[name] for row in rows], object) for name in ("id", "text")},
    "pandas": lambda rows: pd.DataFrame(rows, columns=["id", "text"]),
    "pyarrow": lambda rows: pa.Table.from_pylist(rows, pa.schema({"id": "string", "text": "string"})),
}


@pytest.mark.parametrize("batch_of", KINDS.values(), ids=KINDS)
def test_each_kind_of_batch_comes_back_in_kind(zoo, model, rows, batch_of):
    embed = Embedder(str(zoo / "bert"), prompt="bap ", truncate_dim=8)
    batch = batch_of(rows)
    result = embed(batch)
    assert type(result) is type(batch)
    result = result.to_pydict() if isinstance(result, pa.Table) else result
    assert_holds(dict(zip(result["id"], result["embedding"])), model, rows, prompt="bap ", truncate_dim=8)
    assert len(embed(batch_of([]))["embedding"]) == 0
    with pytest.raises(ValueError, match=r"row 1 .*'text' is null"):
        embed(batch_of([rows[0], {"id": "x", "text": None}]))


def test_int8_takes_the_ranges_of_a_job(job, model, rows, output):
    with pytest.raises(ValueError, match="ranges="):
        Embedder(model, dtype="int8")
    job(dtype="int8")
    found = Embedder(model, dtype="int8", ranges=load_ranges(output))(KINDS["numpy"](rows))["embedding"]
    np.testing.assert_allclose(found, np.stack([vectors(output)[row["id"]] for row in rows]).astype(int), atol=1)


def test_onnx(model, rows):
    result = Embedder(model, runtime="onnx", keep_columns="id")(KINDS["numpy"](rows))
    assert list(result) == ["id", "embedding"]
    assert_holds(dict(zip(result["id"], result["embedding"])), model, rows)


def test_an_embedder_takes_a_column_of_texts_and_integers(model):
    found = Embedder(model, ["title", "text"])({"title": ["bap", 7, float("nan")], "text": ["dip"] * 3})
    np.testing.assert_allclose(found["embedding"], model.encode(["bap dip", "7 dip", "dip"]), atol=1e-5)
