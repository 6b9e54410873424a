"""`Accelerator.end_training` destroys the process group, and later calls must still work together."""

import itertools
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from sentence_transformers.accelerated.compression import shrink
from sentence_transformers.accelerated.distributed import launcher
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ..support import models, reference
from ..support.accelerators import fresh_state
from ..support.ranks import rank
from ..support.reference import SGD, assert_same_training, weights
from ..training.backends import test_sharded as sharded

ROWS = models.examples(12)
TEXTS = models.texts(60)


@pytest.fixture(autouse=True)
def _group_restarted(two):
    """Hand the session's ranks to the next test with a running process group."""
    yield
    two.run(launcher.join_process_group)


def ended():
    """An Accelerator on which the user has called `end_training`."""
    launcher.join_process_group()
    made = Accelerator(cpu=True)
    made.end_training()
    assert not dist.is_initialized()
    return made


@pytest.mark.parametrize("second", ["the old one", "a new one", "none"])
@pytest.mark.quick_cases(1)
def test_a_second_fit_trains_on_all_ranks(two, zoo, model, second):
    def train():
        model = models.load(zoo)
        objectives = [(DataLoader(ROWS, 2), L.CoSENTLoss(model))]
        with fresh_state():
            first = Accelerator(cpu=True)
            model.fit(objectives, accelerator=first, **SGD)
            first.end_training()
            accelerator = first
            if second == "a new one":
                accelerator = Accelerator(cpu=True)
            elif second == "none":
                accelerator = None
            model.fit(objectives, accelerator=accelerator, **SGD)
        return weights(model)

    assert_same_training(two.run(train), reference.train(model, L.CoSENTLoss(model), 2 * reference.batches(ROWS, 4)))


def rows_seen(model):
    rows = []
    model.register_forward_pre_hook(lambda _, call: rows.append(len(call[0]["input_ids"])))
    return rows


def test_shrinking_is_shared(two, zoo, model):
    def on_rank():
        with fresh_state():
            student = shrink(models.load(zoo), TEXTS, accelerator=ended(), heads=1)
        return weights(student), dist.get_world_size()

    for found, size in two.run(on_rank):
        assert size == 2
        torch.testing.assert_close(found, weights(shrink(model, TEXTS, heads=1)))


def test_encoding_is_shared(two, zoo, model):
    def on_rank():
        model = models.load(zoo)
        rows = rows_seen(model)
        with fresh_state():
            return model.encode_multi_process(TEXTS, accelerator=ended()), sum(rows)

    for vectors, rows in two.run(on_rank):
        np.testing.assert_allclose(vectors, model.encode(TEXTS), atol=1e-5)
        assert rows < len(TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("back_end", ["zero2", "fsdp2"])
def test_a_second_sharded_fit(two, zoo, back_end):
    def train():
        launcher.join_process_group()
        sharded.train(zoo, back_end, **SGD)

        def load_after_the_end(zoo):
            dist.destroy_process_group()
            return models.load(zoo)

        return sharded.train(zoo, back_end, load=load_after_the_end, **SGD)

    assert_same_training(two.run(train), sharded.expected(zoo, **SGD))


def test_a_rank_that_comes_alone_is_refused(two, zoo):
    def train():
        model = models.load(zoo)
        with (
            fresh_state(),
            mock.patch.object(launcher, "_REJOIN_PATIENCE", timedelta(seconds=1)),
            mock.patch.object(launcher, "_rejoins", itertools.count(10**6)),  # so that the ranks' counts stay equal
        ):
            made = ended()
            if rank() == 0:
                model.fit([(DataLoader(ROWS, 2), L.CoSENTLoss(model))], accelerator=made, **SGD)

    (_, error), (_, no_error) = two.outcomes(train)
    assert "end_training() only at the end" in str(error)
    assert no_error is None
