"""Work on GPUs, against references on the CPU: on CUDA with `make test-gpu`, on a stand-in with `make test-standin`.

On CUDA two ranks talk over NCCL, also where they must share one GPU.
"""

import os

import pytest
import torch

from ..support.devices import GPU
from ..support.ranks import Ranks
from ..support.strict import no_fallback  # noqa: F401

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic algorithms


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    if GPU == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def pair():
    ranks = Ranks(2, machines=2 if torch.cuda.device_count() == 1 else 1, on_gpus=True)
    yield ranks
    ranks.stop()


@pytest.fixture(params=["one", "pair"])
def gpus(request):
    return request.getfixturevalue(request.param)
