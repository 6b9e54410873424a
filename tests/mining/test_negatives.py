"""The negatives and their scores are right for the model, the teacher and the data that users bring."""

import numpy as np
import pandas as pd
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.accelerated import mine_negatives

from ..support import models
from ..support.corpora import write
from .test_mining import ON_CPU

QUERIES = models.texts(12, seed=3, longest=5)
PASSAGES = models.texts(40, seed=4)
PAIRS = list(zip(QUERIES, PASSAGES))


def find_nearest(model, count):
    """Return each query's best other passages, and the scores of its positive and of those, by the model's methods."""
    scores = model.similarity(model.encode_query(QUERIES), model.encode_document(PASSAGES)).clone()
    positive_scores = scores.diagonal().clone()
    best = scores.fill_diagonal_(-torch.inf).topk(count)
    negatives = [[PASSAGES[number] for number in row] for row in best.indices]
    return negatives, torch.cat([positive_scores[:, None], best.values], dim=1)


class ByMaximum(SentenceTransformer):
    def similarity(self, first, second):
        return -torch.cdist(torch.as_tensor(first), torch.as_tensor(second), p=torch.inf)


@pytest.mark.parametrize(
    ("similarity", "index"),
    [
        ("dot", None),
        ("euclidean", None),
        ("own", None),
        ("dot", "Flat"),
        ("euclidean", "Flat"),
        ("manhattan", "HNSW32"),
    ],
)
@pytest.mark.quick_cases(2)
def test_the_search_uses_the_models_own_similarity(zoo, model, similarity, index):
    by_cosine, _ = find_nearest(model, 3)
    if similarity == "own":
        model = ByMaximum(str(zoo / "bert"), device="cpu")
    else:
        model.similarity_fn_name = similarity
    rows = mine_negatives(model, PAIRS, PASSAGES, 3, faiss_index=index, **ON_CPU)
    negatives, scores = find_nearest(model, 3)
    assert rows["negatives"] == negatives != by_cosine
    np.testing.assert_allclose(rows["scores"][:], scores, atol=1e-3)


def test_an_output_follows_the_similarity_and_keeps_its_prompt(zoo, model, tmp_path):
    said = []

    def mine(model, **options):
        return mine_negatives(model, PAIRS, PASSAGES, 3, output=tmp_path / "out", say=said.append, **ON_CPU, **options)

    mine(model)
    other = models.load(zoo, "gpt2")
    model.similarity_fn_name = other.similarity_fn_name = "dot"
    with pytest.raises(ValueError, match="another model"):
        mine(other)

    model.prompts["passage"] = "dip dot "
    negatives, _ = find_nearest(model, 3)
    assert mine(model)["negatives"] == negatives
    assert "dot similarity; no query prompt; no document prompt" in said[-1]

    rows = mine(model, overwrite=True)
    model.prompts["document"] = "dip dot "
    _, scores = find_nearest(model, 3)
    np.testing.assert_allclose(rows["scores"][:], scores, atol=1e-3)
    assert "document prompt 'dip dot '" in said[-1]


def test_a_text_that_has_its_prompt_gets_no_second(model):
    model.prompts = {"query": "lit lit ", "document": "dip dot "}
    written = [(f"lit lit {query}", f"dip dot {text}") for query, text in PAIRS]
    rows = mine_negatives(model, written, [f"dip dot {text}" for text in PASSAGES], 3, **ON_CPU)
    negatives, scores = find_nearest(model, 3)
    assert list(zip(rows["query"], rows["positive"])) == written
    assert rows["negatives"] == [[f"dip dot {text}" for text in row] for row in negatives]
    np.testing.assert_allclose(rows["scores"][:], scores, atol=1e-4)


class ScaledCrossEncoder(CrossEncoder):
    def predict(self, *arguments, **options):
        return 10 * super().predict(*arguments, **options)


@pytest.mark.parametrize("teacher_class", [CrossEncoder, ScaledCrossEncoder])
@pytest.mark.quick_cases(1)
def test_a_teachers_scores_are_logits_and_the_rules_see_its_activation(model, teacher, teacher_class):
    teacher.__class__ = teacher_class
    limit = float(np.median(teacher.predict([(query, text) for query in QUERIES for text in PASSAGES])))
    for row in mine_negatives(model, PAIRS, PASSAGES, 50, teacher, max_score=limit, **ON_CPU):
        activated = teacher.predict([(row["query"], text) for text in PASSAGES])
        allowed = {text for text, score in zip(PASSAGES, activated) if score <= limit}
        assert set(row["negatives"]) == allowed - {row["positive"]}
        scored_pairs = [(row["query"], text) for text in (row["positive"], *row["negatives"])]
        logits = teacher.predict(scored_pairs, activation_fn=torch.nn.Identity())
        np.testing.assert_allclose(row["scores"], logits, atol=1e-3)


def test_a_positive_does_not_come_back_with_its_title(command, zoo, tmp_path):
    bodies = ["bap", "dip dot", *PASSAGES[2:]]
    corpus = [{"_id": n, "title": f"{models.WORDS[n]} lot lit nut", "text": text} for n, text in enumerate(bodies)]
    pairs = write(tmp_path / "pairs.jsonl", [{"query": q, "positive": p} for q, p in zip(QUERIES, bodies)])
    flags = ["--corpus", write(tmp_path / "c.jsonl", corpus), "--text", "title", "--text", "text", "--device", "cpu"]
    code, printed, _ = command("mine", zoo / "bert", pairs, tmp_path / "out", *flags, "--num-negatives", 60)
    assert code == 0
    assert "12 a positive in another form" in printed
    assert "Corpus: passages from 'title', 'text'. Left out: '_id'." in printed
    assert "Model: dense (BertModel" in printed
    all_passages = {f"{row['title']} {row['text']}" for row in corpus} | set(bodies[:12])
    for row, negatives in zip(corpus, pd.read_parquet(tmp_path / "out")["negatives"]):
        assert set(negatives) == all_passages - {row["text"], f"{row['title']} {row['text']}"}


def test_no_other_form_of_a_positive_or_of_the_query_is_a_negative(model):
    model.max_seq_length = 14
    body = " ".join(models.WORDS[:16])
    pairs = [
        {"query": "bap bar", "positive": {"title": "Nut", "text": body}},
        {"query": "BAP  bar", "positive": {"title": "", "text": "kit kat"}},
    ]
    same_tokens = f"Nut {body[:47]} mop mor mos mot"  # to the model, which reads 12 words
    copies = [body, body.upper(), f" {body}\n", f"Nut: {body}.", f"Lot {body} lit", same_tokens, "Bap Bar"]
    rows = mine_negatives(model, pairs, [*copies, *PASSAGES[:5]], 5, **ON_CPU)
    assert sorted(rows[0]["negatives"]) == sorted(PASSAGES[:5])


def test_a_query_with_many_positives_leaves_the_others_alone(model):
    many = models.texts(60, seed=9)
    options = {"num_negatives": 2, "relative_margin": 0.0, "sampling_strategy": "random", **ON_CPU}
    without = mine_negatives(model, PAIRS, PASSAGES + many, **options)
    rows = mine_negatives(model, PAIRS + [("bap bar", text) for text in many], PASSAGES, **options)
    assert len(rows) == 72
    assert rows["negatives"][:12] == without["negatives"][:]
    assert rows.report.candidates == without.report.candidates + 100


@pytest.mark.parametrize("keep_negatives", [False, True])
def test_wrong_answers_are_searched_or_kept(model, keep_negatives):
    pairs = [(*PAIRS[0], 1), (QUERIES[0], PASSAGES[1], 0), (QUERIES[1], PASSAGES[2], 0)]
    (row,) = mine_negatives(model, pairs, keep_negatives=keep_negatives, **ON_CPU)
    assert row["positive"] == PASSAGES[0]
    assert set(row["negatives"]) == set(PASSAGES[1:3])
    if keep_negatives:
        assert row["negatives"][0] == PASSAGES[1]
