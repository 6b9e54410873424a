"""`fit` trains on the texts that the model is given afterwards: with its prompts, once, and without ids."""

import copy

import pytest
from datasets import Dataset
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ...support import models
from ...support.reference import SGD, assert_same_training, batches, weights
from ...support.reference import train as plain_training
from ...support.trainers import dataset_of

ROWS = models.examples(8)
SAVED = {"query": "bap: ", "document": "dor: "}
MNRL = L.MultipleNegativesRankingLoss


def prompted(query, document, rows=ROWS):
    return [InputExample(texts=[query + row.texts[0], document + row.texts[1]], label=row.label) for row in rows]


CASES = {
    "saved": (ROWS, {}, prompted("bap: ", "dor: ")),
    "written in the data": (prompted("bap: ", "dor: "), {}, prompted("bap: ", "dor: ")),
    "written in some rows": (prompted("bap: ", "", ROWS[:3]) + ROWS[3:], {}, prompted("bap: ", "dor: ")),
    "the query's on both sides": (prompted("bap: ", "bap: "), {}, prompted("bap: ", "bap: ")),
    "given and written": (prompted("kit: ", ""), {"query_prompt": "kit: "}, prompted("kit: ", "dor: ")),
    "without its space": (prompted("bap:", ""), {}, prompted("bap:", "dor: ")),
    "another saved one": (prompted("lot ", "lot "), {}, prompted("lot ", "lot ")),
    "a template filled in": (
        prompted("", "kit: mar. nut: "),
        {"document_prompt": "kit: gap. nut: "},
        prompted("bap: ", "kit: mar. nut: "),
    ),
    "turned off": (ROWS, {"query_prompt": "", "document_prompt": ""}, ROWS),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("make_data", [dataset_of, lambda rows: DataLoader(rows, 2)], ids=["Dataset", "DataLoader"])
@pytest.mark.quick_cases(5)
def test_each_text_gets_one_prompt(two, zoo, model, name, make_data):
    rows, options, expected = CASES[name]

    def train():
        own = models.load(zoo)
        own.prompts.update(SAVED, clustering="lot ")
        own.fit([(make_data(rows), MNRL(own))], batch_size=2, shuffle=False, **SGD, **options)
        return weights(own)

    assert_same_training(two.run(train), plain_training(model, MNRL(model), batches(expected, 4)))


def test_the_default_prompt_counts_where_there_are_no_others(zoo, model):
    own = SentenceTransformer(str(zoo / "bert"), prompts={"sts": "kit: "}, default_prompt_name="sts")
    own.fit([(DataLoader(ROWS, 4), MNRL(own))], **SGD)
    assert_same_training([weights(own)], plain_training(model, MNRL(model), batches(prompted("kit: ", "kit: "), 4)))


def test_texts_without_roles_get_no_query_prompt(zoo, model):
    rows = models.examples(8, 1, lambda row: row % 2)
    own = SentenceTransformer(str(zoo / "bert"), prompts=SAVED)
    own.fit([(DataLoader(rows, 4), L.BatchAllTripletLoss(own))], **SGD)
    assert_same_training([weights(own)], plain_training(model, L.BatchAllTripletLoss(model), batches(rows, 4)))


def test_a_cross_encoder_trains_with_the_prompt_that_predict_applies(zoo, tmp_path):
    plain = models.cross_encoder(zoo, tmp_path)
    own = copy.deepcopy(plain)
    before = weights(plain)
    own.prompts = {"rank": "kit: "}
    own.default_prompt_name = "rank"
    assert own.predict([ROWS[0].texts]) == pytest.approx(plain.predict([prompted("kit: ", "")[0].texts]))
    own.fit(DataLoader(ROWS, 4), **SGD)
    plain.fit(DataLoader(prompted("kit: ", ""), 4), **SGD)
    assert_same_training([weights(own)], (before, weights(plain)))


def test_a_resume_with_other_saved_prompts_is_refused(zoo, tmp_path):
    def train(prompts):
        own = SentenceTransformer(str(zoo / "bert"), prompts=prompts)
        own.fit([(DataLoader(ROWS, 4), MNRL(own))], checkpoint_path=tmp_path, resume_from_checkpoint=True, **SGD)

    train(SAVED)
    with pytest.raises(ValueError, match="differs in its prompts"):
        train(SAVED | {"document": "kit: "})


UUID = "123e4567-e89b-12d3-a456-426614174000"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("id", "7"),
        ("_id", "a b"),
        ("QID", "q1"),
        ("docId", "D7"),
        ("neg_ids", ["1"]),
        ("key", UUID),
        ("Unnamed: 0", "0"),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_column_of_ids_is_refused(model, name, value, streamed):
    data = dataset_of(ROWS, labelled=False).add_column(name, [value] * len(ROWS))
    with pytest.raises(ValueError, match=rf"remove_columns\(\['{name}'\]\)"):
        model.fit([(data.to_iterable_dataset() if streamed else data, MNRL(model))], max_steps=1, **SGD)


@pytest.mark.parametrize("streamed", [False, True])
def test_texts_under_the_name_of_an_id_are_trained_on(zoo, model, streamed):
    rows = [InputExample(texts=[row.texts[0], f"bap dor {row.texts[1]}", "kit"]) for row in ROWS]
    rows[0].texts[1] = "bap dor"
    data = Dataset.from_list([dict(zip(["en", "id", "valid"], row.texts)) for row in rows])
    own = models.load(zoo)
    own.fit([(data.to_iterable_dataset() if streamed else data, MNRL(own))], shuffle=False, max_steps=1, **SGD)
    assert_same_training([weights(own)], plain_training(model, MNRL(model), [rows]))
