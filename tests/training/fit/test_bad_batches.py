"""`fit` skips an update that is not finite, redoes an overflow, and rolls back after a spike."""

import copy
import math

import pytest
import torch
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ...support import models, reference
from ...support.models import WIDTH, examples
from ...support.ranks import logged, rank
from ...support.reference import SGD, assert_same_training, batches, weights
from .test_fit import accelerator, expected_cosine, train_cosine

ROWS = examples(32)


def with_nan(*rows):
    spoiled = copy.deepcopy(ROWS)
    for row in rows:
        spoiled[row].label = math.nan
    return spoiled


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("what", ["loss", "gradient"])
@pytest.mark.quick_cases(2)
def test_a_non_finite_update_is_skipped_on_all_ranks(two, zoo, what, scaled):
    def train():
        model = models.load(zoo)
        labels = []
        loss = L.CosineSimilarityLoss(model)
        loss.register_forward_pre_hook(lambda _, call: labels.append(call[1]))
        if what == "gradient" and rank() == 1:
            next(model.parameters()).register_hook(lambda grad: grad * math.inf if labels[-1].max() > 1 else grad)
        rows = with_nan(9) if what == "loss" else copy.deepcopy(ROWS)
        for row in rows[8:16] if what == "gradient" else []:
            row.label = 2.0
        with accelerator() as made, logged() as messages:
            made.scaler = torch.amp.GradScaler("cpu", init_scale=256) if scaled else None
            model.fit([(DataLoader(rows, batch_size=4), loss)], accelerator=made, **SGD)
            assert not scaled or made.scaler.get_scale() == 256
        return weights(model), messages

    results, messages = zip(*two.run(train))
    model = models.load(zoo)
    assert_same_training(
        results, reference.train(model, L.CosineSimilarityLoss(model), batches(ROWS[:8] + ROWS[16:], 8))
    )
    assert messages == ([f"Skipping step 2: the {what} of objective 1 (CosineSimilarityLoss) is not finite."], [])


def test_several_in_a_row_stop_the_run_even_beside_a_healthy_objective(two, zoo):
    def train():
        model = models.load(zoo)
        model.fit(
            [(DataLoader(data, 2), L.CosineSimilarityLoss(model)) for data in (ROWS, with_nan(*range(32)))], **SGD
        )

    for error in two.errors(train):
        assert "step 10: the last 5 updates of objective 2" in str(error)


@pytest.mark.parametrize("argument", ["output_path", "checkpoint_path"])
def test_a_non_finite_model_is_never_saved(model, tmp_path, argument):
    options = {**SGD, "optimizer_params": {"lr": math.inf}, argument: tmp_path}
    with pytest.raises(FloatingPointError, match="not saved"):
        model.fit([(DataLoader(ROWS, batch_size=32), L.CosineSimilarityLoss(model))], **options)
    assert {path.name for path in tmp_path.iterdir()} <= {"metrics.jsonl", "run_settings.json"}


def test_an_overflow_redoes_the_batch_at_a_lower_scale(two, zoo):
    def train():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)

        def in_fp16(made):
            made.scaler = scaler
            made.native_amp = True
            made.autocast = lambda: torch.autocast("cpu", torch.float16)

        return train_cosine(zoo, 4, {"scheduler": "warmuplinear", "warmup_steps": 0}, in_fp16), scaler.get_scale()

    results, scales = zip(*two.run(train))
    assert scales[0] == scales[1] < 2**23
    in_fp32 = train_cosine(zoo, 8, {"scheduler": "warmuplinear", "warmup_steps": 0})
    assert_same_training(results, (expected_cosine(zoo, 8)[0], in_fp32), tolerance=0.02)


TARGET = torch.linspace(-1, 1, WIDTH)


def burst(zoo, corrupt, size=4, **options):
    """Learn to give one vector for every text, from a stream whose `corrupt` steps have wild labels."""
    rows = examples(60 * 4, 1, lambda row: TARGET * (-300 if row // 4 in corrupt else 1))
    model = models.load(zoo)
    loss = L.MSELoss(model)
    settings = {"scheduler": "constantlr", "optimizer_params": {"lr": 0.01}, "max_grad_norm": 0, "rollback_window": 4}
    with logged() as messages:
        model.fit([(DataLoader(rows, batch_size=size), loss)], show_progress_bar=False, **settings, **options)
    return (
        reference.loss_value(model, loss, examples(32, 1, lambda row: TARGET, seed=1)).item(),
        messages,
        weights(model),
    )


@pytest.mark.slow
def test_a_burst_of_corrupt_rows_ruins_a_run_unless_it_rolls_back(two, zoo):
    clean = burst(zoo, [])[0]
    ruined = burst(zoo, range(18, 24))[0]
    (recovered, messages, first), (_, _, second) = two.run(lambda: burst(zoo, range(18, 24), 2, rollback_on_spike=1.5))
    assert ruined > 10 * clean
    assert recovered < 2 * clean
    assert torch.equal(first, second)
    assert [message.split(". ")[-1] for message in messages] == [
        f"Rollback {count}: going on from the weights of step 12." for count in (1, 2)
    ]


def test_rollbacks_are_bounded(zoo):
    with pytest.raises(RuntimeError, match="step 28: the loss spiked more than max_rollbacks=2"):
        burst(zoo, range(16, 60), rollback_on_spike=1.5, max_rollbacks=2)


def test_a_rollback_after_a_resume_is_exact(zoo, tmp_path):
    whole = burst(zoo, range(18, 24), rollback_on_spike=1.5, checkpoint_path=tmp_path, checkpoint_save_steps=19)[2]
    resumed = burst(zoo, range(18, 24), rollback_on_spike=1.5, resume_from_checkpoint=tmp_path / "checkpoint-19")[2]
    assert torch.equal(resumed, whole)


def test_a_short_run_without_any_update_is_an_error(model, tmp_path):
    with pytest.raises(FloatingPointError, match="last 2 updates"):
        model.fit([(DataLoader(with_nan(0, 31), 16), L.CosineSimilarityLoss(model))], output_path=tmp_path, **SGD)
