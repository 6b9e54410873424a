"""int8 files and chunks, whose ranges come from the whole input."""

import os
import shutil
from unittest import mock

import numpy as np
import pytest
from accelerate import Accelerator
from sentence_transformers import quantize_embeddings
from sentence_transformers.accelerated.encoding import load_ranges

from ...support import models
from ...support.ranks import logged
from ..common import record_batch_sizes
from .test_writer import STORED, TEXTS, interrupt


@pytest.mark.parametrize("precision", ["int8", "uint8"])
@pytest.mark.parametrize("texts", ["bap", ["bap"], ["bap"] * 3])
def test_one_vector_cannot_calibrate_itself(model, path, texts, precision):
    with model.start_multi_process_pool(["cpu"]) as pool:
        for way in (
            lambda: model.encode(texts, pool=pool, precision=precision),
            lambda: model.encode(texts, pool=pool, precision=precision, output_path=path),
            lambda: list(model.encode_chunks(texts, pool, precision=precision)),
        ):
            with pytest.raises(ValueError, match=r"single embedding.*ranges="):
                way()
        assert not os.listdir(path.parent)
        ranges = np.tile([[-3.0], [3.0]], models.WIDTH)
        ours = model.encode(texts, pool=pool, precision=precision, ranges=ranges)
    assert np.abs(ours.astype(int) - quantize_embeddings(model.encode(texts), precision, ranges=ranges)).max() <= 1


def assert_as_stocks_int8(found, model, texts):
    expected = model.encode(texts, precision="int8")
    assert found.dtype == np.int8 and np.abs(found.astype(int) - expected).max() <= 1
    assert np.mean(found != expected) < 0.001


def test_int8_has_the_ranges_of_all_rows_across_a_resume_and_for_queries(model, path):
    interrupt(model, path, precision="int8")
    with pytest.raises(ValueError, match="until it is finished"):
        load_ranges(path)
    rows = record_batch_sizes(model)
    for _ in range(2):
        vectors = model.encode_multi_process(iter(TEXTS), output_path=path, precision="int8", accelerator=Accelerator())
    assert sum(rows) == 2 + 2000 - 768  # with two probes
    assert_as_stocks_int8(vectors, model, TEXTS)
    assert sorted(os.listdir(path.parent)) == ["x.npy", "x.npy.json"]
    queries = model.encode_multi_process(TEXTS[1500:1510], precision="int8", ranges=load_ranges(path))
    assert np.mean(queries != vectors[1500:1510]) < 0.01


@pytest.mark.parametrize("wrap", [list, iter])
@pytest.mark.quick_cases(1)
def test_int8_clips_no_late_or_rare_row(path, wrap):
    model = models.by_formula()
    texts = ["bap dar", "bap bap dar"] * 9000
    texts[-2:] = "fit", "gut"
    options = {"precision": "int8", "accelerator": Accelerator(), "batch_size": 512}
    assert_as_stocks_int8(model.encode(wrap(texts), output_path=path, **options), model, texts)
    firsts, parts = zip(*model.encode_chunks(wrap(texts), **options))
    assert list(firsts) == [0, *np.cumsum(list(map(len, parts)))[:-1]]
    assert np.array_equal(np.concatenate(parts), np.load(path))


@pytest.mark.parametrize("step", ["encoding.npy.file.digest_items", "encoding.npy.file.EmbeddingFile._publish"])
def test_an_int8_file_survives_a_failure_in_its_last_steps(model, path, step):
    options = {"output_path": path, "precision": "int8", "accelerator": Accelerator()}
    with mock.patch(f"sentence_transformers.accelerated.{step}", side_effect=OSError), pytest.raises(OSError):
        model.encode(TEXTS[:300], **options)
    rows = record_batch_sizes(model)
    found = model.encode(TEXTS[:300], **options)
    assert sum(rows) == 1 and sorted(os.listdir(path.parent)) == ["x.npy", "x.npy.json"]
    assert_as_stocks_int8(found, model, TEXTS[:300])


@pytest.mark.slow
def test_ranks_share_an_int8_file(two, zoo, model, path):
    def encode():
        return np.array(models.load(zoo).encode_multi_process(iter(TEXTS), output_path=path, precision="int8"))

    for result in two.run(encode):
        assert_as_stocks_int8(result, model, TEXTS)


def test_a_calibration_that_does_not_fit_is_reported(model, path):
    with logged() as messages:
        model.encode_multi_process(
            TEXTS, output_path=path, precision="int8", ranges=np.tile([[0], [0.1]], models.WIDTH)
        )
    assert len(messages) == 1
    assert "clipped" in messages[0]


def test_int8_chunks_share_a_calibration(model):
    chunks = model.encode_chunks(TEXTS, precision="int8")
    vectors = np.concatenate([vectors for _, vectors in chunks])
    assert np.mean(vectors != quantize_embeddings(model.encode(TEXTS), "int8", ranges=chunks.ranges)) < 0.001


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_int8_file_of_each_format_is_resumed(tmp_path, version):
    model = models.by_formula()
    path = tmp_path / "unfinished"
    shutil.copytree(STORED / f"embeddings-{version}-int8", tmp_path, dirs_exist_ok=True)
    rows = []
    model.register_forward_hook(lambda _, __, output: rows.append(len(output["sentence_embedding"])))
    vectors = model.encode(TEXTS[:20], output_path=path, precision="int8", accelerator=Accelerator())
    assert sum(rows) == 1 + 8
    expected = quantize_embeddings(model.encode(TEXTS[:20]), "int8", load_ranges(path))
    assert np.abs(vectors - expected.astype(int)).max() <= 1
