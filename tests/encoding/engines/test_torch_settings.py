"""torch's settings hold wherever the work is done."""

import multiprocessing
import sys
from contextlib import contextmanager
from unittest import mock

import joblib
import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer, SparseEncoder
from sentence_transformers.accelerated.distributed.process_group import world_group
from sentence_transformers.accelerated.encoding.engines.pool import resolve_devices
from sentence_transformers.accelerated.encoding.engines.ranks import run_with_shared_encoding
from sentence_transformers.accelerated.encoding.runtime import Runtime
from sentence_transformers.accelerated.modeling.cpu import matmul
from sentence_transformers.accelerated.modeling.cpu.batch_threads import open_batch_threads
from sentence_transformers.accelerated.utils.torch_settings import TorchSettings
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...support import models


def observed():
    return [
        torch.backends.cuda.matmul.fp32_precision == "tf32",
        torch.backends.mkldnn.matmul.fp32_precision == "bf16",
        torch.backends.cudnn.conv.fp32_precision == "tf32",
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype() == torch.float64,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.benchmark,
        torch.is_autocast_enabled("cpu"),
        float(torch.tensor(1e-38, dtype=torch.float32) / 100) == 0,
    ]


class Observing(torch.nn.Module):
    def forward(self, features):
        return {"sentence_embedding": torch.tensor([observed()] * len(features["sentence_embedding"])).float()}


@contextmanager
def restored():
    with TorchSettings.current().in_process():
        try:
            yield
        finally:
            torch.set_flush_denormal(False)


CHANGES = [
    lambda: torch.set_float32_matmul_precision("high"),
    lambda: torch.set_float32_matmul_precision("medium"),
    lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    lambda: torch.use_deterministic_algorithms(True),
    lambda: torch.set_default_dtype(torch.float64),
    lambda: setattr(torch.backends.mkldnn, "enabled", False),
    lambda: setattr(torch.backends.cudnn, "benchmark", True),
    lambda: torch.set_flush_denormal(True),
]


def test_a_running_worker_follows_each_setting_and_its_end():
    model = models.by_formula().append(Observing())
    usual = observed()
    with model.start_multi_process_pool(["cpu"]) as pool:
        for change in CHANGES:
            with restored():
                change()
                assert model.encode("bap", pool=pool).tolist() == observed() != usual
            assert model.encode("bap", pool=pool).tolist() == observed() == usual
        for block in (torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH)):
            with block:
                assert model.encode("bap", pool=pool).tolist() == observed() != usual


def test_a_pools_queue_takes_the_callers_autocast():
    model = models.by_formula().append(Observing())
    with model.start_multi_process_pool(["cpu"]) as pool, torch.autocast("cpu"):
        assert model.encode("bap", pool=dict(pool)).tolist() == observed()


class WithOwnPool(SentenceTransformer):
    def _multi_process(self, *args, **options):
        return super()._multi_process(*args, **options)


@pytest.mark.parametrize("kind", [SparseEncoder, WithOwnPool])
def test_stocks_workers_follow_the_settings_too(kind, monkeypatch):
    fork = multiprocessing.get_context("fork")
    monkeypatch.setattr("torch.multiprocessing.get_context", lambda method: fork)  # it starts sooner
    model = kind(modules=[*models.by_formula(), Observing()], device="cpu")
    usual = observed()
    pool = model.start_multi_process_pool(["cpu"])

    def in_worker():
        return model.encode(["bap"], pool=pool, convert_to_tensor=True).to_dense()[0].tolist()

    try:
        with restored(), torch.autocast("cpu"):
            torch.set_float32_matmul_precision("high")
            assert in_worker() == observed() != usual
        assert in_worker() == usual
    finally:
        model.stop_multi_process_pool(pool)


def test_ranks_that_serve_an_evaluator_take_its_settings(two):
    def on_rank():
        from accelerate import Accelerator

        Accelerator()
        model = models.by_formula().append(Observing())
        usual = observed()

        def evaluate():
            with restored(), torch.autocast("cpu"):
                torch.set_float32_matmul_precision("high")
                return model.encode(models.texts(200)), observed()

        return run_with_shared_encoding(model, world_group(), evaluate), observed() == usual

    for (found, expected), is_restored in two.run(on_rank):
        assert np.all(found == expected) and is_restored


def test_streams_flush_denormals_as_their_caller_does(speedups):
    with restored():
        torch.set_flush_denormal(True)
        with open_batch_threads(torch.device("cpu")) as streams:
            assert streams is None or list(streams.map(lambda _: observed(), [0, 1])) == [observed()] * 2


def test_our_matmul_steps_aside_for_bf16_products(monkeypatch):
    values = torch.ones(256, 256)
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    with mock.patch.object(matmul, "onednn_linear") as onednn, restored():
        matmul.matmul(values, values)
        torch.set_float32_matmul_precision("medium")
        matmul.matmul(values, values)
    assert onednn.call_count == 1


@pytest.mark.parametrize(
    "files",
    [{"cpu.max": "200000 100000"}, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_quota_bounds_the_default_pool(files, tmp_path, monkeypatch):
    context = sys.modules[joblib.externals.loky.cpu_count.__module__]
    files = {f"/sys/fs/cgroup/{name}": content for name, content in files.items()}
    with monkeypatch.context() as patch:
        patch.setattr("os.cpu_count", lambda: 96)
        patch.setattr("os.sched_getaffinity", lambda _: range(96))
        patch.setattr("os.path.exists", files.__contains__)
        patch.setattr(context, "open", lambda name: mock.mock_open(read_data=files[name])(), raising=False)
        assert resolve_devices(None, Runtime("onnx")) == ["cpu"] * 2
