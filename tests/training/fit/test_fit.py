"""`fit` gives the weights of one process on any number of ranks."""

import contextlib
import io
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import DDPCommunicationHookType
from sentence_transformers.sentence_transformer import losses as L
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

from ...support import models, reference
from ...support.accelerators import fresh_state
from ...support.models import WIDTH, examples
from ...support.ranks import logged
from ...support.reference import SGD, assert_same_training, batches, contrastive, loss_value, weights
from ...support.spy import Spy, all_rows, numbered, watch

ROWS = examples(29)


@contextlib.contextmanager
def accelerator(**options):
    with fresh_state():
        yield Accelerator(cpu=True, **options)


def train_cosine(zoo, size, options=None, prepare=lambda made: None, **accelerator_options):
    model = models.load(zoo)
    with accelerator(**accelerator_options) as made:
        prepare(made)
        objective = (DataLoader(ROWS, batch_size=size), L.CosineSimilarityLoss(model))
        model.fit([objective], accelerator=made, **{**SGD, **(options or {})})
    return weights(model)


def expected_cosine(zoo, size, clip=None):
    model = models.load(zoo)
    return reference.train(model, L.CosineSimilarityLoss(model), batches(ROWS, size), clip)


def test_accumulation_and_clipping_give_the_weights_of_the_larger_batch(ranks, zoo):
    results = ranks.run(
        lambda: train_cosine(zoo, 6 // ranks.size, {"max_grad_norm": 0.2}, gradient_accumulation_steps=3)
    )
    assert_same_training(results, expected_cosine(zoo, 18, clip=0.2))


@pytest.mark.parametrize("options", [{}, {"static_graph": True}, {"find_unused_parameters": True}])
def test_ddp_options_apply_and_gradients_are_synchronised_once_an_update(two, zoo, options):
    def train():
        last_buckets = []

        def hook(state, bucket):
            last_buckets.append(bucket.is_last())
            return allreduce_hook(state, bucket)

        handler = DistributedDataParallelKwargs(bucket_cap_mb=0.01, **options)
        with mock.patch.object(type(handler), "register_comm_hook", lambda _, ddp: ddp.register_comm_hook(None, hook)):
            return train_cosine(zoo, 2, gradient_accumulation_steps=2, kwargs_handlers=[handler]), last_buckets

    results, (last_buckets, _) = zip(*two.run(train))
    assert_same_training(results, expected_cosine(zoo, 8))
    assert sum(last_buckets) == 4
    assert len(last_buckets) > 8  # the small buckets were used


def test_a_compressing_hook_is_used(two, zoo):
    handler = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    compressed = two.run(lambda: train_cosine(zoo, 4, kwargs_handlers=[handler]))
    assert not torch.equal(compressed[0], two.run(lambda: train_cosine(zoo, 4))[0])
    assert_same_training(compressed, expected_cosine(zoo, 8), tolerance=1e-2)


def test_scaled_gradients_are_unscaled_before_clipping(two, zoo):
    def scale(made):
        made.scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    assert_same_training(
        two.run(lambda: train_cosine(zoo, 2, {"max_grad_norm": 0.2}, scale)), expected_cosine(zoo, 4, 0.2)
    )


def test_bf16_runs_the_model_in_bf16_also_when_a_cached_loss_replays_it(model):
    types = set()
    model.transformers_model.encoder.layer[0].output.dense.register_forward_hook(lambda *call: types.add(call[2].dtype))
    loss = L.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
    hook = loss.register_forward_pre_hook(lambda *_: types.clear())
    with accelerator(mixed_precision="bf16") as made:
        model.fit([(DataLoader(ROWS[:4], batch_size=4), loss)], accelerator=made, **SGD)
    hook.remove()
    assert types == {torch.bfloat16}
    assert model.encode(["bap"], convert_to_tensor=True).dtype == torch.float32


def test_use_amp_on_a_cpu_says_that_it_has_no_effect(zoo):
    with logged() as messages:
        assert_same_training([train_cosine(zoo, 8, {"use_amp": True})], expected_cosine(zoo, 8))
    assert "without it" in messages[0]


def test_the_default_optimizer_and_schedule_match_plain_adamw(two, zoo):
    def train():
        model = models.load(zoo)
        objective = (DataLoader(ROWS, batch_size=4), L.CosineSimilarityLoss(model))
        model.fit([objective], warmup_steps=1, optimizer_params={"lr": 1e-3, "eps": 1e-5}, weight_decay=0.5)
        return weights(model)

    model = models.load(zoo)
    before = weights(model)
    loss = L.CosineSimilarityLoss(model)
    groups = [
        {"params": [p], "weight_decay": 0 if "bias" in name or "LayerNorm" in name else 0.5}
        for name, p in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-5)
    for rows, factor in zip(batches(ROWS, 8), [0, 1, 2 / 3, 1 / 3], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * factor
        optimizer.zero_grad()
        loss_value(model, loss, rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    assert_same_training(two.run(train), (before, weights(model)))


def test_objectives_keep_their_batch_sizes_and_every_rank_runs_both(two, zoo):
    def train():
        model = models.load(zoo)
        small = Spy(model)
        large = Spy(model)
        model.fit(
            [(DataLoader(numbered(99), batch_size=4), small), (DataLoader(numbered(64), batch_size=16), large)], **SGD
        )
        return [len(batch) for batch in small.seen], [len(batch) for batch in large.seen]

    assert two.run(train) == [([4, 4], [16, 16])] * 2


def test_a_gathered_loss_trains_beside_others(two, zoo):
    nli = examples(29, label=lambda row: row % 3, seed=1)

    def build():
        model = models.load(zoo)
        torch.manual_seed(0)
        return (
            model,
            L.GatheredInBatchNegativesLoss(model),
            L.CosineSimilarityLoss(model),
            L.SoftmaxLoss(model, WIDTH, 3),
        )

    def train():
        model, *losses = parts = build()
        model.fit(zip([DataLoader(data, batch_size=4) for data in (ROWS, ROWS, nli)], losses), **SGD)
        return weights(*parts)

    model, _, cosine, softmax = parts = build()
    steps = []
    for rows, labelled in zip(batches(ROWS, 8), batches(nli, 8)):
        steps.append(lambda rows=rows: contrastive(model, rows, in_batch=True, hard=False))
        steps.append(lambda rows=rows: loss_value(model, cosine, rows))
        steps.append(lambda rows=labelled: loss_value(model, softmax, rows))
    assert_same_training(two.run(train), reference.descend(parts, steps))


def test_steps_per_epoch_counts_in_every_epoch(two, zoo):
    seen = two.run(watch(zoo, lambda: DataLoader(numbered(128), batch_size=4), steps_per_epoch=3, epochs=2))
    assert all_rows(seen) == list(range(48))


def test_half_an_epoch(two, zoo):
    seen = two.run(watch(zoo, lambda: DataLoader(numbered(32), batch_size=4), epochs=1.5))
    assert all_rows(seen) == sorted([*range(32), *range(16)])


def test_fit_twice_leaves_a_plain_model(two, zoo):
    def train():
        model = models.load(zoo)
        names = [set(vars(module)) for module in model.modules()]
        loss = L.MatryoshkaLoss(model, L.CosineSimilarityLoss(model), [WIDTH])
        with accelerator() as made:
            for _ in range(2):
                model.fit([(DataLoader(ROWS, batch_size=4), loss)], accelerator=made, **SGD)
        assert [set(vars(module)) - {"_accelerate_placement_hook"} for module in model.modules()] == [
            each - {"_accelerate_placement_hook"} for each in names
        ]
        assert all(parameter.grad is None for parameter in model.parameters())
        assert np.array_equal(pickle.loads(pickle.dumps(model)).encode(["bap"]), model.encode(["bap"]))
        return weights(model)

    model = models.load(zoo)
    assert_same_training(two.run(train), reference.train(model, L.CosineSimilarityLoss(model), batches(ROWS, 8) * 2))


def test_progress_shows_once_and_nothing_stray_is_written(two, zoo, tmp_path):
    def train():
        with contextlib.redirect_stderr(io.StringIO()) as shown, logged() as messages:
            start = Path.cwd()
            os.chdir(tmp_path)
            try:
                model = models.load(zoo)
                model.fit([(DataLoader(ROWS, batch_size=4), L.CosineSimilarityLoss(model))], epochs=2)
            finally:
                os.chdir(start)
        return shown.getvalue() + "".join(messages)

    main, other = two.run(train)
    for part in ("global batch 8", "8 total steps", "outlasts", "loss=", "lr=", "rows/s=", "<00:00"):
        assert part in main
    assert other == ""
    assert not list(tmp_path.iterdir())


def test_training_does_not_need_datasets(model, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "datasets", None)
    model.fit([(DataLoader(ROWS, batch_size=16), L.HardNegativesLoss(model))], output_path=tmp_path, **SGD)
    card = (tmp_path / "README.md").read_text()
    assert "loss:HardNegativesLoss" in card
    assert "`global_batch_size`: 16" in card
    assert "29 training samples" in card
