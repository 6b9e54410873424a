"""Gradients set off during the backward pass, and reach the bits that they reach after it."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DistributedDataParallelKwargs
from sentence_transformers.accelerated.training.backends.buckets import GradientBuckets
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ...support import models, reference
from ...support.models import WIDTH, examples
from ...support.ranks import rank
from ...support.reference import SGD, assert_same_training, batches, weights
from ..fit.test_fit import accelerator

ROWS = examples(19, label=lambda row: row % 2)  # the last batch of six leaves ranks empty


class Sometimes(L.CosineSimilarityLoss):
    """Uses the pooler, whose gradient is the last to arrive, on one rank and in one step alone."""

    batch_scope = "process"

    def forward(self, features, labels):
        self.calls = getattr(self, "calls", 0) + 1
        extra = self.model[0].model.pooler.dense.bias.exp().sum() if (rank(), self.calls) == (1, 3) else 0
        return super().forward(features, labels) + extra


CASES = {
    "rows": (lambda model: L.SoftmaxLoss(model, WIDTH, 2), 1),
    "accumulation": (L.CosineSimilarityLoss, 2),
    "gradient caching": (lambda model: L.GatheredInBatchNegativesLoss(model, mini_batch_size=1), 1),
    "gathered embeddings": (L.CoSENTLoss, 1),
    "an unexpected gradient": (Sometimes, 1),
}


def train(zoo, make_loss, accumulation=1, load=models.load):
    """Return the weights, and how many buckets were sent during a backward pass."""
    torch.manual_seed(0)
    model = load(zoo)
    early = []
    send = GradientBuckets._send_next
    loss = make_loss(model)

    def spy(buckets):
        early.append(torch._C._current_graph_task_id() >= 0)
        send(buckets)

    handlers = [DistributedDataParallelKwargs(bucket_cap_mb=0.005)]
    with (
        accelerator(gradient_accumulation_steps=accumulation, kwargs_handlers=handlers) as made,
        mock.patch.object(GradientBuckets, "_send_next", spy),
    ):
        model.fit([(DataLoader(ROWS, 6 // made.num_processes), loss)], accelerator=made, **SGD)
    return weights(model, loss), sum(early)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_overlapping_changes_no_bit(three, zoo, name):
    def both():
        overlapped = train(zoo, *CASES[name])
        with mock.patch.object(GradientBuckets, "overlapping", lambda *_: nullcontext()):
            return *overlapped, *train(zoo, *CASES[name])

    results = three.run(both)
    for overlapped, _, afterwards, never in results:
        assert torch.equal(overlapped, results[0][0]) and torch.equal(overlapped, afterwards) and never == 0
    assert results[0][1] > 5


def test_gradients_that_arrive_twice_are_exchanged_again(two, zoo):
    class Twice(L.CosineSimilarityLoss):
        batch_scope = "process"

        def __init__(self, model):
            super().__init__(model)
            model.gradient_checkpointing_enable({"use_reentrant": True})  # a backward pass for each column

    plain = models.load(zoo)
    expected = reference.train(plain, L.CosineSimilarityLoss(plain), batches(ROWS, 6))
    assert_same_training(two.run(lambda: train(zoo, Twice)[0]), expected)


def test_a_failure_in_the_backward_pass_leaves_the_ranks_usable(two, zoo):
    def failing(model):
        calls = []

        def fail(gradient):
            calls.append(1)
            if (rank(), len(calls)) == (1, 2):
                raise MemoryError("on one rank")

        model[0].model.encoder.layer[0].output.dense.weight.register_hook(fail)
        return L.CosineSimilarityLoss(model)

    assert all("on one rank" in str(error) for error in two.errors(lambda: train(zoo, failing)))
    plain = models.load(zoo)
    expected = reference.train(plain, L.CosineSimilarityLoss(plain), batches(ROWS, 6))
    assert_same_training(two.run(lambda: train(zoo, L.CosineSimilarityLoss)[0]), expected)


def test_only_the_used_rows_of_a_word_table_are_sent(two, zoo):
    def load(zoo):
        model = models.load(zoo)
        model[0].model.resize_token_embeddings(5000, mean_resizing=False)
        return model

    def on_rank():
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            return train(zoo, L.CosineSimilarityLoss, load=load)[0], max(c.args[0].numel() for c in reduce.mock_calls)

    results, largest = zip(*two.run(on_rank))
    torch.manual_seed(0)
    plain = load(zoo)
    assert_same_training(results, reference.train(plain, L.CosineSimilarityLoss(plain), batches(ROWS, 6)))
    assert max(largest) <= len(models.VOCABULARY) * WIDTH
