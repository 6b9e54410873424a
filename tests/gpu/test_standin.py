"""The stand-in keeps the rules that the other tests rely on. On CUDA, these check that the rules are CUDA's."""

import pytest
import torch
import torch.distributed as dist

from ..support import standin
from ..support.devices import GPU, needs_standin
from .test_training import accelerator


def test_its_tensors_do_not_mix_with_the_cpus():
    values = torch.ones(2, device=GPU)
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()


def test_it_has_its_own_generator():
    before = torch.get_rng_state()
    assert not torch.equal(torch.rand(8, device=GPU), torch.rand(8, device=GPU))
    assert torch.equal(torch.get_rng_state(), before)


def test_its_collectives_refuse_cpu_tensors(pair):
    def reduce():
        with accelerator():
            dist.all_reduce(torch.ones(1))

    assert all("device type cpu" in str(error) for error in pair.errors(reduce))


@needs_standin("only it counts")
def test_it_counts_where_the_host_would_wait():
    values = torch.ones(2, device=GPU)
    with standin.host_waits() as waits:
        total = (values * 2).sum()
        assert not waits
        total.item()
        values.cpu()
    assert sum(waits.values()) == 2
    assert all(place.startswith(__file__) for _, place in waits)
