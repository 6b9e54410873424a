"""Each query's nDCG@10, and the BEIR folders that it is measured on."""

import math

import pytest
from sentence_transformers.accelerated.retrieval.beir import read_beir_folder
from sentence_transformers.accelerated.retrieval.retrieval_set import RetrievalSet
from sentence_transformers.accelerated.retrieval.scorer import RetrievalScorer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

from ..finetuning.helpers import NO_PROMPTS, PASSAGES, QUERIES, write_beir_folder
from ..support import models


def score(model, retrieval_set):
    with model.start_multi_process_pool(["cpu"]) as pool:
        return RetrievalScorer(model, NO_PROMPTS, pool).rank(retrieval_set).score_queries()


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_the_score_is_by_the_models_own_similarity(model, similarity):
    ids = [str(number) for number in range(40)]
    passages = dict(zip(ids, PASSAGES))
    retrieval_set = RetrievalSet(QUERIES, [{name: 1} for name in ids], passages.items)
    by_cosine = score(model, retrieval_set)
    model.similarity_fn_name = similarity
    evaluator = InformationRetrievalEvaluator(dict(zip(ids, QUERIES)), passages, {name: {name} for name in ids})
    scores = score(model, retrieval_set)
    assert sum(scores) / 40 == pytest.approx(evaluator(model)[f"{similarity}_ndcg@10"])
    assert scores != by_cosine


def test_graded_relevance_and_a_query_among_the_passages(model):
    query = "bap bar"
    far, close = sorted(models.texts(2, seed=5), key=lambda text: float(model.similarity(*model.encode([query, text]))))
    passages = [(text, text) for text in (query, close, far)]
    retrieval_set = RetrievalSet([query], [{close: 1, far: 2}], lambda: passages, has_ids=False)
    found_gain = 1 + 2 / math.log2(3)
    best_gain = 2 + 1 / math.log2(3)
    assert score(model, retrieval_set) == pytest.approx([found_gain / best_gain])


@pytest.mark.parametrize(("query_id", "relevant", "expected"), [("a", "b", 1.0), ("q", "b", 0.6309), ("a", "a", 1.0)])
def test_a_passage_with_the_querys_id_does_not_compete(model, tmp_path, query_id, relevant, expected):
    text = " ".join(models.WORDS[:20])
    passages = {"a": text, "b": f"{text} lot", "c": "nut"}
    write_beir_folder(tmp_path, {query_id: text}, passages, {query_id: relevant})
    assert score(model, read_beir_folder(tmp_path)) == pytest.approx([expected], abs=1e-4)


def test_a_repeated_id_in_the_corpus_is_refused(model):
    with pytest.raises(ValueError, match="'a' more than once"):
        score(model, RetrievalSet(["bap"], [{"a": 1}], lambda: [("a", "bap")] * 2))


@pytest.mark.parametrize("line", ["q\tb\t2\n", "q\t0\tb\t2\n"])
def test_qrels_need_no_header(tmp_path, line):
    write_beir_folder(tmp_path, {"q": "bap"}, {"b": "lot"}, {"q": "b"})
    (tmp_path / "qrels.tsv").write_text(line)
    assert read_beir_folder(tmp_path).gains == [{"b": 2}]


def test_an_untidy_folder(model, tmp_path, caplog):
    write_beir_folder(tmp_path, {" q": "bap", "r": "dip"}, {"a ": "bap", "b": "lot"}, {"q": "a"})
    (tmp_path / "qrels.tsv").write_text("q\ta\t1\nq\tb\t1\nq\tb\t0\nr\tb\t1\nr\tb\t0\nq\tgone\t1\n")
    retrieval_set = read_beir_folder(tmp_path)
    assert (retrieval_set.gains, retrieval_set.unanswerable) == ([{"a": 1, "gone": 1}], 1)
    assert score(model, retrieval_set) == pytest.approx([1 / (1 + 1 / math.log2(3))])
    assert "1 of the 2 relevant passages are not in the corpus" in caplog.text

    (tmp_path / "qrels.tsv").write_text("q\ta\t1\nq\tb\tinf\n")
    with pytest.raises(ValueError, match="finite number"):
        read_beir_folder(tmp_path)
    write_beir_folder(tmp_path, {"q": "bap", "q ": "dip"}, {"a": "bap"}, {"q": "a"})
    with pytest.raises(ValueError, match="two queries the id 'q'"):
        read_beir_folder(tmp_path)
