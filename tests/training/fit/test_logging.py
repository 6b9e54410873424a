"""The metrics that `fit` logs, its validation losses, and their curves."""

import json

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.curves import draw_curves, read_curves
from sentence_transformers.sentence_transformer import losses as L
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from ...support import models
from ...support.models import examples
from ...support.reference import SGD, batches, contrastive, weights
from ...support.sharding import sharding
from .test_fit import accelerator

DATA = {"qa/a": examples(12, 3), "qa/b": examples(12, 3, seed=1), "classes": examples(12, 3, seed=2)}
HELD_OUT = {"qa/a": examples(13, 3, seed=3), "classes": examples(7, 3, seed=4)}
STILL = {**SGD, "optimizer_params": {"lr": 0.0}}  # so that every figure can be worked out on the first weights


def objectives(model, data, size):
    kinds = {True: L.InBatchPlusHardNegativesLoss, False: L.HardNegativesLoss}
    return {name: (DataLoader(rows, size), kinds[name != "classes"](model)) for name, rows in data.items()}


def mean_loss(model, rows, in_batch, hard):
    with torch.no_grad():
        return sum(float(contrastive(model, each, in_batch, hard)) * len(each) for each in batches(rows, 6)) / len(rows)


@pytest.mark.quick_cases(1)
def test_tensorboard_and_the_file_get_means_over_all_ranks(ranks, zoo, model, tmp_path):
    def train():
        model = models.load(zoo)
        with accelerator(log_with="tensorboard", project_dir=tmp_path / "log", gradient_accumulation_steps=2) as made:
            pairs = objectives(model, DATA, 6 // ranks.size)
            model.fit(pairs, accelerator=made, logging_steps=2, output_path=tmp_path / "out", **STILL)

    ranks.run(train)
    (events,) = (tmp_path / "log").rglob("events.*")
    board = EventAccumulator(str(events)).Reload()
    found = {tag: {event.step: event.value for event in board.Scalars(tag)} for tag in board.Tags()["scalars"]}
    in_file = read_curves(tmp_path / "out")
    assert found == {name: pytest.approx(curve) for name, curve in in_file.items()}
    for part, formula in {"loss": (True, True), "in_batch": (True, False), "hard": (False, True)}.items():
        a, b = (mean_loss(model, DATA[name], *formula) for name in ("qa/a", "qa/b"))
        for name, value in {"qa/a": a, "qa/b": b, "qa": (a + b) / 2}.items():
            assert found[f"train/{name}/{part}"] == {2: pytest.approx(value, rel=1e-4)}
    assert found["train/classes/loss"] == {3: pytest.approx(mean_loss(model, DATA["classes"], False, True), rel=1e-4)}
    assert "train/classes/in_batch" not in found
    (sum(contrastive(model, rows, False, True) for rows in batches(DATA["classes"], 6)) / 2).backward()
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm()
    assert found["train/grad_norm"][3] == pytest.approx(float(norm), rel=1e-3)
    tokens = sum(int(model.preprocess(row.texts)["attention_mask"].sum()) for row in DATA["classes"])
    assert found["train/tokens_per_second"][3] / found["train/rows_per_second"][3] == pytest.approx(tokens / 12)
    assert (found["train/lr"], found["train/loss_scale"]) == ({2: 0, 3: 0}, {2: 1, 3: 1})
    settings = json.loads((tmp_path / "out" / "run_settings.json").read_text())
    assert (settings["version"], settings["processes"], list(settings["train_objectives"])) == (1, ranks.size, [*DATA])


def validated(zoo, size, kind="bert", **options):
    torch.manual_seed(0)
    model = models.load(zoo, kind)
    model.fit(objectives(model, DATA, size), **{"validation_objectives": objectives(model, HELD_OUT, size), **options})
    return weights(model)


@pytest.mark.quick_cases(1)
def test_validation_counts_each_row_and_each_step_once(ranks, zoo, model, tmp_path):
    ranks.run(lambda: validated(zoo, 6 // ranks.size, evaluation_steps=4, epochs=2, output_path=tmp_path, **STILL))
    lines = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    lines = [line for line in lines if "validation/loss" in line]
    assert [line["step"] for line in lines] == [4, 6, 8, 12]
    both = mean_loss(model, HELD_OUT["qa/a"], True, True)
    hard = mean_loss(model, HELD_OUT["classes"], False, True)
    expected = {"qa/a/loss": both, "qa/loss": both, "classes/loss": hard, "loss": (both + hard) / 2}
    expected["qa/in_batch"] = mean_loss(model, HELD_OUT["qa/a"], True, False)
    assert {name: lines[-1][f"validation/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_validation_chooses_the_best_model_and_leaves_training_alone(zoo, tmp_path):
    options = {**SGD, "optimizer_params": {"lr": 0.05}, "epochs": 2, "evaluation_steps": 1}
    files = {"output_path": tmp_path / "best", "checkpoint_path": tmp_path, "checkpoint_save_steps": 1}
    last = validated(zoo, 6, "dropout", **options, **files)
    curve = read_curves(tmp_path / "best")["validation/loss"]
    best = min(curve, key=curve.get)
    assert best != 12
    assert torch.equal(*(weights(SentenceTransformer(str(tmp_path / name))) for name in ("best", f"checkpoint-{best}")))
    assert torch.equal(validated(zoo, 6, "dropout", validation_objectives=None, **options), last)


@pytest.mark.parametrize("back_end", ["zero3", "fsdp2"])
@pytest.mark.slow
def test_sharded_runs_log_the_figures_of_one_process(two, zoo, tmp_path, back_end):
    def train():
        with sharding(back_end) as made:
            validated(zoo, 3, accelerator=made, output_path=tmp_path / "two", logging_steps=2, **SGD)

    two.run(train)
    validated(zoo, 6, output_path=tmp_path / "one", logging_steps=2, **SGD)
    expected = read_curves(tmp_path / "one")
    found = read_curves(tmp_path / "two")
    for name in expected.keys() - {"train/rows_per_second", "train/tokens_per_second"}:
        assert found[name] == pytest.approx(expected[name], rel=1e-3), name


def test_a_resumed_run_leaves_the_figures_of_an_unbroken_one(zoo, tmp_path):
    def losses():
        lines = list(map(json.loads, (tmp_path / "out" / "metrics.jsonl").read_text().splitlines()))
        return [{key: value for key, value in line.items() if "second" not in key} for line in lines]

    options = {**SGD, "output_path": tmp_path / "out", "logging_steps": 2, "epochs": 2}
    validated(zoo, 6, checkpoint_path=tmp_path, checkpoint_save_steps=7, **options)
    whole = losses()
    validated(zoo, 6, resume_from_checkpoint=tmp_path / "checkpoint-7", **options)
    assert losses() == whole


def test_curves_are_drawn_from_a_file_that_is_still_being_written(tmp_path):
    lines = [json.dumps({"step": step, "train/$a^{/loss": 1 / step, "validation/loss": None}) for step in (1, 2)]
    (tmp_path / "metrics.jsonl").write_text("\n".join([*lines, '{"step": 3, "tra']))
    assert read_curves(tmp_path)["train/$a^{/loss"] == {1: 1, 2: 0.5}
    draw_curves(tmp_path, tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
