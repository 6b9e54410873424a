"""Pools, ranks, the chunk encoder and compression on a GPU give the CPU's results."""

import os
import signal

import numpy as np
import pytest
import torch
from sentence_transformers.accelerated.compression import export_onnx, fake_quantize, shrink
from sentence_transformers.accelerated.encoding.chunk_encoder import ChunkEncoder
from sentence_transformers.accelerated.encoding.options import EncodeOptions
from sentence_transformers.sentence_transformer.losses import LayerwiseDistillationLoss
from torch.utils.data import DataLoader

from ..compression.test_int8 import typical_error
from ..onnx.test_runtimes import cosines, encode
from ..support import models
from ..support.devices import GPU, needs_cuda
from ..support.reference import SGD, weights
from .test_training import accelerator, fit, packing

TEXTS = [*models.texts(700 if GPU == "cuda" else 150, longest=150), ""]
LEAST_COSINE = {torch.float32: 1 - 1e-6, torch.float16: 0.9999, torch.bfloat16: 0.99}


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


@needs_cuda("the default pool knows the kinds of GPU by name")
def test_the_default_pool_uses_every_gpu(model):
    with model.start_multi_process_pool() as pool:
        assert [each.device for each in pool["processes"]] == [f"cuda:{n}" for n in range(torch.cuda.device_count())]
        assert_close(model.encode(TEXTS, pool=pool), model.encode(TEXTS))


def test_a_pool_replaces_a_dead_worker(model, tmp_path):
    expected = model.encode(TEXTS)
    with model.start_multi_process_pool([f"{GPU}:0"]) as pool:
        assert_close(model.encode(TEXTS, pool=pool), expected)
        os.kill(pool["processes"][0].pid, signal.SIGKILL)
        assert_close(model.encode_multi_process(iter(TEXTS), pool, output_path=tmp_path / "vectors.npy"), expected)
        tokens = model.encode(TEXTS[:3], pool=pool, output_value="token_embeddings")
    assert_close(torch.cat(tokens), torch.cat(model.encode(TEXTS[:3], output_value="token_embeddings")))
    assert model.device.type == "cpu"


def test_a_model_on_a_gpu_stays_there_and_serves_any_workers(model):
    expected = model.encode(TEXTS)
    assert_close(model.to(GPU).encode(TEXTS, device=[f"{GPU}:0", f"{GPU}:0", "cpu"]), expected)
    assert_close(encode(model, "onnx", TEXTS), expected)
    assert model.device.type == GPU


@pytest.mark.parametrize("kind", models.KINDS)
def test_ranks(gpus, zoo, kind):
    def on_rank():
        with accelerator() as made:
            model = models.load(zoo, kind)
            vectors = model.encode_multi_process(TEXTS, accelerator=made)
        assert model.device.type == GPU
        return vectors

    for vectors in gpus.run(on_rank):
        assert_close(vectors, models.load(zoo, kind).encode(TEXTS))


def test_ranks_write_one_file(pair, zoo, model, tmp_path):
    def on_rank():
        with accelerator() as made:
            models.load(zoo).encode_multi_process(TEXTS, accelerator=made, output_path=tmp_path / "vectors.npy")

    pair.run(on_rank)
    assert_close(np.load(tmp_path / "vectors.npy"), model.encode(TEXTS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["bert", "roberta", "llama"])
def test_packed_batches(zoo, kind, dtype):
    encoder = ChunkEncoder(models.load(zoo, kind).to(GPU, dtype))
    with packing() as run:
        vectors = encoder.encode(TEXTS, EncodeOptions(batch_size=32))
    assert run.call_count > 3
    assert cosines(vectors.astype(np.float64), models.load(zoo, kind).encode(TEXTS)).min() > LEAST_COSINE[dtype]


def test_a_batch_that_does_not_fit_is_halved(model):
    expected = model.encode(TEXTS)
    sizes = []

    def hungry(_, call):
        sizes.append(len(call[0]["input_ids"]))
        torch.empty(1 << 40 if sizes[-1] > 100 else 0, device=GPU)

    model.register_forward_pre_hook(hungry)
    assert_close(ChunkEncoder(model.to(GPU)).encode(TEXTS, EncodeOptions(batch_size=512)), expected)
    assert max(sizes) > 100


@pytest.mark.parametrize(
    "sizes", [{"heads": 1, "intermediate_size": 20, "refit": True}, {"hidden_size": 16, "layers": 1}], ids=str
)
def test_shrinking_gives_the_cpus_student(gpus, zoo, model, sizes):
    def on_rank():
        with accelerator() as made:
            student = shrink(models.load(zoo).to(GPU), TEXTS[:100], accelerator=made, **sizes)
        assert all(parameter.device.type == GPU for parameter in student.parameters())
        return weights(student)

    for result in gpus.run(on_rank):
        torch.testing.assert_close(result, weights(shrink(model, TEXTS[:100], **sizes)), atol=1e-3, rtol=1e-3)


def test_int8_training_mirrors_the_export(zoo, model, tmp_path):
    student = fake_quantize(models.load(zoo).to(GPU))
    texts = models.texts(60, longest=8)
    loader = DataLoader(models.examples(16, 1), 8)
    fit(student, [(loader, LayerwiseDistillationLoss(student, model))], learning_rates={"_scale": 30}, **SGD)
    exported = encode(student, export_onnx(student, tmp_path, int8=True), texts)
    assert typical_error(student.encode(texts), exported) < 1e-5
    assert student.device.type == GPU
