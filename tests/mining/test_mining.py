import json
import os
import pickle
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset, load_dataset
from sentence_transformers import CrossEncoder
from sentence_transformers.accelerated import mine_negatives
from sentence_transformers.accelerated.mining import candidates, search
from sentence_transformers.accelerated.mining import teacher as scoring
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.sentence_transformer.modules import Normalize
from sentence_transformers.util import mine_hard_negatives

from ..support import models, trainers
from ..support.corpora import write
from ..support.reference import SGD, weights
from ..support.stock import unpatched

ONE = {"devices": ["cpu"]}
RULES = [
    {},
    {"range_min": 2, "range_max": 9},
    {"absolute_margin": 0.01},
    {"relative_margin": 0.02, "range_min": 1},
    {"max_score": 0.9, "min_score": 0.6},
    {"range_max": 200},
]


def assert_same(rows, expected, activation=None):
    assert rows.remove_columns("scores").to_list() == expected.remove_columns("scores").to_list()
    scores = torch.from_numpy(np.concatenate(rows["scores"][:]))
    np.testing.assert_allclose(
        activation(scores) if activation else scores, np.concatenate(expected["scores"][:]), atol=1e-4
    )


@pytest.mark.parametrize("judged", [False, True])
@pytest.mark.parametrize("rules", RULES, ids=str)
def test_the_negatives_are_upstreams(model, pairs, corpus, teacher, monkeypatch, rules, judged):
    monkeypatch.setattr(search.Vectors.blocks, "__defaults__", (16, None))
    monkeypatch.setattr(search, "_SCORES", 64)
    model.prompts, teacher = {"query": "bap bap ", "document": "dip dip "}, teacher if judged else None
    options = {"corpus": corpus, "num_negatives": 3, "output_format": "triplet", **rules}
    with unpatched():
        expected = mine_hard_negatives(
            pairs, model, cross_encoder=teacher, output_scores=True, verbose=False, **options
        )
    rows = mine_negatives(model, pairs, teacher=teacher, **options, **ONE)
    assert len(expected) > 5
    assert_same(rows, expected, teacher.activation_fn if judged else None)
    assert rows.report.candidates == rows.report.negatives + sum(rows.report.removed.values())


@pytest.mark.parametrize("similarity", ["cosine", "manhattan"])
def test_n_tuples_are_upstreams(model, pairs, similarity):
    if similarity != "cosine":
        model.append(Normalize())  # upstream scales every model's vectors to length 1
    model.similarity_fn_name = similarity
    options = {"num_negatives": 4, "absolute_margin": 0, "output_format": "n-tuple"}
    with unpatched():
        expected = mine_hard_negatives(pairs, model, output_scores=True, verbose=False, **options)
    assert_same(mine_negatives(model, pairs, **options, **ONE), expected)


def test_no_negative_is_a_known_positive_and_each_rule_is_counted(model, pairs, corpus):
    rows = mine_negatives(model, pairs, corpus, 100, **ONE)
    known = {(row["anchor"], row["positive"]) for row in pairs}
    assert {(row["anchor"], row["positive"]) for row in rows} == known and len(rows) == len(known) == 24
    for query, _, negatives, scores in map(dict.values, rows):
        assert {*negatives} == {text for text in {*corpus, *pairs["positive"]} - {query} if (query, text) not in known}
        assert len(scores) == len(negatives) + 1
    assert +rows.report.removed == {"known positive": 24, "the query itself": 1}


def test_ranks_divide_the_work_and_get_one_processes_rows(ranks, zoo, model, pairs, corpus, teacher, tmp_path):
    options = {"corpus": corpus, "relative_margin": 0.01, "sampling_strategy": "random", "num_negatives": 2}

    def mine():
        judge, asked = CrossEncoder(name, device="cpu"), []
        predict = judge.predict
        judge.predict = lambda given, **more: asked.extend(given) or predict(given, **more)
        return mine_negatives(models.load(zoo), pairs, teacher=judge, **options).to_dict(), asked

    teacher.save(name := str(tmp_path / "saved"))
    results, expected = ranks.run(mine), mine_negatives(model, pairs, teacher=teacher, **options, **ONE)
    for rows, _ in results:
        assert_same(Dataset.from_dict(rows), expected)
    asked = [pair for _, some in results for pair in some]
    assert len(asked) == len(set(asked)) and min(len(some) for _, some in results) > 0.8 * len(asked) / ranks.size


def test_a_kill_loses_no_scores(model, pairs, corpus, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_FEWEST_PAIRS", 30)
    monkeypatch.setattr(scoring, "_MOST_PAIRS", 50)
    written, real = [], candidates.Results.write

    def mine(**more):
        return mine_negatives(model, pairs, corpus, 3, teacher, **ONE | more)

    def counted(results, rows, last=None):
        real(results, rows)
        written.extend(rows if results.folder.name.startswith("scored") else [])
        if last and len(written) >= last:
            os.kill(os.getpid(), signal.SIGKILL)

    expected, output = mine(), tmp_path / "mined"
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            candidates.Results.write = lambda *arguments: counted(*arguments, last=8)
            mine(output=output)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL and not (output / "negatives.parquet").exists()
    monkeypatch.setattr(candidates.Results, "write", counted)
    assert_same(mine(output=output), expected)
    assert 0 < len(written) <= expected.report.queries - 8

    written.clear()
    mine(output=output, range_min=1, range_max=6)
    assert not written  # other rules, on the same candidates
    next(output.glob(".work/scored-*/*.parquet")).write_bytes(b"damaged")
    assert_same(mine(output=output), expected)
    teacher.model.classifier.weight.data.neg_()
    assert_same(mine(output=output), changed := mine())
    assert changed["negatives"] != expected["negatives"]


def test_changed_input_gives_new_rows_and_another_model_is_refused(zoo, model, pairs, corpus, tmp_path):
    mine_negatives(model, pairs, corpus, output=(output := tmp_path / "mined.parquet"), **ONE)
    fewer = pairs.select(range(20, 2, -1))
    assert_same(mine_negatives(model, fewer, output=output, **ONE), expected := mine_negatives(model, fewer, **ONE))
    assert_same(Dataset.from_pandas(pd.read_parquet(output)), expected)
    with pytest.raises(ValueError, match="another model"):
        mine_negatives(other := models.load(zoo, "gpt2"), fewer, output=output, **ONE)
    assert_same(mine_negatives(other, fewer, output=output, overwrite=True, **ONE), mine_negatives(other, fewer, **ONE))


@pytest.mark.parametrize(("index", "parameters"), [("HNSW32", "efSearch=128"), ("IVF2,SQ8", "nprobe=2")])
def test_faiss_finds_the_same_in_a_small_corpus(model, pairs, corpus, index, parameters):
    options = {"range_max": 20, "num_negatives": 3, **ONE}
    rows = mine_negatives(model, pairs, corpus, faiss_index=index, faiss_parameters=parameters, **options)
    assert_same(rows, mine_negatives(model, pairs, corpus, **options))


def test_given_negatives_come_first_and_are_scored(model, pairs, corpus, teacher):
    given = pairs.add_column("negatives", [[corpus[-1], positive] for positive in pairs["positive"]])
    rows = mine_negatives(model, given, None, 2, teacher, keep_negatives=True, **ONE)
    for query, positive, negatives, scores in map(dict.values, rows):
        assert negatives[0] == corpus[-1] and len({*negatives, positive}) == 4
        logits = teacher.predict([(query, t) for t in (positive, *negatives)], activation_fn=torch.nn.Identity())
        np.testing.assert_allclose(scores, logits, atol=1e-4)


def test_fit_and_the_trainer_read_the_output(zoo, model, pairs, corpus, teacher, tmp_path):
    mine_negatives(model, pairs, corpus, 3, teacher, output=tmp_path / "mined", absolute_margin=0, range_max=4, **ONE)
    rows = load_dataset(str(tmp_path / "mined"), split="train", cache_dir=tmp_path / "cache")
    assert len({len(each) for each in rows["negatives"]}) > 1

    def build():
        model = models.load(zoo)
        return {"model": model, "train_dataset": rows, "loss": losses.HardNegativesLoss(model, teacher_weight=1)}

    before, after, _ = trainers.run(build, batch=32)
    model.fit([(rows, losses.HardNegativesLoss(model, teacher_weight=1))], **SGD)
    assert (weights(model) - after).norm() < 1e-3 * (after - before).norm()


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv.gz", "tsv"])
def test_files_and_python_values_give_the_same_rows(model, pairs, corpus, tmp_path, suffix):
    records = [{"id": n, "Positive": row["positive"], "Anchor": row["anchor"]} for n, row in enumerate(pairs)]
    files = write(tmp_path / f"pairs.{suffix}", records), write(tmp_path / f"c.{suffix}", [{"text": t} for t in corpus])
    rows = mine_negatives(model, *files, **ONE).rename_column("anchor", "query")
    assert_same(rows, mine_negatives(model, list(zip(pairs["anchor"], pairs["positive"])), corpus, **ONE))


@pytest.mark.parametrize(
    ("records", "options", "cause"),
    [
        ([{"query": "a", "positive": "b"}, {"query": "c", "positive": None}], {}, "pairs.jsonl, row 1 .*null"),
        ([{"title": "a", "body": "b"}], {}, "title.*body.*query or anchor"),
        ([], {}, "no pairs"),
        ([{"query": "a", "positive": "b"}], {"range_min": 5, "range_max": 6}, "range_max"),
        ([{"query": "a", "positive": "b"}], {"faiss_index": "nonsense"}, "FAISS cannot"),
        ([{"query": "a", "positive": "b"}], {"corpus": ["a", None]}, "row 1.*null"),
    ],
)
def test_bad_input_is_named_on_every_rank(two, zoo, tmp_path, records, options, cause):
    (path := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))

    def mine():
        with pytest.raises(ValueError, match=cause):
            mine_negatives(models.load(zoo), path, **options)

    two.run(mine)


def test_the_input_is_never_overwritten(model, pairs, tmp_path):
    pairs.to_parquet(path := tmp_path / "pairs.parquet")
    for output in (path, tmp_path):
        with pytest.raises(FileExistsError, match="not from mine_negatives"):
            mine_negatives(model, path, output=output, **ONE)


def test_returned_rows_stay_as_they_are_after_another_run(model, pairs, tmp_path):
    first, _ = (mine_negatives(model, pairs, ["", " "], count, output=tmp_path / "out", **ONE) for count in (30, 2))
    assert pickle.loads(pickle.dumps(first)).to_list() == first.to_list()
    assert all(text.strip() for texts in first["negatives"] for text in texts)
