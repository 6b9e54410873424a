"""The files in `tests/stored/models-1` were written by the first release, and are never written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.compression import fake_quantize
from sentence_transformers.accelerated.curves import read_curves

from .onnx.test_runtimes import encode

FOLDER = Path(__file__).parent / "stored" / "models-1"
EXPECTED = json.loads((FOLDER / "vectors.json").read_text())
TEXTS = EXPECTED["texts"]


@pytest.mark.parametrize("name", ["pruned", "performer"])
def test_a_stored_model_gives_its_vectors(name):
    np.testing.assert_allclose(SentenceTransformer(str(FOLDER / name)).encode(TEXTS), EXPECTED[name], atol=1e-5)


def test_stored_scales_and_their_export_give_their_vectors():
    model = SentenceTransformer(str(FOLDER / "pruned"))
    for found in (encode(model, FOLDER / "int8.onnx", TEXTS), fake_quantize(model).encode(TEXTS)):
        assert np.median(np.abs(found - EXPECTED["int8"]).max(axis=1)) < 1e-5


def test_stored_figures_are_read():
    assert list(read_curves(FOLDER / "performer")["train/loss"]) == [1, 2]


@pytest.mark.parametrize("name", ["pruned", "performer"])
def test_a_later_format_is_refused(tmp_path, name):
    path = shutil.copytree(FOLDER / name, tmp_path / name) / "config.json"
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="Upgrade"):
        SentenceTransformer(str(path.parent))


def test_int8_scales_of_a_later_format_are_refused():
    model = SentenceTransformer(str(FOLDER / "pruned"))
    model[0].config.int8_scales = {"version": 2}
    with pytest.raises(ValueError, match=r"int8_scales entry has format 2.*Upgrade"):
        fake_quantize(model)
