"""The negatives and their scores are right for the model, the teacher and the data that users bring."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.accelerated import mine_negatives
from sentence_transformers.accelerated.jobs import arrow_files as files
from sentence_transformers.accelerated.mining import texts
from sentence_transformers.accelerated.readers.pairs.forms import Words
from sentence_transformers.accelerated.readers.pairs.inputs import Pair

from ..support import models
from ..support.corpora import write

ONE = {"devices": ["cpu"]}
QUERIES, PASSAGES = models.texts(12, seed=3, longest=5), models.texts(40, seed=4)
PAIRS = list(zip(QUERIES, PASSAGES))
NO_PROMPTS = {"query": "", "document": ""}


def nearest(model, count):
    """Each query's best other passages and their scores, by the model's own methods."""
    scores = model.similarity(model.encode_query(QUERIES), model.encode_document(PASSAGES)).clone()
    right = scores.diagonal().clone()
    best = scores.fill_diagonal_(-torch.inf).topk(count)
    return [[PASSAGES[at] for at in row] for row in best.indices], torch.cat([right[:, None], best.values], dim=1)


class ByMaximum(SentenceTransformer):
    def similarity(self, first, second):
        return -torch.cdist(torch.as_tensor(first), torch.as_tensor(second), p=torch.inf)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("dot", None),
        ("euclidean", None),
        ("own", None),
        ("dot", "Flat"),
        ("euclidean", "Flat"),
        ("manhattan", "HNSW32"),
    ],
)
def test_the_search_uses_the_models_own_similarity(zoo, name, index):
    model = (ByMaximum if name == "own" else SentenceTransformer)(str(zoo / "bert"), device="cpu")
    by_cosine = nearest(models.load(zoo), 3)[0]
    model.similarity_fn_name = "cosine" if name == "own" else name
    rows = mine_negatives(model, PAIRS, PASSAGES, 3, faiss_index=index, **ONE)
    negatives, scores = nearest(model, 3)
    assert rows["negatives"] == negatives != by_cosine
    np.testing.assert_allclose(rows["scores"][:], scores, atol=1e-3)


def test_an_output_follows_the_similarity_and_keeps_its_prompt(zoo, model, tmp_path):
    def mine(model, **options):
        said.clear()
        return mine_negatives(model, PAIRS, PASSAGES, 3, output=tmp_path / "out", say=said.append, **ONE, **options)

    said = []
    mine(model)
    other = models.load(zoo, "gpt2")
    model.similarity_fn_name = other.similarity_fn_name = "dot"
    with pytest.raises(ValueError, match="another model"):
        mine(other)
    model.prompts["passage"] = "dip dot "
    assert mine(model)["negatives"] == nearest(model, 3)[0]
    assert "dot similarity; no query prompt; no document prompt" in said[-1]
    rows = mine(model, overwrite=True)
    model.prompts["document"] = "dip dot "
    np.testing.assert_allclose(rows["scores"][:], nearest(model, 3)[1], atol=1e-3)
    assert "document prompt 'dip dot '" in said[-1]


def test_a_text_that_has_its_prompt_gets_no_second(model):
    model.prompts = {"query": "lit lit ", "document": "dip dot "}
    written = [(f"lit lit {query}", f"dip dot {text}") for query, text in PAIRS]
    rows = mine_negatives(model, written, [f"dip dot {text}" for text in PASSAGES], 3, **ONE)
    negatives, scores = nearest(model, 3)
    assert list(zip(rows["query"], rows["positive"])) == written
    assert rows["negatives"] == [[f"dip dot {text}" for text in row] for row in negatives]
    np.testing.assert_allclose(rows["scores"][:], scores, atol=1e-4)


class Scaled(CrossEncoder):
    def predict(self, *arguments, **options):
        return 10 * super().predict(*arguments, **options)


@pytest.mark.parametrize("scale", [1, 10])
def test_a_teachers_scores_are_logits_and_the_rules_see_its_activation(model, teacher, scale):
    teacher.__class__ = CrossEncoder if scale == 1 else Scaled
    limit = float(np.median(teacher.predict([(query, text) for query in QUERIES for text in PASSAGES])))
    rows = mine_negatives(model, PAIRS, PASSAGES, 50, teacher, max_score=limit, **ONE)
    for query, positive, negatives, scores in map(dict.values, rows):
        activated = dict(zip(PASSAGES, teacher.predict([(query, text) for text in PASSAGES])))
        assert {*negatives} == {text for text in PASSAGES if activated[text] <= limit} - {positive}
        logits = teacher.predict([(query, text) for text in (positive, *negatives)], activation_fn=torch.nn.Identity())
        np.testing.assert_allclose(scores, logits, atol=1e-3)


def test_stored_scores_of_a_teacher_with_another_pooler_or_tokenizer_are_not_reused(model, teacher, tmp_path):
    def mine(**options):
        return mine_negatives(model, PAIRS, None, 2, teacher, **ONE, **options)["scores"][:]

    def check():
        scores = [own[0] for own in mine(output=tmp_path / "out")]
        np.testing.assert_allclose(scores, teacher.predict(PAIRS, activation_fn=torch.nn.Identity()), atol=1e-4)
        return scores

    teacher.max_seq_length = 12
    first = check()
    teacher.model.bert.pooler.dense.weight.data.neg_()
    second = check()
    teacher.tokenizer.truncation_side = "left"
    assert first != second != check()


def test_a_positive_does_not_come_back_with_its_title(command, zoo, tmp_path):
    bodies = ["bap", "dip dot", *PASSAGES[2:]]
    corpus = [{"_id": n, "title": f"{models.WORDS[n]} lot lit nut", "text": text} for n, text in enumerate(bodies)]
    pairs = write(tmp_path / "pairs.jsonl", [{"query": q, "positive": p} for q, p in zip(QUERIES, bodies)])
    options = ["--corpus", write(tmp_path / "c.jsonl", corpus), "--text", "title", "--text", "text", "--device", "cpu"]
    code, out, _ = command("mine", zoo / "bert", pairs, tmp_path / "out", *options, "--num-negatives", 60)
    assert code == 0 and "12 a positive in another form" in out
    assert "Corpus: passages from 'title', 'text'. Left out: '_id'." in out and "Model: dense (BertModel" in out
    everything = {f"{row['title']} {row['text']}" for row in corpus} | {*bodies[:12]}
    for row, negatives in zip(corpus, pd.read_parquet(tmp_path / "out")["negatives"]):
        assert {*negatives} == everything - {row["text"], f"{row['title']} {row['text']}"}


def test_no_other_form_of_a_positive_or_of_the_query_is_a_negative(model):
    model.max_seq_length = 14
    query, body = "bap bar", " ".join(models.WORDS[:16])
    titled = {"title": "Nut", "text": body}
    copies = [body, body.upper(), f" {body}\n", f"Nut: {body}.", f"Lot {body} lit", body[:47] + " mop mor mos mot"]
    pairs = [{"query": query, "positive": titled}, {"query": "BAP  bar", "positive": {"title": "", "text": "kit kat"}}]
    copies[-1] = "Nut " + copies[-1]  # the same to the model, which reads 12 words
    rows = mine_negatives(model, pairs, [*copies, "Bap Bar", *PASSAGES[:5]], 5, **ONE)
    assert {*rows[0]["negatives"]} <= {*PASSAGES[:5]} and len(rows[0]["negatives"]) == 5


@pytest.mark.parametrize(
    ("passage", "positive", "expected"),
    [
        ("Paris.", "paris", True),
        ("Café au lait", "Menu: cafe au lait", True),
        ("东京是日本的首都", "日本：东京是日本的首都。", True),  # noqa: RUF001
        ("Paris is large and old", "Paris", False),
        ("13 does", "3 does", False),
        ("topic number 12", "topic number 1", False),
        ("C#", "C++", False),
        ("one two three", "one two three four five six seven eight nine", False),
    ],
)
def test_which_passages_repeat_a_positive(passage, positive, expected):
    assert Words.of(passage).repeats(Words.of(positive)) == expected


def test_a_query_with_many_positives_leaves_the_others_alone(model):
    many = models.texts(60, seed=9)
    options = {"num_negatives": 2, "relative_margin": 0.0, "sampling_strategy": "random", **ONE}
    alone = mine_negatives(model, PAIRS, PASSAGES + many, **options)
    rows = mine_negatives(model, PAIRS + [("bap bar", text) for text in many], PASSAGES, **options)
    assert rows["negatives"][:12] == alone["negatives"][:] and len(rows) == 72
    assert rows.report.candidates == alone.report.candidates + 100


def test_wrong_answers_are_searched_or_kept(model):
    pairs = [(*PAIRS[0], 1), (QUERIES[0], PASSAGES[1], 0), (QUERIES[1], PASSAGES[2], 0)]
    for options in ({}, {"keep_negatives": True}):
        (row,) = mine_negatives(model, pairs, **options, **ONE)
        assert row["positive"] == PASSAGES[0] and {*row["negatives"]} == {*PASSAGES[1:3]}
    assert row["negatives"][0] == PASSAGES[1]


@pytest.mark.parametrize("output", ["mined", "mined.parquet"])
def test_the_output_is_never_input_and_only_its_own_files_are_deleted(model, tmp_path, output):
    data = write(tmp_path / "data/pairs.jsonl", [{"query": q, "positive": p} for q, p in PAIRS]).parent
    mine_negatives(model, data, output=data / output, **ONE)
    work = next(data.rglob("*.work"))
    notes = [folder / "notes.parquet" for folder in (work, work / "queries", next(work.glob("found-*")))]
    for path in notes:
        path.write_text("mine")
    write(data / "pairs.jsonl", [{"query": q, "positive": p} for q, p in PAIRS[:2]])
    (link := tmp_path / "link").symlink_to(data)
    assert len(mine_negatives(model, link, output=data / output, **ONE)) == 2
    assert all(path.read_text() == "mine" for path in notes)

    mined = next(path for path in (link / output / "negatives.parquet", link / output) if path.is_file())
    for pairs, corpus in [(mined, None), (data, str(mined))]:
        with pytest.raises(ValueError, match="is the output"):
            mine_negatives(model, pairs, corpus, output=data / output, **ONE)


def test_another_runs_output_is_read_only_if_it_is_all_that_is_named(model, tmp_path):
    data = write(tmp_path / "data/pairs.jsonl", [{"query": q, "positive": p} for q, p in PAIRS]).parent
    mine_negatives(model, data, output=data / "first", **ONE)
    write(data / "pairs.jsonl", [{"query": q, "positive": p} for q, p in PAIRS[:2]])
    (data / "model/.work").mkdir(parents=True)
    (data / "model/modules.json").write_text("[]")
    (data / "model/README.md").write_text("A model from train.")
    said = []
    assert len(mine_negatives(model, data, say=said.append, **ONE)) == 2
    assert "Left out as the output of another run: 'first/negatives.parquet'." in said
    assert len(mine_negatives(model, data / "first", **ONE)) == len(PAIRS)


def test_another_programs_work_folder_is_left_alone(model, tmp_path):
    (path := tmp_path / "out/.work/manifest.json").parent.mkdir(parents=True)
    for name in ("manifest.json", "texts.sqlite"):
        path.unlink(missing_ok=True)
        (path := path.with_name(name)).write_text(json.dumps({"version": 1}))
        with pytest.raises(FileExistsError, match="not from this command"):
            mine_negatives(model, PAIRS, output=tmp_path / "out", **ONE)


def test_long_texts_make_shorter_shards_and_the_same_digest(tmp_path, monkeypatch):
    def store(name):
        (folder := tmp_path / name).mkdir()
        summary = texts.store_texts(folder, [Pair("q", "p", [])], (f"{n} " * 20 for n in range(5000)), NO_PROMPTS)
        return summary.digest, len(texts.shards_of(folder, "passages"))

    digest, shards = store("whole")
    monkeypatch.setattr(texts, "_SHARD_CHARACTERS", 100_000)
    monkeypatch.setattr(texts.in_batches, "__defaults__", (1000, texts.in_batches.__defaults__[1]))
    assert store("cut") == (digest, 5) and shards == 1


def test_an_arrow_file_that_has_the_rows_is_not_replaced(tmp_path):
    def write_rows(value):
        schema = files.pa.schema({"a": "int64"})
        with files.writing_arrow(tmp_path / "rows.arrow", schema) as stream:
            stream.write(next(files.tables_of([(value,)], schema)))
        return (tmp_path / "rows.arrow").stat().st_ino

    assert write_rows(1) == write_rows(1) != write_rows(2)
