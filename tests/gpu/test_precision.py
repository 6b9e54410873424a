"""TF32, and evaluation under mixed precision."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from sentence_transformers.accelerated.encoding.chunk_encoder import ChunkEncoder
from sentence_transformers.accelerated.encoding.options import EncodeOptions
from sentence_transformers.accelerated.modeling.packing.packer import Packer
from sentence_transformers.accelerated.modeling.probe import Padding, padding_of
from torch.utils.data import DataLoader

from ..losses.test_contrastive import IN_BATCH
from ..onnx.test_runtimes import cosines
from ..support import flash_stub, models
from ..support.devices import GPU
from ..support.ranks import rank
from ..support.reference import assert_same_training
from .test_training import ROWS, expected_in_batch, in_batch

TEXTS = models.texts(20)


@contextlib.contextmanager
def tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("coarse", [tf32, lambda: torch.autocast(GPU, torch.float16)], ids=["tf32", "autocast"])
@pytest.mark.parametrize("kind", ["bert", "llama", "gpt2"])
def test_coarse_products_change_no_probes_verdict(zoo, kind, coarse):
    model = models.load(zoo, kind)
    expected = model.encode(TEXTS)
    with coarse():
        packs = padding_of(model.to(GPU)) is Padding.INERT and Packer.checked(model) is not None
        vectors = ChunkEncoder(model).encode(TEXTS, EncodeOptions())
    assert packs == (kind != "gpt2")  # its positions count the padding on the left
    assert cosines(vectors.astype(np.float64), expected).min() > 0.9999


@pytest.mark.parametrize(
    ("settings", "options"), [({"mixed_precision": "bf16"}, {}), ({}, {"use_amp": True})], ids=["bf16", "use_amp"]
)
def test_flash_attention_with_fp32_weights_is_evaluated_and_saved(gpus, zoo, tmp_path, settings, options):
    def train():
        model = flash_stub.load(zoo)
        seen = []

        def evaluator(model, **_):
            vectors = model.encode(TEXTS, convert_to_tensor=True)
            assert (vectors @ vectors.T).dtype == torch.float32
            seen.append(vectors.cpu().numpy())
            return 1.0

        more = {"evaluator": evaluator, "output_path": tmp_path, **options}
        more["validation_objectives"] = [(DataLoader(ROWS[:8], 4), IN_BATCH(model))]
        more["callback"] = lambda *_: seen.append(model.encode(TEXTS))
        result = in_batch(zoo, 8 // gpus.size, settings=settings, load=lambda *_: model, **more)
        assert "forward" not in vars(model)
        assert len(seen) == (2 if rank() == 0 else 0)
        return result, seen

    results, (seen, *_) = zip(*gpus.run(train))
    assert_same_training(results, expected_in_batch(zoo), tolerance=0.1)
    for vectors in seen:
        assert cosines(vectors, models.load(tmp_path, "").encode(TEXTS)).min() > 0.999


def test_a_copy_that_an_evaluator_keeps_computes_in_fp32(zoo):
    copies = []

    def evaluator(model, **_):
        copies.append((copy.deepcopy(model), model.encode(TEXTS)))
        return 1.0

    in_batch(zoo, 24, settings={"mixed_precision": "bf16"}, evaluator=evaluator)
    kept, coarse = copies[0]
    plain = models.load(zoo)
    plain.load_state_dict(kept.state_dict())
    np.testing.assert_allclose(kept.encode(TEXTS), plain.encode(TEXTS), atol=1e-4)
    assert 1e-3 < np.abs(coarse - plain.encode(TEXTS)).max() < 0.1
