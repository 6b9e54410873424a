"""What a real fine-tune needs: prompts, Matryoshka sizes, LoRA, trackers, rerankers, and each kind of data."""

import json
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch
from peft import LoraConfig
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.accelerated import evaluate_retrieval
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune
from sentence_transformers.accelerated.finetuning.training.fit_call import train_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ..support import models
from ..support.corpora import write
from ..support.reference import assert_same_training, weights
from .helpers import ONE_STEP, QUICK, Stop, learnable_pairs, mismatch, patch_training, read_report, stop_after_training
from .test_leaks import held_out_queries, rows_trained_on

PAIRS = learnable_pairs()
TESTED = range(260, 300)


@pytest.fixture
def beir(tmp_path):
    folder = tmp_path / "beir"
    write(folder / "corpus.jsonl", [{"_id": f"d{n}", "text": text} for n, (_, text) in enumerate(PAIRS)])
    write(folder / "queries.jsonl", [{"_id": f"q{n}", "text": query} for n, (query, _) in enumerate(PAIRS)])
    for split, numbers in [("train", range(260)), ("test", TESTED)]:
        judgements = [{"query-id": f"q{n}", "corpus-id": f"d{n}", "score": 1} for n in numbers]
        write(folder / "qrels" / f"{split}.tsv", judgements)
    return folder


@pytest.mark.slow
def test_a_beir_folder_trains_with_prompts_and_is_scored_at_each_size(zoo, model, beir, tmp_path):
    output = tmp_path / "out"
    recipe = replace(QUICK, matryoshka=[8, 32], query_prompt="lit\n```", document_prompt="lot ")
    result = fine_tune(model, beir, output, recipe, report_to="tensorboard")
    saved = SentenceTransformer(str(output))
    assert saved.prompts == {"query": "lit\n```", "document": "lot "}
    assert list(result.by_size) == [8]
    assert fmean(result.after) == pytest.approx(evaluate_retrieval(saved, beir)["ndcg@10"])
    assert fmean(result.by_size[8].after) == pytest.approx(evaluate_retrieval(saved, beir, truncate_dim=8)["ndcg@10"])
    assert result.by_size[8].change.mean > 0.05
    assert read_report(output)["by_size"]["8"]["after"]["mean"] == pytest.approx(fmean(result.by_size[8].after))
    fences = [line for line in (output / "README.md").read_text().splitlines() if line.startswith("```")]
    assert len(fences) == 4
    events = EventAccumulator(str(output / "runs/st-accelerated")).Reload()
    assert {"train/loss", "evaluator/score"} <= set(events.Tags()["scalars"])
    fine_tune(models.load(zoo), beir, output, ONE_STEP, overwrite=True)
    assert not (output / "runs").exists()


def test_passages_that_the_training_qrels_call_wrong_are_negatives(model, beir, tmp_path):
    judgements = [("q0", "d0", 1), ("q0", "d1", 2), ("q0", "d2", 0), ("q1", "absent", 1)]
    write(beir / "qrels/train.tsv", [dict(zip(["query-id", "corpus-id", "score"], row)) for row in judgements])
    rows, said = rows_trained_on(model, beir, tmp_path / "out")
    assert rows == [{"query": PAIRS[0][0], "positive": PAIRS[n][1], "negatives": [PAIRS[2][1]]} for n in (0, 1)]
    assert "Dropped 1 rows whose passage is blank or not in the corpus" in said
    (beir / "qrels/train.tsv").unlink()
    with pytest.raises(FileNotFoundError, match=r"without qrels/train\.tsv"):
        fine_tune(model, beir, tmp_path / "other")


@pytest.mark.slow
def test_lora_is_saved_merged_and_resumes(zoo, model, beir, tmp_path):
    recipe = replace(QUICK, lora=2, learning_rate=2e-2)
    with stop_after_training(), pytest.raises(Stop):
        fine_tune(zoo / "bert", beir, tmp_path / "out", recipe)
    trained = models.load(zoo)
    result = fine_tune(trained, beir, tmp_path / "out", recipe)
    assert not list((tmp_path / "out").glob("adapter*"))
    saved = SentenceTransformer(str(tmp_path / "out"))
    assert result.change.mean > 0
    assert fmean(result.after) == pytest.approx(evaluate_retrieval(saved, beir)["ndcg@10"])
    assert torch.equal(weights(trained), weights(saved))
    assert all(weight.requires_grad for weight in trained.parameters())
    changes = {name: weight - model.state_dict()[name] for name, weight in saved.state_dict().items()}
    changed = {name: change for name, change in changes.items() if change.any()}
    assert {int(torch.linalg.matrix_rank(change, atol=1e-5)) for change in changed.values()} == {2}
    assert not [name for name in changed if "embeddings" in name]


@pytest.mark.slow
def test_lora_without_a_gain_gives_exactly_the_starting_weights(zoo, model, tmp_path):
    assert fine_tune(zoo / "bert", mismatch(PAIRS), tmp_path, replace(QUICK, lora=2)).kept_start
    assert torch.equal(weights(SentenceTransformer(str(tmp_path))), weights(model))


@pytest.mark.slow
@pytest.mark.parametrize("pairs", [PAIRS, mismatch(PAIRS)], ids=["good", "mismatched"])
def test_a_saved_adapter_is_trained_further_or_left_as_it_was(model, tmp_path, pairs):
    torch.manual_seed(0)
    model.add_adapter(LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    result = fine_tune(tmp_path / "adapter", pairs, tmp_path / "out", replace(QUICK, learning_rate=1e-2))
    is_unchanged = torch.equal(weights(SentenceTransformer(str(tmp_path / "out"))), weights(model))
    assert result.kept_start == is_unchanged == (pairs is not PAIRS)


def test_a_static_model_has_no_length_to_set(tmp_path):
    with pytest.raises(ValueError, match="does not apply to static embeddings"):
        fine_tune(models.by_formula(), PAIRS, tmp_path, max_seq_length=16)


@pytest.mark.slow
def test_bf16_is_trained_in_and_fp32_is_saved(model, tmp_path):
    types = set()

    def note_types(*arguments, **options):
        with model[0].register_forward_hook(lambda *_: types.add(torch.is_autocast_enabled("cpu"))):
            train_model(*arguments, **options)

    with patch_training(note_types):
        fine_tune(model, PAIRS[:40], tmp_path, Recipe(select="last", mixed_precision="bf16"))
    assert True in types
    assert weights(SentenceTransformer(str(tmp_path))).dtype == torch.float32


@pytest.mark.slow
def test_a_teachers_scores_in_the_rows_stay_with_their_texts(model, tmp_path):
    queries = [query for query, _ in PAIRS[:40]]
    tested, *_ = held_out_queries(PAIRS[:40])
    records = []
    for number, (query, text) in enumerate(PAIRS[:40]):
        negatives = [tested, "", f"{models.WORDS[60 + number]} lot"]
        records.append(
            {"query": query, "pos": [text], "neg": negatives, "pos_scores": [number], "neg_scores": [1, 2, -number]}
        )
    data = write(tmp_path / "rows.jsonl", records)
    rows, said = rows_trained_on(model, data, tmp_path / "rows", Recipe(select="last"))
    assert "a teacher's scores from 'pos_scores', 'neg_scores'" in said
    assert len(rows) > 30
    for row in rows:
        number = queries.index(row["query"])
        assert (row["negatives"], row["scores"]) == (records[number]["neg"][-1:], [number, -number])
    fine_tune(model, data, tmp_path / "out", Recipe(select="last"))
    assert "train/pairs/teacher" in json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[0])


def graded_records():
    """A pair's grade is how many of the query's words the passage has in translation."""
    generator = np.random.default_rng(0)
    records = []
    for query, text in PAIRS:
        first, *translated = text.split()
        grade = int(generator.integers(4))
        records.append(
            {
                "sentence1": query,
                "sentence2": " ".join([first, *translated[:grade], *["lot"] * (3 - grade)]),
                "score": grade,
            }
        )
    return records


@pytest.mark.parametrize("kind", ["dense", pytest.param("reranker", marks=pytest.mark.slow)])
def test_graded_pairs_are_scored_by_spearmans_correlation(model, teacher, tmp_path, kind):
    records = graded_records()
    output = tmp_path / "out"
    result = fine_tune(model if kind == "dense" else teacher, records, output, replace(QUICK, epochs=6))
    held_out = held_out_queries([(row["sentence1"], row["sentence2"]) for row in records])
    first, second, grades = zip(*(row.values() for row in records if row["sentence1"] in held_out))
    if kind == "dense":
        saved = SentenceTransformer(str(output))
        scores = saved.similarity_pairwise(saved.encode(first), saved.encode(second))
    else:
        scores = CrossEncoder(str(output)).predict(list(zip(first, second)))
    assert result.metric == "Spearman"
    assert fmean(result.after) == pytest.approx(spearmanr(scores, grades).statistic, abs=1e-3)
    assert result.change.mean > 0.2


def rerank(reranker, retriever):
    """Return each test query's nDCG@10 after reranking the retriever's first 20 passages."""
    passages = [text for _, text in PAIRS]
    ndcg = []
    for number in TESTED:
        query = PAIRS[number][0]
        found = retriever.similarity(retriever.encode([query]), retriever.encode(passages))[0].topk(20).indices.tolist()
        scores = reranker.predict([(query, passages[place]) for place in found], activation_fn=torch.nn.Identity())
        rank = (scores > scores[found.index(number)]).sum() if number in found else 20
        ndcg.append(1 / np.log2(rank + 2) if rank < 10 else 0)
    return ndcg


@pytest.mark.slow
def test_a_reranker_trains_on_mined_negatives_and_is_scored_on_reranking(
    two, zoo, model, saved_teacher, beir, tmp_path
):
    fine_tune(model, beir, tmp_path / "retriever", QUICK)
    recipe = Recipe(select="last", learning_rate=1e-3)

    def train(name):
        result = fine_tune(saved_teacher, beir, tmp_path / name, recipe, retriever=tmp_path / "retriever")
        return result, weights(CrossEncoder(str(tmp_path / name)))

    result, trained = train("one")
    start = CrossEncoder(saved_teacher)
    assert result.before == pytest.approx(rerank(start, model))
    assert result.after == pytest.approx(rerank(CrossEncoder(str(tmp_path / "one")), model))
    assert read_report(tmp_path / "one")["settings"]["steps_per_epoch"] > 260 * 2 / 32
    assert_same_training(two.run(lambda: train("two")[1]), (weights(start), trained), tolerance=0.05)
    with pytest.raises(ValueError, match="another `retriever`"):
        fine_tune(saved_teacher, beir, tmp_path / "one", recipe, retriever=zoo / "bert")


@pytest.mark.slow
def test_a_reranker_learns_nothing_from_mismatched_pairs(model, teacher, tmp_path):
    start = weights(teacher)
    assert fine_tune(teacher, mismatch(PAIRS), tmp_path / "out", QUICK, retriever=model).kept_start
    assert torch.equal(weights(CrossEncoder(str(tmp_path / "out"))), start)


@pytest.mark.parametrize("setting", [{"matryoshka": [8]}, {"query_prompt": "lit "}, {"mini_batch_size": 4}])
def test_a_setting_that_a_reranker_would_ignore_is_refused(teacher, tmp_path, setting):
    with pytest.raises(ValueError, match="does not apply to a reranker"):
        fine_tune(teacher, PAIRS, tmp_path / "out", Recipe(**setting))
