"""Work on GPUs, against references on the CPU. Two ranks talk over NCCL, also where they must share one GPU."""

import os

import pytest
import torch

from ..support.ranks import Ranks

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic algorithms


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def pair():
    ranks = Ranks(2, machines=1 if torch.cuda.device_count() > 1 else 2, on_gpus=True)
    yield ranks
    ranks.stop()


@pytest.fixture(params=["one", "pair"])
def gpus(request):
    return request.getfixturevalue(request.param)
