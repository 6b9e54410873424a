"""No evaluation query is trained on, in any role or form."""

from unittest import mock

import pytest
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune, job
from sentence_transformers.accelerated.finetuning.data.holding_out import hold_out_queries
from sentence_transformers.accelerated.finetuning.data.leaks import LeakFinder, RestatedPairFinder
from sentence_transformers.accelerated.readers.pairs.pair_reader import Pair
from sentence_transformers.accelerated.retrieval.retrieval_set import RetrievalSet

from ..support import models
from .helpers import NO_PROMPTS, ONE_STEP, PAIRS, PASSAGES, QUERIES, Stop, patch_training, write_beir_folder


def rows_trained_on(model, data, output, recipe=ONE_STEP, **options):
    """Return the rows with which a run would train, and what it has said until then."""
    said = []
    with patch_training(Stop) as train, pytest.raises(Stop):
        fine_tune(model, data, output, recipe, say=said.append, **options)
    _, _, _, lesson, _ = train.call_args.args
    return lesson.rows.to_list(), " ".join(said)


def held_out_queries(rows):
    pairs = [Pair(row[0], row[1], []) for row in rows]
    return hold_out_queries(lambda: pairs).queries


def test_every_query_is_either_tested_or_validated_or_trained_on(model, tmp_path):
    pairs = [(" ".join([*text.split()[:2], models.WORDS[0]]), text) for text in models.texts(80, seed=5)]
    with mock.patch.object(job, "DenseValidation", wraps=job.DenseValidation) as validation:
        rows, said = rows_trained_on(model, pairs, tmp_path, Recipe())
    trained = {row["query"] for row in rows}
    tested = set(held_out_queries(pairs))
    validated = {pair.query for pair in validation.call_args.args[0]}
    assert f"on {len(tested)} held-out queries" in said
    assert len(validated) > len(tested) > 5
    assert sorted([*trained, *tested, *validated]) == sorted({query for query, _ in pairs})


def test_a_validation_query_is_trained_on_in_no_role(model, tmp_path):
    data = [*PAIRS, *((text, query.upper()) for query, text in PAIRS)]
    with mock.patch.object(job, "DenseValidation", wraps=job.DenseValidation) as validation:
        rows, _ = rows_trained_on(model, data, tmp_path, Recipe(num_negatives=30, relative_margin=None), corpus=QUERIES)
    validated = {pair.query.lower() for pair in validation.call_args.args[0]}
    assert len(validated) > 5
    assert validated.isdisjoint(
        text.lower() for row in rows for text in (row["query"], row["positive"], *row["negatives"])
    )


@pytest.mark.parametrize(
    "recipe", [ONE_STEP, Recipe(num_negatives=30, relative_margin=None, select="last")], ids=["given", "mined"]
)
@pytest.mark.quick_cases(1)
def test_a_held_out_query_is_trained_on_in_no_role_and_no_form(model, tmp_path, recipe):
    with_query_as_negative = [(query, text, QUERIES[n - 1].title()) for n, (query, text) in enumerate(PAIRS)]
    reversed_pairs = [(text, query) for query, text in PAIRS]
    in_capitals = [(f" {query.upper()}", text) for query, text in PAIRS]
    data = with_query_as_negative + reversed_pairs + in_capitals
    held_out = {query.strip().lower() for query in held_out_queries(data)}

    rows, said = rows_trained_on(model, data, tmp_path, recipe, corpus=[f"{query}." for query in QUERIES])
    texts = {text for row in rows for text in (row["query"], row["positive"], *row["negatives"])}
    assert held_out.isdisjoint(text.strip(" .").lower() for text in texts)
    kept = [pair for pair in PAIRS if held_out.isdisjoint(pair)]
    assert len(rows) == 3 * len(kept)
    assert f"Training on {len(rows)} pairs." in said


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
@pytest.mark.quick_cases(2)
def test_a_held_out_pair_is_not_trained_on_with_words_added_or_cut(model, tmp_path, restate):
    pairs = [(f"ask {query}", f"tell {text}") for query, text in zip(models.WORDS[:30], models.WORDS[30:])]
    copies = [restate(*pair) for pair in pairs]
    held_out = held_out_queries(pairs + copies)
    expected = set()
    for pair, copy in zip(pairs, copies):
        if pair[0] not in held_out and copy[0] not in held_out:
            expected.update([pair, copy])
    rows, _ = rows_trained_on(model, pairs + copies, tmp_path)
    assert {(row["query"], row["positive"]) for row in rows} == expected


def test_a_pair_that_restates_only_one_side_is_trained_on():
    passage = "the cat sat on the mat"
    finder = RestatedPairFinder(RetrievalSet(["the cat"], [{"a": 1}], lambda: [("a", passage)]))
    assert finder.find("where is the cat?", passage) == {0}
    for pair in [("the mat", passage), ("the cat again", "a dog"), ("the category", passage)]:
        assert not finder.find(*pair)


def test_texts_that_the_model_cannot_tell_from_a_query(model):
    def find(model, query, texts, prompts=NO_PROMPTS):
        finder = LeakFinder(RetrievalSet([query], [{}], list), model, prompts)
        return list(finder.find_queries(texts))

    model.max_seq_length = 6
    query = "bap bar bas bat bep"
    same_start = "bap bar bas bat dip dot"
    other = "bap bar bas dip"
    assert find(model, query, [same_start, other]) == [same_start]
    assert find(model, query, [same_start, other], {"query": "", "document": "lot "}) == [same_start, other]
    assert find(model, "bap 東", ["bap 京", "bap"]) == ["bap 京"]  # both are unknown to it
    assert find(models.by_formula(), "bap bar", ["bar bap", "bar bar"]) == ["bar bap"]


def test_pairs_of_the_evaluation_are_left_out_and_counted(model, tmp_path):
    queries = {f"q{n}": query.upper() for n, query in enumerate(QUERIES)}
    folder = write_beir_folder(tmp_path / "beir", queries, dict(enumerate(PASSAGES)), {f"q{n}": n for n in range(10)})
    reversed_pair = (PASSAGES[0], QUERIES[0])
    rows, said = rows_trained_on(model, [*PAIRS, reversed_pair], tmp_path / "out", evaluation=folder)
    assert [row["query"] for row in rows] == QUERIES[10:]
    assert "Left out 11 pairs that have a query of `evaluation`" in said
    with pytest.raises(ValueError, match="No pair is left to train on"):
        fine_tune(model, PAIRS[:10], tmp_path / "none", ONE_STEP, evaluation=folder)


def test_pairs_that_are_too_few_to_mine_lose_their_repeats_and_their_false_negatives(model, tmp_path):
    tested = held_out_queries(PAIRS)
    query, answer = next(pair for pair in PAIRS if pair[0] not in tested)
    records = [{"query": each, "pos": [text], "neg": []} for each, text in PAIRS]
    records.append({"query": query, "pos": [answer], "neg": ["lit lit", "LOT lot"]})
    records.append({"query": query, "pos": ["lot lot"], "neg": [answer]})
    rows, said = rows_trained_on(model, records, tmp_path, Recipe(select="last"))
    assert "Mining nothing" in said
    assert [(row["positive"], row["negatives"]) for row in rows if row["query"] == query] == [
        (answer, ["lit lit"]),
        ("lot lot", []),
    ]
