"""`st-accelerated train`, as its user runs it."""

import re
import subprocess
import time

import psutil
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

from ..support import models
from ..support.corpora import write
from ..support.ranks import environment, launch_command
from ..support.reference import assert_same_training, weights
from .helpers import learnable_pairs, mismatch, read_report

PASSAGES = models.texts(120, seed=5)
RECORDS = [{"anchor": " ".join([*text.split()[:2], models.WORDS[0]]), "positive": text} for text in PASSAGES]
EVALUATED = range(80, 120)


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "pairs.csv", RECORDS[:80])


@pytest.fixture
def beir(tmp_path):
    folder = tmp_path / "beir"
    write(folder / "corpus.jsonl", [{"_id": n, "title": "", "text": text} for n, text in enumerate(PASSAGES)])
    write(folder / "queries.jsonl", [{"_id": str(n), "text": row["anchor"]} for n, row in enumerate(RECORDS)])
    judgements = []
    for query in EVALUATED:
        for passage, score in [(query, 1), (query - 1, 1), (query - 2, 0)]:
            judgements.append({"query-id": query, "corpus-id": passage, "score": score})
    write(folder / "qrels" / "test.tsv", judgements)
    return folder


def upstreams_ndcg(model_folder):
    queries = {str(n): RECORDS[n]["anchor"] for n in EVALUATED}
    corpus = {str(n): text for n, text in enumerate(PASSAGES)}
    relevant = {str(n): {str(n), str(n - 1)} for n in EVALUATED}
    evaluator = InformationRetrievalEvaluator(queries, corpus, relevant)
    return evaluator(SentenceTransformer(str(model_folder), device="cpu"))["cosine_ndcg@10"]


def test_train_reports_true_scores_and_is_not_done_twice(command, zoo, data, beir, tmp_path):
    output = tmp_path / "out"

    def train(*flags, learning_rate=1e-3):
        code, printed, _ = command(
            "train",
            zoo / "bert",
            data,
            output,
            "--eval",
            beir,
            "--learning-rate",
            learning_rate,
            "--select",
            "last",
            *flags,
        )
        return code, printed

    code, printed = train()
    assert code == 0
    before = upstreams_ndcg(zoo / "bert")
    scores = re.search(r"before: ([\d.]+), after: ([\d.]+)", printed).groups()
    assert [float(score) for score in scores] == pytest.approx([before, upstreams_ndcg(output)], abs=1e-4)
    assert "pairs that have a query of --eval" in printed
    assert "`" not in printed
    assert (output / "curves.png").stat().st_size > 0
    assert (output / "metrics.jsonl").stat().st_size > 0

    written = (output / "model.safetensors").stat().st_mtime_ns
    _, printed_again = train()
    assert printed_again.splitlines() == printed.splitlines()[-4:]
    error, _ = train("--epochs", 7)
    assert error.endswith("another --epochs. Name a new folder, or replace that run with --overwrite.")
    write(data, RECORDS[:79])
    error, _ = train()
    assert "another DATA" in error
    assert (output / "model.safetensors").stat().st_mtime_ns == written

    _, printed = train("--overwrite", learning_rate=3e-3)
    after = upstreams_ndcg(output)
    assert f"after: {after:.4f}" in printed
    assert ("WORSE" in printed) == (after < before)
    assert (output / "model.safetensors").stat().st_mtime_ns != written


def test_mismatched_pairs_end_well_with_the_starting_model(command, zoo, model, tmp_path):
    records = [{"query": query, "positive": text} for query, text in mismatch(learnable_pairs())]
    output = tmp_path / "out"
    code, printed, _ = command(
        "train", zoo / "bert", write(tmp_path / "pairs.csv", records), output, "--learning-rate", 3e-3
    )
    assert code == 0
    assert "the output is the starting model" in printed
    assert "may be mismatched" in printed
    assert torch.equal(weights(SentenceTransformer(str(output))), weights(model))
    report = read_report(output)
    assert report["kept_start"]
    assert report["after"] == report["before"]
    assert report["choice"]["last_step"] < report["settings"]["epochs"] * report["settings"]["steps_per_epoch"]
    assert "# An unchanged" in (output / "README.md").read_text()


def test_a_folder_with_other_files_is_refused(command, zoo, data, beir):
    error, _, _ = command("train", zoo / "bert", data, beir)
    assert "holds other files" in error


@pytest.mark.slow
def test_overwrite_spares_the_users_files(command, zoo, data, tmp_path):
    output = tmp_path / "out"
    command("train", zoo / "bert", data, output, "--epochs", 0.1)
    users_file = write(output / "mine.csv", RECORDS)
    for model, pairs in [(zoo / "bert", users_file), (output, data)]:
        error, _, _ = command("train", model, pairs, output, "--overwrite")
        assert "is in the output folder" in error
    error, _, _ = command("train", zoo / "bert", data, output, "--overwrite", "--learning-rate", 1e30)
    assert "not finite" in error
    assert users_file.exists()


@pytest.mark.parametrize("name", ["mine", "train"])
def test_other_kinds_of_model_and_bad_flags_are_refused(command, zoo, data, saved_teacher, tmp_path, name):
    output = tmp_path / "out"
    as_dense_model = [saved_teacher] if name == "mine" else [saved_teacher, "--retriever", saved_teacher]
    error, _, _ = command(name, *as_dense_model, data, output)
    assert "is a cross-encoder" in error
    error, _, _ = command(name, zoo / "bert", data, output, "--teacher", zoo / "bert")
    assert "needs a cross-encoder" in error
    error, _, _ = command(name, saved_teacher, data, output, "--num-negatives", -1)
    assert "error: --num-negatives must" in error
    assert not output.exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--max-seq-length", 100_000], "error: --max-seq-length is 100000, but the model has"),
        (["--teacher", "any", "--num-negatives", 0], "--num-negatives cannot be 0. Raise it, or leave out --teacher."),
        (["--eval", "absent"], "Name a folder with a corpus, queries and qrels as --eval."),
        (["--matryoshka", "32,half"], "--matryoshka must be numbers of dimensions"),
        (["--matryoshka", "64,16"], "--matryoshka has the size 64, but the model's vectors have 32"),
        (["--report-to", "tenserboard"], "--report-to takes"),
        (["--max-minutes", 0.0001], "--max-minutes is too short"),
        (["--retriever", "any"], "--retriever finds a reranker's candidates"),
        (["--score", "grade"], "has no column 'grade' of scores"),
    ],
)
def test_an_error_names_flags(command, zoo, data, tmp_path, flags, expected):
    error, _, _ = command("train", zoo / "bert", data, tmp_path / "out", *flags)
    assert expected in error


@pytest.mark.slow
def test_train_resumes_after_a_kill_under_a_launcher(two, zoo, model, data, tmp_path):
    """A launch costs three interpreters' imports, so the run that is not killed uses the session's ranks."""
    killed = tmp_path / "killed"
    arguments = ["-m", "sentence_transformers.accelerated", "train", zoo / "bert", data, killed]
    arguments += ["--epochs", 4, "--batch-size", 4, "--select", "last"]

    launcher = subprocess.Popen(launch_command(2, *arguments), env=environment())
    while not list(killed.glob(".work/checkpoints/checkpoint-*")):
        assert launcher.poll() is None
        time.sleep(0.02)
    for process in psutil.Process(launcher.pid).children(recursive=True):
        process.kill()
    launcher.kill()
    launcher.wait()
    assert not (killed / "model.safetensors").exists()

    resumed = subprocess.run(launch_command(2, *arguments), env=environment(), capture_output=True, text=True)
    assert "resuming after step" in resumed.stderr
    assert resumed.stdout.count("after:") == 1

    whole = tmp_path / "whole"
    two.run(lambda: fine_tune(zoo / "bert", data, whole, Recipe(epochs=4, batch_size=4, select="last")))
    expected = weights(SentenceTransformer(str(whole)))
    assert_same_training([weights(SentenceTransformer(str(killed)))], (weights(model), expected), tolerance=0)
