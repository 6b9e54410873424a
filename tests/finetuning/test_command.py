import json
import math
import os
import re
import signal
import subprocess
import time

import pandas as pd
import psutil
import pytest
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune, retrieval
from sentence_transformers.accelerated.finetuning.job import Outcome
from sentence_transformers.accelerated.readers.options import ReadOptions
from sentence_transformers.accelerated.readers.pairs.columns import NamedColumns
from sentence_transformers.accelerated.readers.pairs.inputs import Pair, Pairs
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

from ..support import models
from ..support.corpora import write
from ..support.ranks import environment, launch_command
from ..support.reference import assert_same_training, weights

PASSAGES = models.texts(120, seed=5)
RECORDS = [{"anchor": " ".join(text.split()[:2]) + f" {models.WORDS[0]}", "positive": text} for text in PASSAGES]


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "pairs.csv", RECORDS[:80])


@pytest.fixture
def beir(tmp_path):
    (folder := tmp_path / "beir" / "qrels").mkdir(parents=True)
    write(folder.parent / "corpus.jsonl", [{"_id": n, "title": "", "text": text} for n, text in enumerate(PASSAGES)])
    write(folder.parent / "queries.jsonl", [{"_id": str(n), "text": row["anchor"]} for n, row in enumerate(RECORDS)])
    judged = [
        {"query-id": n, "corpus-id": n - back, "score": int(back < 2)} for n in range(80, 120) for back in range(3)
    ]
    write(folder / "test.tsv", judged)
    return folder.parent


def upstreams_ndcg(model):
    queries, corpus = (
        {str(n): RECORDS[n]["anchor"] for n in range(80, 120)},
        {str(n): t for n, t in enumerate(PASSAGES)},
    )
    relevant = {name: {name, str(int(name) - 1)} for name in queries}
    return InformationRetrievalEvaluator(queries, corpus, relevant)(model)["cosine_ndcg@10"]


def test_mine_writes_parquet_and_reports(command, zoo, data, teacher, tmp_path):
    teacher.save(str(tmp_path / "saved"))
    (corpus := tmp_path / "corpus.txt").write_text("\n".join(PASSAGES))
    options = ["--corpus", corpus, "--teacher", tmp_path / "saved", "--num-negatives", 2, "--relative-margin", 0.01]
    code, out, _ = command("mine", zoo / "bert", data, tmp_path / "mined", *options)
    assert code == 0 and re.search(r"80 rows; .* \d+ known positive, .* [\d,]+ relative_margin", out)
    frame = pd.read_parquet(tmp_path / "mined")
    assert list(frame) == ["anchor", "positive", "negatives", "scores"] and {*frame["negatives"].explode()} & {
        *PASSAGES[80:]
    }


def test_train_reports_true_scores_and_is_not_done_twice(command, zoo, model, data, beir, tmp_path):
    arguments = ["train", zoo / "bert", data, output := tmp_path / "out", "--eval", beir, "--learning-rate", 1e-3]
    code, out, _ = command(*arguments)
    assert code == 0
    found = map(float, re.search(r"before: ([\d.]+), after: ([\d.]+)", out).groups())
    assert list(found) == pytest.approx(
        [upstreams_ndcg(model), upstreams_ndcg(SentenceTransformer(str(output)))], abs=1e-4
    )
    assert (output / "curves.png").stat().st_size and (output / "metrics.jsonl").stat().st_size

    written = (output / "model.safetensors").stat().st_mtime_ns
    assert command(*arguments)[1].splitlines() == out.splitlines()[-1:]
    assert "another epochs" in command(*arguments, "--epochs", 7)[0]
    write(data, RECORDS[:79])
    assert "another data" in command(*arguments)[0]
    assert (output / "model.safetensors").stat().st_mtime_ns == written
    out = command(*arguments[:-1], 3e-3, "--overwrite")[1]
    after = upstreams_ndcg(SentenceTransformer(str(output)))
    assert f"after: {after:.4f}" in out and ("WORSE" in out) == (after < upstreams_ndcg(model))
    assert (output / "model.safetensors").stat().st_mtime_ns != written
    assert "holds other files" in command("train", zoo / "bert", data, beir)[0]


def test_ranks_train_the_model_of_one_process(ranks, zoo, model, data, teacher, tmp_path):
    def run(name):
        recipe = Recipe(epochs=1, batch_size=16, num_negatives=2, learning_rate=1e-3)
        fine_tune(model := models.load(zoo), data, tmp_path / name, recipe, teacher=tmp_path / "saved")
        return weights(model)

    teacher.save(str(tmp_path / "saved"))
    assert_same_training(ranks.run(lambda: run("ranks")), (weights(model), run("one")), tolerance=0.05)  # Adam


def test_held_out_queries_are_never_trained_on(zoo, data, tmp_path):
    outcome = fine_tune(models.load(zoo), data, tmp_path / "out", Recipe(epochs=0.1))
    task = retrieval.held_out(lambda: Pairs(data, ReadOptions()).read(False))
    trained = {*pd.read_parquet(tmp_path / "out/.work/mined")["query"]}
    assert len(outcome.after) == len(task.queries) > 5
    assert trained == {row["anchor"] for row in RECORDS[:80]} - {*task.queries}


def test_graded_relevance_and_a_query_among_the_passages(model):
    query = "bap bar"
    far, close = sorted(PASSAGES[:2], key=lambda text: float(model.similarity(*model.encode([query, text]))))
    task = retrieval.Task([query], [{close: 1, far: 2}], lambda: [(t, t) for t in (query, close, far)], has_ids=False)
    with model.start_multi_process_pool(["cpu"]) as pool:
        assert task.scores(model, pool) == pytest.approx([(1 + 2 / math.log2(3)) / (2 + 1 / math.log2(3))])


def test_a_small_change_is_called_doubtful():
    assert "WORSE" in (text := str(Outcome([1, 0, 1, 1], [0, 1, 1, 0.5]))) and "chance" in text
    assert str(Outcome([0.5] * 4, [1] * 4)).endswith("The model got better.")


@pytest.mark.parametrize(
    ("suffix", "more"),
    [
        ("jsonl", {"negatives": ["x", "y"]}),
        ("csv", {"Negatives": json.dumps(["x", "y"])}),
        ("parquet", {"negative_1": "x", "negative_2": "y", "negative_3": None}),
        ("tsv", {"negative": "x", "negative_1": "y", "negative_2": ""}),
    ],
)
def test_each_way_to_give_negatives(tmp_path, suffix, more):
    path = write(tmp_path / f"pairs.{suffix}", [{"query": "q", "positive": "p", **more}])
    assert list(Pairs(path, ReadOptions()).read(True)) == [Pair("q", "p", ["x", "y"])]


@pytest.mark.slow
def test_train_resumes_after_a_kill_under_a_launcher(zoo, model, data, tmp_path):
    def command(output):
        arguments = ["train", zoo / "bert", data, tmp_path / output, "--epochs", 12, "--batch-size", 8]
        return launch_command(2, "-m", "sentence_transformers.accelerated", *arguments)

    first = subprocess.Popen(command("killed"), env=environment(), start_new_session=True)
    while not list(tmp_path.glob("killed/.work/checkpoints/checkpoint-*")):
        assert first.poll() is None
        time.sleep(0.05)
    for child in psutil.Process(first.pid).children(recursive=True):
        child.kill()
    os.killpg(first.pid, signal.SIGKILL)
    first.wait()
    done = [
        subprocess.run(command(name), env=environment(), capture_output=True, text=True) for name in ("killed", "whole")
    ]
    assert "resuming after step" in done[0].stderr and done[0].stdout.count("after:") == 1
    resumed, whole = (weights(SentenceTransformer(str(tmp_path / name))) for name in ("killed", "whole"))
    assert_same_training([resumed], (weights(model), whole), tolerance=0)


def test_negatives_are_found_wherever_they_begin(tmp_path):
    records = [{"query": "q", "positive": "p"}] * 5000 + [{"query": "q", "positive": "p", "negative_40": "x"}]
    (path := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    for given in (path, records, [("q", "p"), ("q", "p", "x")], [InputExample(texts=["q", "p", "x"])]):
        assert list(Pairs(given, ReadOptions()).read(True))[-1] == Pair("q", "p", ["x"])


def test_a_cell_may_list_positives_and_two_columns_need_one_name(tmp_path):
    path = write(tmp_path / "pairs.csv", [{"query": "q", "positive": each} for each in ('["a", "b"]', "[1] c [2]")])
    assert [pair.positive for pair in Pairs(path, ReadOptions()).read(False)] == ["a", "b", "[1] c [2]"]
    assert Pairs({"passage": ["p"], "query": ["q"]}, ReadOptions()).columns == ("query", "passage")
    assert Pairs({"body": ["p"], "title": ["q"]}, ReadOptions(), NamedColumns("title")).columns == ("title", "body")


def test_overwrite_spares_the_users_files(command, zoo, data, tmp_path):
    command("train", zoo / "bert", data, output := tmp_path / "out", "--epochs", 0.1)
    kept = write(output / "mine.csv", RECORDS)
    for given in ([zoo / "bert", kept], [output, data]):
        assert "is in the output folder" in command("train", *given, output, "--overwrite")[0]
    assert "not finite" in command("train", zoo / "bert", data, output, "--overwrite", "--learning-rate", 1e30)[0]
    assert kept.exists()


def test_a_repeated_id_in_the_evaluation_corpus_is_refused(model):
    with model.start_multi_process_pool(["cpu"]) as pool, pytest.raises(ValueError, match="'a' more than once"):
        retrieval.Task(["bap"], [{"a": 1}], lambda: [("a", "bap")] * 2).scores(model, pool)
