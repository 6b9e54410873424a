"""The Trainer's checkpoints: whole or absent, and resumed to the same weights."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import sentence_transformers as st
import torch
from sentence_transformers.sentence_transformer import losses as L

from ...support import models
from ...support.ranks import logged
from ...support.reference import assert_same_training
from ...support.trainers import dataset_of, run
from ..step.test_upstream_losses import MNRL, NLI, TRIPLES
from .test_trainer import ALL, DATA, building, several_datasets, several_losses

ADAM = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "lr_scheduler_type": "linear", "num_train_epochs": 3}
SAVING = {**ADAM, "save_strategy": "steps", "save_steps": 1}
RUNS = {
    "several losses": (several_losses, several_datasets, {"gradient_accumulation_steps": 2}),
    **{name: (*ALL[name], {}) for name in ("mined", "sampled-layers")},
    **{
        name: (MNRL, *DATA[name])
        for name in ("stream", "transform", "transform, no_duplicates", "own sampler", "unseedable")
    },
}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.quick_cases(2)
def test_a_checkpoint_resumes_on_another_number_of_processes(two, zoo, tmp_path, name):
    make_loss, data, options = RUNS[name]
    build = building(zoo, make_loss, data)
    before, after, _ = two.run(lambda: run(build, folder=str(tmp_path), **SAVING, **options))[0]
    for step in (3, 4):  # at the end of an epoch, and within one
        found = run(build, resume=str(tmp_path / f"checkpoint-{step}"), **ADAM, **options)[1]
        assert_same_training([found], (before, after))


def test_with_dropout_a_resume_on_the_same_ranks_is_bit_for_bit(two, zoo, tmp_path):
    build = building(zoo, MNRL, TRIPLES, "dropout")
    expected = two.run(lambda: run(build, folder=str(tmp_path), **SAVING)[1])[0]
    for step in range(5, 10):
        shutil.rmtree(tmp_path / f"checkpoint-{step}")
    for found in two.run(lambda: run(build, folder=str(tmp_path), resume=True, **ADAM)[1]):
        assert torch.equal(found, expected)


def test_a_failed_write_leaves_the_earlier_checkpoints_and_no_partial_one(two, zoo, tmp_path):
    def train():
        def save(content, file, *args, **kwargs):
            if "checkpoint-2" in str(file) and "scheduler" in str(file):
                assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]  # as after a kill
                raise OSError("No space left on device")
            return real(content, file, *args, **kwargs)

        real = torch.save
        with mock.patch("torch.save", save):
            run(building(zoo, MNRL, TRIPLES), folder=str(tmp_path), **SAVING)

    assert all("No space left" in str(error) for error in two.errors(train))
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]


def test_another_global_batch_or_loss_is_refused_and_stock_reads_ours(zoo, tmp_path):
    build = building(zoo, MNRL, TRIPLES)
    path = str(tmp_path / "checkpoint-4")
    before, after, _ = run(build, folder=str(tmp_path), **SAVING)
    with pytest.raises(ValueError, match=r"a global batch of 8 \(now 4\)"):
        run(build, batch=4, resume=path, **ADAM)
    with pytest.raises(ValueError, match="its losses have other weights"):
        run(building(zoo, lambda model: L.SoftmaxLoss(model, models.WIDTH, 3), NLI), resume=path, **ADAM)
    assert_same_training([run(build, st.SentenceTransformerTrainer, resume=path, **ADAM)[1]], (before, after))


def test_stocks_checkpoint_resumes_with_a_warning(zoo, tmp_path):
    build = building(zoo, MNRL, TRIPLES)
    before, after, _ = run(build, st.SentenceTransformerTrainer, folder=str(tmp_path), **SAVING)
    with logged() as messages:
        assert_same_training([run(build, resume=str(tmp_path / "checkpoint-4"), **ADAM)[1]], (before, after))
    assert "written by stock's Trainer" in messages[0]


def by_formula():
    model = models.by_formula()
    loss = L.SoftmaxLoss(model, 4, 3)
    with torch.no_grad():
        for parameter in loss.classifier.parameters():
            parameter.copy_(torch.arange(parameter.numel()).reshape(parameter.shape).sin())
    return {"model": model, "loss": loss, "train_dataset": dataset_of(NLI)}


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_resumes(version):
    before, after, _ = run(by_formula, **ADAM)
    stored = Path(__file__).parents[2] / "stored" / f"trainer-{version}"
    assert_same_training([run(by_formula, resume=str(stored), **ADAM)[1]], (before, after))
