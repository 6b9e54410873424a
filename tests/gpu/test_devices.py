"""Modules on two devices, and GPUs that lack what a recent NVIDIA GPU has: T4, V100 and MPS, by imitation."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.encoding.chunk_encoder import ChunkEncoder
from sentence_transformers.accelerated.encoding.engines.base import InProcessEngine
from sentence_transformers.accelerated.encoding.engines.pool import Pool
from sentence_transformers.accelerated.encoding.options import EncodeOptions
from sentence_transformers.accelerated.encoding.runtime import Runtime
from sentence_transformers.accelerated.modeling.packing import break_even as tuning
from sentence_transformers.accelerated.modeling.packing import varlen
from sentence_transformers.sentence_transformer import losses, modules
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from ..support import models, reference
from ..support.counting import counted
from ..support.devices import GPU
from ..support.ranks import logged
from ..support.reference import SGD, assert_same_training, batches
from .test_training import ROWS, fit

TEXTS = models.texts(100)


@pytest.mark.parametrize("way", ["plain", "engine"])
def test_a_module_that_is_added_or_moved_later_follows_the_model(model, speedups, way):
    dense = modules.Dense(models.WIDTH, 8)
    expected = dense({"sentence_embedding": model.encode(TEXTS, convert_to_tensor=True).clone()})["sentence_embedding"]
    model.to(GPU).encode(TEXTS)
    model.add_module("dense", dense)
    for _ in range(2):
        speedups.reset_mock()
        found = model.encode(TEXTS) if way == "plain" else ChunkEncoder(model).encode(TEXTS, EncodeOptions())
        np.testing.assert_allclose(found, expected.detach(), atol=1e-4)
        assert speedups.called and dense.linear.weight.device.type == GPU and not dense.linear.weight.is_inference()
        dense.to("cpu")


def test_an_override_that_writes_a_file_gets_tensors_on_the_models_device(zoo, tmp_path):
    class Shifted(SentenceTransformer):
        def encode(self, inputs, **options):
            vectors = super().encode(inputs, convert_to_tensor=True, **options)
            return vectors + torch.ones(models.WIDTH, device=self.device)

    model = Shifted(str(zoo / "bert"), device=GPU)
    here = Pool(model, None, Runtime(), InProcessEngine(ChunkEncoder(model)))  # a worker would be a new interpreter
    found = model.encode(TEXTS, output_path=tmp_path / "x.npy", pool=here)
    np.testing.assert_allclose(found, model.encode(TEXTS).cpu(), atol=1e-4)


@contextmanager
def without(*kernels):
    missing = mock.Mock(side_effect=RuntimeError("FlashAttention only supports Ampere GPUs or newer."))
    varlen.checked_kernel.cache_clear()
    try:
        with mock.patch.multiple(varlen, **{name: lambda *args: missing() for name in kernels}), logged() as messages:
            yield
    finally:
        varlen.checked_kernel.cache_clear()
    assert messages == []


def test_a_gpu_without_flash_attention_quietly_takes_the_next_kernel(zoo, model, speedups):
    halved = models.load(zoo).to(GPU, torch.float16)
    with without("_flash", "_varlen_attn"):
        halved.encode(TEXTS)
        with counted() as counts:
            found = halved.encode(TEXTS)
    np.testing.assert_allclose(found, model.encode(TEXTS), atol=0.02)
    assert counts["padded attention"] == 0


def test_a_gpu_without_flash_attention_trains_a_compiled_model(zoo):
    model = models.load(zoo)
    plain = models.load(zoo)
    expected = reference.train(plain, losses.TripletLoss(plain), batches(ROWS[:12], 12))
    settings = {"mixed_precision": "bf16", "dynamo_backend": "aot_eager"}
    with without("_flash", "_varlen_attn"):
        found = fit(model, [(DataLoader(ROWS[:12], 12), losses.TripletLoss(model))], settings, **SGD)
    assert_same_training([found], expected, tolerance=0.15)


class LikeMPS(TorchDispatchMode):
    """Refuses float64, and the operations that we might use and that MPS lacks in torch 2.7."""

    MISSING = ("take", "index_copy", "index_copy_", "_flash_attention_forward", "_efficient_attention_forward")

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        tensors = [each for each in (*args, result) if torch.is_tensor(each) and each.device.type == GPU]
        if tensors and operation.__name__.partition(".")[0] in self.MISSING:
            raise NotImplementedError(f"The operator {operation} is not currently implemented for the MPS device.")
        if any(each.dtype == torch.float64 for each in tensors):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")
        return result


def test_mps_encodes_and_trains_on_packed_batches(zoo, speedups):
    model = models.load(zoo).to(GPU)
    plain = models.load(zoo)
    vectors = plain.encode(TEXTS)
    expected = reference.train(plain, losses.TripletLoss(plain), batches(ROWS, 12))
    with without("_varlen_attn"), LikeMPS():
        np.testing.assert_allclose(model.encode(TEXTS), vectors, atol=1e-4)
        speedups.reset_mock()
        np.testing.assert_allclose(ChunkEncoder(model).encode(TEXTS, EncodeOptions()), vectors, atol=1e-4)
        assert speedups.called
        found = fit(model, [(DataLoader(ROWS, 12), losses.TripletLoss(model))], **SGD)
    assert_same_training([found], expected, tolerance=2e-3)


def test_attention_back_ends_that_are_turned_off_are_not_used():
    use = varlen.AttentionSpec(torch.device(GPU, 0), torch.float16, 16, 1, False, False, False, False)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION]):
        assert varlen.kernel_for(use) is varlen._memory_efficient
    with sdpa_kernel([SDPBackend.MATH]):
        assert varlen.kernel_for(use) is None


def test_timing_waits_for_the_models_device():
    waits = []
    device = torch.device(GPU, 1)
    for synchronize, expected in ((lambda device=0: waits.append(device), device), (lambda: waits.append(0), 0)):
        with mock.patch.object(torch.get_device_module(device), "synchronize", synchronize):
            tuning._seconds(lambda: None, device)
        assert waits.pop() == expected
