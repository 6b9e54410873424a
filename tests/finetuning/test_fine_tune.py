"""`st-accelerated train` reports true scores, and spares the user's files."""

import json
import shutil
import signal
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from datasets import Dataset
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune, retrieval
from sentence_transformers.accelerated.finetuning.leaks import EvaluationQueries
from sentence_transformers.accelerated.finetuning.restated import RestatedPairs
from sentence_transformers.accelerated.readers.pairs.inputs import Pair
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

from ..support import models
from ..support.corpora import write
from ..support.reference import assert_same_training, weights

QUERIES = [f"{word} {text}" for word, text in zip(models.WORDS, models.texts(40, seed=6, longest=4))]
PASSAGES = models.texts(40, seed=7)
PAIRS = list(zip(QUERIES, PASSAGES))
QUICK = Recipe(num_negatives=0, batch_size=64)
NO_PROMPTS = {"query": "", "document": ""}

pytestmark = pytest.mark.usefixtures("one_worker")


class Stop(Exception):
    pass


def rows_trained_on(model, data, output, recipe=QUICK, **options):
    said = []
    with mock.patch.object(Recipe, "fit", side_effect=Stop) as fit, pytest.raises(Stop):
        fine_tune(model, data, output, recipe, say=said.append, **options)
    return fit.call_args.args[1].to_list(), " ".join(said)


def beir_folder(folder, queries, passages, relevant):
    write(folder / "corpus.jsonl", [{"_id": name, "text": text} for name, text in passages.items()])
    write(folder / "queries.jsonl", [{"_id": name, "text": text} for name, text in queries.items()])
    write(folder / "qrels.tsv", [{"query-id": q, "corpus-id": p, "score": 1} for q, p in relevant.items()])
    return folder


def scores_of(task, model):
    with model.start_multi_process_pool(["cpu"]) as pool:
        return task.scores(model, pool)


@pytest.mark.parametrize("recipe", [QUICK, Recipe(num_negatives=30, relative_margin=None)], ids=["given", "mined"])
def test_a_held_out_query_is_trained_on_in_no_role_and_no_form(model, tmp_path, recipe):
    data = [(query, text, QUERIES[n - 1].title()) for n, (query, text) in enumerate(PAIRS)]
    data += [(text, query) for query, text in PAIRS] + [(f" {query.upper()}", text) for query, text in PAIRS]
    held_out = {query.strip().lower() for query in retrieval.held_out(lambda: (Pair(*r[:2], []) for r in data)).queries}
    rows, said = rows_trained_on(model, data, tmp_path, recipe, corpus=[f"{query}." for query in QUERIES])
    texts = {text for row in rows for text in (row["query"], row["positive"], *row["negatives"])}
    assert held_out.isdisjoint(text.strip(" .").lower() for text in texts)
    kept = [pair for pair in PAIRS if held_out.isdisjoint(pair)]
    assert len(rows) == 3 * len(kept) and f"Training on {3 * len(kept)} pairs." in said


@pytest.mark.parametrize(
    "restate",
    [
        lambda query, text: (f"{query} {query}", text),
        lambda query, text: (f"{query} please", f"Title {text}"),
        lambda query, text: (f"query: {text}", f"passage: {query}"),
        lambda query, text: (f"Find the answer to {text}", f"{query} please"),
    ],
    ids=["twice", "longer", "prefixed", "reversed"],
)
def test_a_held_out_pair_is_not_trained_on_with_words_added_or_cut(model, tmp_path, restate):
    pairs = [(f"ask {query}", f"tell {text}") for query, text in zip(models.WORDS[:30], models.WORDS[30:])]
    copies = [restate(*pair) for pair in pairs]
    held_out = retrieval.held_out(lambda: (Pair(*pair, []) for pair in pairs + copies)).queries
    rows, _ = rows_trained_on(model, pairs + copies, tmp_path)
    expected = [both for both in zip(pairs, copies) if both[0][0] not in held_out and both[1][0] not in held_out]
    assert {(row["query"], row["positive"]) for row in rows} == {pair for both in expected for pair in both}


def test_a_pair_that_restates_only_one_side_is_trained_on():
    passage = "the cat sat on the mat"
    restated = RestatedPairs(retrieval.Task(["the cat"], [{"a": 1}], lambda: [("a", passage)]))
    assert restated.find("where is the cat?", passage) == {0}
    for pair in [("the mat", passage), ("the cat again", "a dog"), ("the category", passage)]:
        assert not restated.find(*pair)


def test_texts_that_the_model_cannot_tell_from_a_query(model):
    def found(model, query, texts, prompts=NO_PROMPTS):
        return list(EvaluationQueries(retrieval.Task([query], [{}], list), model, prompts).find(texts))

    model.max_seq_length = 6
    query, cut, other = "bap bar bas bat bep", "bap bar bas bat dip dot", "bap bar bas dip"
    assert found(model, query, [cut, other]) == [cut]
    assert found(model, query, [cut, other], {"query": "", "document": "lot "}) == [cut, other]
    assert found(model, "bap 東", ["bap 京", "bap"]) == ["bap 京"]  # both are unknown to it
    assert found(models.by_formula(), "bap bar", ["bar bap", "bar bar"]) == ["bar bap"]


def test_pairs_of_the_evaluation_are_left_out_and_counted(model, tmp_path):
    queries = {f"q{n}": query.upper() for n, query in enumerate(QUERIES)}
    folder = beir_folder(tmp_path / "beir", queries, dict(enumerate(PASSAGES)), {f"q{n}": n for n in range(10)})
    rows, said = rows_trained_on(model, [*PAIRS, PAIRS[0][::-1]], tmp_path / "out", evaluation=folder)
    assert [row["query"] for row in rows] == QUERIES[10:] and "Left out 11 pairs that have a query of --eval" in said
    with pytest.raises(ValueError, match="No pair is left to train on"):
        fine_tune(model, PAIRS[:10], tmp_path / "none", QUICK, evaluation=folder)


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_the_score_is_by_the_models_own_similarity(model, similarity):
    names = [str(n) for n in range(40)]
    task = retrieval.Task(QUERIES, [{name: 1} for name in names], lambda: zip(names, PASSAGES))
    by_cosine = scores_of(task, model)
    model.similarity_fn_name = similarity
    evaluator = InformationRetrievalEvaluator(dict(zip(names, QUERIES)), dict(task.passages()), {n: {n} for n in names})
    scores = scores_of(task, model)
    assert sum(scores) / 40 == pytest.approx(evaluator(model)[f"{similarity}_ndcg@10"]) and scores != by_cosine


def test_a_passage_with_the_querys_id_does_not_compete(model, tmp_path):
    text = " ".join(models.WORDS[:20])
    passages = {"a": text, "b": f"{text} lot", "c": "nut"}
    for own_id, relevant, expected in [("a", "b", 1.0), ("q", "b", 0.6309), ("a", "a", 1.0)]:
        task = retrieval.beir(beir_folder(tmp_path, {own_id: text}, passages, {own_id: relevant}))
        assert scores_of(task, model) == pytest.approx([expected], abs=1e-4)


@pytest.mark.parametrize("line", ["q\tb\t2\n", "q\t0\tb\t2\n"])
def test_qrels_need_no_header(tmp_path, line):
    beir_folder(tmp_path, {"q": "bap"}, {"b": "lot"}, {"q": "b"})
    (tmp_path / "qrels.tsv").write_text(line)
    assert retrieval.beir(tmp_path).gains == [{"b": 2}]


@pytest.mark.parametrize("similarity", ["dot", "euclidean"])
def test_a_model_trains_on_its_own_similarity(ranks, zoo, similarity):
    columns = {"query": QUERIES[:5], "positive": PASSAGES[:5], "negative": PASSAGES[5:10]}

    def load():
        model = models.load(zoo)
        model.similarity_fn_name = similarity
        return model

    def train():
        with mock.patch.object(SentenceTransformer, "fit") as fit:
            Recipe(symmetric=False).fit(model := load(), Dataset.from_dict(columns), False, Accelerator())
        options = {"optimizer_class": torch.optim.SGD, "optimizer_params": {"lr": 0.1}, "scheduler": "constantlr"}
        model.fit(fit.call_args.args[0], weight_decay=0, max_grad_norm=0, show_progress_bar=False, **options)
        return weights(model)

    model = load()
    before = weights(model)
    queries, positives, negatives = (model(model.preprocess(each))["sentence_embedding"] for each in columns.values())
    scores = model.similarity(queries, torch.cat([positives, negatives]))
    scores = scores if similarity == "dot" else -scores.square() / 2
    logits = 20 * scores / (queries.norm(dim=1).mean() * positives.norm(dim=1).mean()).detach()
    own = torch.stack([logits.diagonal(), logits.diagonal(5)], dim=1)
    (F.cross_entropy(logits, torch.arange(5)) + F.cross_entropy(own, torch.zeros(5, dtype=torch.long))).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_same_training(ranks.run(train), (before, weights(model)))


def test_a_similarity_method_that_the_loss_cannot_train_is_refused(model, tmp_path):
    model.__class__ = type("Own", (SentenceTransformer,), {"similarity": lambda self, a, b: -torch.cdist(a, b, p=3)})
    with pytest.raises(ValueError, match="`similarity` method of its own"):
        fine_tune(model, PAIRS, tmp_path, QUICK)


def test_the_passage_prompt_is_used_once_and_saved_as_the_document_prompt(zoo, tmp_path):
    queries = {f"q{n}": query for n, query in enumerate(QUERIES[:9])}
    beir = beir_folder(tmp_path / "beir", queries, dict(enumerate(PASSAGES)), {f"q{n}": n for n in range(9)})
    prompted = [(f"lit {query}", f"lot {text}") for query, text in PAIRS]

    def train(output, pairs=PAIRS, **prompts):
        model = models.load(zoo)
        model.prompts |= prompts
        return fine_tune(model, pairs, tmp_path / output, Recipe(batch_size=64), evaluation=beir), weights(model)

    (outcome, found), (expected, wanted) = (
        train("a", query="lit ", passage="lot "),
        train("b", prompted, query="lit ", document="lot "),
    )
    assert outcome == expected and torch.equal(found, wanted)
    assert SentenceTransformer(str(tmp_path / "a")).prompts["document"] == "lot "
    with pytest.raises(ValueError, match="another document prompt"):
        train("a", query="lit ", passage="nut ")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_checkpoint_in_half_precision_trains_and_resumes_as_its_weights_in_fp32(model, tmp_path, dtype):
    model.to(dtype).save(name := str(tmp_path / "half"))
    recipe, start = Recipe(batch_size=3), weights(model.float())
    expected = fine_tune(model, PAIRS, tmp_path / "full", recipe)
    with mock.patch.object(retrieval.Task, "scores", side_effect=[expected.before, Stop]), pytest.raises(Stop):
        fine_tune(name, PAIRS, tmp_path / "out", recipe)
    shutil.rmtree(tmp_path / "out/.work/checkpoints/checkpoint-12")
    assert fine_tune(name, PAIRS, tmp_path / "out", recipe) == expected
    assert {each.dtype for each in load_file(tmp_path / "out/model.safetensors").values()} == {torch.float32}
    assert_same_training([weights(SentenceTransformer(str(tmp_path / "out")))], (start, weights(model)), tolerance=0)


def test_overwrite_replaces_a_model_with_another_pooling_and_only_its_files(zoo, tmp_path):
    def load(*more, pooling="mean"):
        return SentenceTransformer(modules=[models.load(zoo)[0], modules.Pooling(models.WIDTH, pooling), *more])

    def fit_and_take_notes(*arguments, **options):
        fit(*arguments, **options)
        for path in notes:
            path.parent.mkdir(exist_ok=True)
            path.write_text("mine")

    names = ["NOTES.txt", "README.md", "model.safetensors.bak", "1_Pooling/why.txt", ".work/checkpoints/log.txt"]
    notes, fit, said = [tmp_path / name for name in names], Recipe.fit, []
    with mock.patch.object(Recipe, "fit", fit_and_take_notes):
        fine_tune(load(modules.Dense(models.WIDTH, 8)), PAIRS, tmp_path, QUICK, say=said.append)
    assert "README.md is not from this run" in said[-1]
    first = fine_tune(load(), PAIRS, tmp_path, QUICK, overwrite=True)
    assert not (tmp_path / "2_Dense").exists()
    with pytest.raises(ValueError, match="another model"):
        fine_tune(load(pooling="cls"), PAIRS, tmp_path, QUICK)
    assert fine_tune(load(pooling="cls"), PAIRS, tmp_path, QUICK, overwrite=True).before != first.before
    assert json.loads((tmp_path / "1_Pooling/config.json").read_text())["pooling_mode"] == "cls"
    assert [path.read_text() for path in notes] == ["mine"] * len(notes)


def test_a_run_that_cannot_resume_names_the_way_out(zoo, tmp_path):
    with mock.patch.object(retrieval.Task, "scores", side_effect=[[0.0], Stop]), pytest.raises(Stop):
        fine_tune(models.load(zoo), PAIRS, tmp_path, QUICK)
    other_rows = mock.patch.object(
        Dataset, "select_columns", return_value=Dataset.from_list([{"a": "bap", "b": "lot"}])
    )
    with other_rows, pytest.raises(ValueError, match=r"Cannot resume.*Delete .*checkpoints") as error:
        fine_tune(models.load(zoo), PAIRS, tmp_path, QUICK)
    assert "checkpoint_path" not in str(error.value)


def test_a_signal_is_answered_in_the_commands_words(model, tmp_path, caplog):
    def interrupt(module, *_):
        if module.training:
            signal.raise_signal(signal.SIGTERM)

    def fit_until_signal(*arguments, **options):
        with model[1].register_forward_hook(interrupt):
            fit(*arguments, **options)

    fit = Recipe.fit
    with mock.patch.object(Recipe, "fit", fit_until_signal), pytest.raises(SystemExit):
        fine_tune(model, PAIRS, tmp_path, Recipe(num_negatives=0, batch_size=8))
    assert "Stopped after step 1. Run the same command to resume." in caplog.messages


def test_no_input_may_be_in_the_output_and_the_output_is_no_input(zoo, model, tmp_path):
    data = write(tmp_path / "data/pairs.csv", [{"query": q, "positive": p} for q, p in PAIRS]).parent
    output = data / "model"
    assert fine_tune(model, data, output, QUICK) == fine_tune(zoo / "bert", data, output, QUICK)
    shutil.copy(data / "pairs.csv", output)
    (link := tmp_path / "link").symlink_to(output)
    shutil.copytree(output, linked := tmp_path / "linked", copy_function=lambda a, b: type(link)(b).symlink_to(a))
    saved = (output / "model.safetensors").read_bytes()
    given = [(each, PAIRS) for each in (link, linked, SentenceTransformer(str(link)))]
    given += [(zoo / "bert", each) for each in (f"{link}/*.csv", f"file://{output}/../model/pairs.csv")]
    for start, pairs in given:
        with pytest.raises(ValueError, match=r"is (in )?the output"):
            fine_tune(start, pairs, output, QUICK, overwrite=True)
    assert (output / "model.safetensors").read_bytes() == saved


def test_other_kinds_of_model_and_bad_flags_are_refused(command, zoo, teacher, tmp_path):
    teacher.save(cross := str(tmp_path / "cross"))
    data = write(tmp_path / "pairs.csv", [{"query": q, "positive": p} for q, p in PAIRS])
    for name in ("mine", "train"):
        assert "is a cross-encoder" in command(name, cross, data, tmp_path / name)[0]
        assert (
            "needs a cross-encoder" in command(name, zoo / "bert", data, tmp_path / name, "--teacher", zoo / "bert")[0]
        )
        assert "error: --num-negatives must" in command(name, cross, data, tmp_path / name, "--num-negatives", -1)[0]
        assert not (tmp_path / name).exists()
