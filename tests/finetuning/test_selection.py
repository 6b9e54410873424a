"""A run hands back the best model that validation finds, the same one on any number of processes and after a kill."""

import time
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.curves import read_curves
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune
from sentence_transformers.accelerated.finetuning.job import FineTuningJob
from sentence_transformers.accelerated.finetuning.run.folder import RunFolder
from sentence_transformers.accelerated.finetuning.selection import selector
from sentence_transformers.accelerated.finetuning.selection.blending import WeightBlender
from sentence_transformers.accelerated.finetuning.training.negatives import NegativeMiner

from ..support import models
from ..support.reference import assert_same_training, weights
from .helpers import QUICK, Stop, learnable_pairs, mismatch, patch_training, read_report, write_beir_folder

PAIRS = learnable_pairs()
CORPUS = models.texts(5, seed=9)  # without which so few pairs are not mined


@pytest.fixture(scope="module")
def finished(zoo, tmp_path_factory):
    """An uninterrupted run in one process: its folder, its result and its weights."""
    output = tmp_path_factory.mktemp("finished")
    model = models.load(zoo)
    return output, fine_tune(model, PAIRS, output, QUICK, corpus=CORPUS), weights(model)


def test_good_pairs_give_a_better_model_and_a_true_report(finished):
    output, result, trained = finished
    assert result.change.mean > 0.1
    assert torch.equal(weights(SentenceTransformer(str(output))), trained)
    report = read_report(output)
    assert not report["kept_start"]
    assert report["change"]["mean"] == pytest.approx(result.change.mean)
    assert 0 < report["change"]["standard_error"] < report["change"]["mean"]
    rows = report["rows"]
    parts = ["training", "test", "validation", "too like a test pair", "too like a validation pair"]
    assert sum(rows[name] for name in parts) == rows["read"] == len(PAIRS)
    gains = read_curves(output)["evaluator/score"]
    assert gains[report["choice"]["step"]] == max(gains.values())


def test_a_finished_folder_can_be_uploaded_and_is_found_finished(finished, zoo, model):
    output, result, trained = finished
    with patch_training(AssertionError):
        assert fine_tune(model, PAIRS, output, QUICK, corpus=CORPUS) == result
    assert torch.equal(weights(model), trained)
    assert [path.name for path in (output / ".work").iterdir()] == ["run.json"]
    contents = b"".join(path.read_bytes() for path in output.rglob("*") if path.is_file())
    secrets = [str(output.parent), str(zoo), *(text for pair in PAIRS for text in pair)]
    assert [text for text in secrets if text.encode() in contents] == []
    assert {"README.md", "curves.png", "metrics.jsonl", "report.json"} <= {path.name for path in output.iterdir()}


@pytest.mark.quick_cases(1)
def test_ranks_choose_the_model_of_one_process(ranks, zoo, model, finished, tmp_path):
    _, expected, trained = finished

    def train():
        own = models.load(zoo)
        choice = fine_tune(own, PAIRS, tmp_path, QUICK, corpus=CORPUS).choice
        assert (choice.step, choice.share) == (expected.choice.step, expected.choice.share)
        return weights(own)

    assert_same_training(ranks.run(train), (weights(model), trained), tolerance=0.05)  # Adam magnifies rounding


@pytest.mark.slow
def test_two_devices_need_no_launcher(zoo, model, finished, tmp_path):
    _, expected, trained = finished
    said = []
    own = models.load(zoo)
    result = fine_tune(own, iter(PAIRS), tmp_path, QUICK, corpus=CORPUS, devices=["cpu", "cpu"], say=said.append)
    assert result.before == expected.before
    assert len([line for line in said if line.startswith("Training on")]) == 1
    assert_same_training([weights(own)], (weights(model), trained), tolerance=0.05)
    with pytest.raises(ValueError, match="another `epochs`"):
        fine_tune(zoo / "bert", PAIRS, tmp_path, replace(QUICK, epochs=9), corpus=CORPUS, devices=["cpu", "cpu"])


STAGES = [
    (NegativeMiner, "_write", 0),
    (selector.Selector, "evaluate", 2),
    (WeightBlender, "apply", 1),
    (RunFolder, "_publish_file", 3),
    (RunFolder, "remove_work", 0),
]


@pytest.mark.parametrize(("owner", "name", "calls"), STAGES, ids=[name for _, name, _ in STAGES])
@pytest.mark.quick_cases(1)
def test_a_run_that_is_killed_in_any_stage_resumes(zoo, finished, tmp_path, owner, name, calls):
    _, expected, trained = finished
    method = getattr(owner, name)
    left = iter(range(calls))

    def stop_soon(*arguments, **options):
        if next(left, None) is None:
            raise Stop
        return method(*arguments, **options)

    with mock.patch.object(owner, name, stop_soon), pytest.raises(Stop):
        fine_tune(zoo / "bert", PAIRS, tmp_path, QUICK, corpus=CORPUS)
    assert fine_tune(zoo / "bert", PAIRS, tmp_path, QUICK, corpus=CORPUS) == expected
    assert torch.equal(weights(SentenceTransformer(str(tmp_path))), trained)
    assert [path.name for path in (tmp_path / ".work").iterdir()] == ["run.json"]


@pytest.mark.slow
def test_a_blend_is_that_share_of_the_way_to_the_best_checkpoint(zoo, model, tmp_path):
    def train(share):
        trained = models.load(zoo)
        with mock.patch.object(selector, "choose_share", return_value=share):
            assert fine_tune(trained, PAIRS, tmp_path / str(share), QUICK).choice.share == share
        return weights(trained)

    torch.testing.assert_close(train(0.25), 0.75 * weights(model) + 0.25 * train(1.0))


@pytest.mark.slow
def test_select_last_keeps_what_mismatched_pairs_give(zoo, model, tmp_path):
    result = fine_tune(zoo / "bert", mismatch(PAIRS), tmp_path, replace(QUICK, select="last"))
    assert not result.kept_start
    assert not torch.equal(weights(SentenceTransformer(str(tmp_path))), weights(model))


def test_too_few_pairs_are_not_trained_on(model, tmp_path):
    start = weights(model)
    with patch_training(AssertionError):
        result = fine_tune(model, PAIRS[:22], tmp_path)
    assert "too few pairs" in str(result)
    assert torch.equal(weights(SentenceTransformer(str(tmp_path))), start)


@pytest.mark.slow
def test_a_model_that_is_clearly_worse_on_the_test_is_not_handed_back(model, tmp_path):
    start = weights(model)
    queries = {str(number): text for number, text in enumerate(models.texts(20, seed=3))}
    beir = write_beir_folder(tmp_path / "beir", queries, {"a": "bap"}, dict.fromkeys(queries, "a"))
    scores = mock.Mock(score=mock.Mock(side_effect=[[[1.0] * 20], [[0.5, 1.0] * 10]]))
    with mock.patch.object(FineTuningJob, "_choose_scorer", return_value=scores):
        result = fine_tune(model, PAIRS, tmp_path / "out", QUICK, evaluation=beir)
    assert result.after == result.before
    assert "fell to 0.7500 from 1.0000 on the test" in str(result)
    assert torch.equal(weights(SentenceTransformer(str(tmp_path / "out"))), start)


@pytest.mark.slow
def test_a_time_limit_leaves_out_pairs_and_ends_the_training(model, tmp_path):
    """The clocks stand still, but for a second that each text takes."""
    now = [0.0]

    def pass_time(module, arguments, features):
        now[0] += len(features["sentence_embedding"])

    clocks = mock.Mock(wraps=time, **dict.fromkeys(["time", "monotonic", "perf_counter"], lambda: now[0]))
    package = "sentence_transformers.accelerated"
    users = [
        "training.time_limit",
        *(f"finetuning.{name}" for name in ("budget", "preparation", "selection.selector")),
    ]
    with ExitStack() as stack:
        for name in users:
            stack.enter_context(mock.patch(f"{package}.{name}.time", clocks))
        stack.enter_context(model[1].register_forward_hook(pass_time))
        fine_tune(model, learnable_pairs(1000), tmp_path, Recipe(max_minutes=50, learning_rate=3e-3), started_at=0)
    assert 0.7 * 3000 < now[0] <= 3000
    assert read_report(tmp_path)["rows"]["left out for time"] > 500


@pytest.mark.slow
def test_the_starting_model_keeps_its_own_prompts_and_gets_only_the_given_ones(zoo, tmp_path):
    def train(name, **prompts):
        model = models.load(zoo)
        model.prompts["passage"] = "lot "
        result = fine_tune(model, mismatch(PAIRS[:60]), tmp_path / name, Recipe(epochs=1, **prompts))
        assert result.kept_start
        return SentenceTransformer(str(tmp_path / name)).prompts, "that you gave" in str(result)

    assert train("a") == ({"query": "", "document": "", "passage": "lot "}, False)
    assert train("b", query_prompt="lit ") == ({"query": "lit ", "document": "", "passage": "lot "}, True)


def test_pairs_of_a_text_with_itself_are_not_trained_on(model, tmp_path):
    with patch_training(AssertionError):
        result = fine_tune(model, [(query, query) for query, _ in PAIRS], tmp_path)
    assert "have their query as their positive" in str(result)


@pytest.mark.parametrize(
    ("count", "options", "mines"),
    [
        (300, {}, False),
        (300, {"corpus": CORPUS}, True),
        (300, {"recipe": Recipe(num_negatives=1)}, True),
        pytest.param(4000, {}, True, marks=pytest.mark.slow),
    ],
)
def test_few_pairs_are_mined_only_on_request_or_for_a_corpus(model, tmp_path, count, options, mines):
    pairs = zip(models.texts(count, seed=1), models.texts(count, seed=2))
    said = []
    with mock.patch.object(NegativeMiner, "run", side_effect=Stop) as mine, patch_training(Stop), pytest.raises(Stop):
        fine_tune(model, pairs, tmp_path, say=said.append, **options)
    assert mine.called == mines
    assert ("Mining nothing" in " ".join(said)) != mines
