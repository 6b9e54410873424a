"""`fit` on a `Dataset` or an `IterableDataset`."""

import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from datasets import Dataset, DatasetDict, load_from_disk
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated.data.arrow import is_same_on_all_ranks, row_costs
from sentence_transformers.accelerated.data.dataset_loader import CheckedDataset
from sentence_transformers.accelerated.distributed.launcher import join_process_group, world_size
from sentence_transformers.accelerated.distributed.process_group import world_group
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ...support import models, reference
from ...support.models import examples, texts
from ...support.ranks import logged, rank
from ...support.reference import SGD, assert_same_training, batches, weights
from ...support.spy import all_rows, numbered, watch
from ...support.trainers import dataset_of
from ..step.test_upstream_losses import CASES, MNRL, TRIPLES

RAGGED = examples(14, lambda row: 2 + row % 4)
POOLS = {"query": texts(14, 1), "positive": texts(14, 2), "negatives": [texts(5, 10 + row) for row in range(14)]}


def fit(zoo, data, make_loss=MNRL, batch=6, kind="bert", **options):
    model = models.load(zoo, kind)
    loss = make_loss(model)
    model.fit([(data, loss)], batch_size=batch // world_size(), **SGD | options)
    return weights(model, loss)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", ["CoSENTLoss", "MarginMSELoss", "MatryoshkaLoss", "GISTEmbedLoss"])
@pytest.mark.quick_cases(4)
def test_a_data_set_gives_the_weights_of_one_process(ranks, zoo, name, streamed):
    make_loss, rows = CASES[name]
    data = dataset_of(rows[:14])
    options = {"shuffle": False}
    if streamed:
        data = data.to_iterable_dataset(2)
        options = {"max_steps": 3}
    model = models.load(zoo)
    expected = reference.train(model, make_loss(model), batches(rows[:14], 6))
    assert_same_training(ranks.run(lambda: fit(zoo, data, make_loss, **options)), expected)


def test_a_column_may_hold_a_list_of_negatives(ranks, zoo):
    data = Dataset.from_list([{"q": row.texts[0], "p": row.texts[1], "n": row.texts[2:]} for row in RAGGED])
    model = models.load(zoo)
    steps = [lambda rows=rows: reference.contrastive(model, rows, True, True) for rows in batches(RAGGED, 6)]
    results = ranks.run(lambda: fit(zoo, data, L.InBatchPlusHardNegativesLoss, shuffle=False))
    assert_same_training(results, reference.descend([model], steps))


def test_each_row_is_read_once_an_epoch_in_a_new_order_and_only_by_its_rank(two, zoo):
    def train():
        with mock.patch.object(CheckedDataset, "read", autospec=True, side_effect=CheckedDataset.read) as read:
            seen = watch(zoo, lambda: dataset_of(numbered(21)), batch_size=4, epochs=2)()
        return seen, [call.args[1] for call in read.call_args_list[2:]]  # two are the check before the run

    (first, read_first), (second, read_second) = two.run(train)
    assert (first, second) == (read_first, read_second)
    assert all_rows([first[:3], second[:3]]) == all_rows([first[3:], second[3:]]) == list(range(21))
    assert first[:3] != first[3:]


def noisy(rows):
    return rows | {"query": [f"{text} {random.choice(models.WORDS)}" for text in rows["query"]]}


@pytest.mark.parametrize("way", ["same", "other on a rank", "transform"])
@pytest.mark.quick_cases(1)
def test_shuffling_and_draws_depend_on_neither_the_ranks_nor_a_resume(two, zoo, tmp_path, way):
    def train(**options):
        torch.manual_seed(options.pop("seed", rank()))
        data = Dataset.from_dict(POOLS)
        if way == "other on a rank":
            data = data.skip(rank())
        elif way == "transform":
            data = data.with_transform(noisy)
        with logged() as messages:
            return fit(zoo, data, negatives_per_row=2, epochs=2, **options), messages

    expected = weights(models.load(zoo)), train()[0]
    results = two.run(lambda: train(checkpoint_path=tmp_path, checkpoint_save_steps=1))
    assert_same_training([found for found, _ in results], expected)
    assert any("hold different data" in message for message in results[0][1]) == (way == "other on a rank")
    for step in (3, 4):
        found, messages = train(resume_from_checkpoint=tmp_path / f"checkpoint-{step}", seed=7)
        assert_same_training([found], expected)
        assert messages == []


def test_a_resume_reads_no_earlier_row_and_notices_other_data(zoo, tmp_path):
    data = dataset_of(numbered(400))
    options = {"batch_size": 100, "shuffle": False}
    watch(zoo, lambda: data, checkpoint_path=tmp_path, checkpoint_save_steps=3, **options)()
    options["resume_from_checkpoint"] = tmp_path / "checkpoint-3"
    with mock.patch.object(CheckedDataset, "read", autospec=True, side_effect=CheckedDataset.read) as read:
        assert watch(zoo, lambda: data, **options)() == [list(range(300, 400))]
    assert sum(len(call.args[1]) for call in read.call_args_list) < 120
    with pytest.raises(ValueError, match="gives other rows than before"):
        watch(zoo, lambda: data.shuffle(seed=0), **options)()


def train_by_formula(**options):
    torch.manual_seed(0)
    model = models.by_formula()
    scores = iter([2.0, 1.0, 0.0] if "resume_from_checkpoint" in options else [3.0, 2.0, 1.0, 0.0])
    options |= {"evaluator": lambda *_, **__: next(scores), "evaluation_steps": 1, "early_stopping_patience": 2}
    model.fit([(dataset_of(TRIPLES), MNRL(model))], batch_size=4, query_prompt="bap ", **SGD, **options)
    return weights(model)


def test_a_stored_checkpoint_of_a_data_set_resumes(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[2] / "stored" / "checkpoint-2-dataset", tmp_path / "stored")
    with logged() as messages:
        found = train_by_formula(resume_from_checkpoint=stored)
    assert_same_training([found], (weights(models.by_formula()), train_by_formula()))
    assert [message for message in messages if "Stopping early after step 3" not in message] == []


@pytest.mark.parametrize("as_loader", [False, True])
def test_prompts_and_lengths_are_applied_as_upstream_does_and_saved(two, zoo, tmp_path, as_loader):
    def load():
        model = models.load(zoo)
        model[1].include_prompt = False
        model[0].query_length = 8
        model[0].document_length = 15
        return model

    def train():
        data = DataLoader(TRIPLES, 4) if as_loader else dataset_of(TRIPLES)
        model = load()
        options = {"query_prompt": "bap: ", "document_prompt": "dor kit: ", "output_path": tmp_path}
        model.fit([(data, MNRL(model))], batch_size=4, shuffle=False, **options, **SGD)
        return weights(model)

    def step(rows):
        roles = [{"prompt": "bap: ", "task": "query"}, *[{"prompt": "dor kit: ", "task": "document"}] * 2]
        columns = zip(*(row.texts for row in rows))
        return MNRL(model)([model.preprocess(list(each), **role) for each, role in zip(columns, roles)], None)

    model = load()
    expected = reference.descend([model], [lambda rows=rows: step(rows) for rows in batches(TRIPLES, 8)])
    assert_same_training(two.run(train), expected)
    saved = SentenceTransformer(str(tmp_path))
    long = texts(1, 0, 900)
    for encode, prompt, task in (
        (saved.encode_query, "bap: ", "query"),
        (saved.encode_document, "dor kit: ", "document"),
    ):
        vector = model(model.preprocess(long, prompt=prompt, task=task))["sentence_embedding"]
        torch.testing.assert_close(encode(long, convert_to_tensor=True), vector, atol=1e-4, rtol=0)


def test_mined_passages_get_the_document_prompt(model):
    loss = L.MinedTripletLoss(model, texts(9, 5), samples=3)
    with mock.patch.object(type(model), "preprocess", autospec=True, side_effect=type(model).preprocess) as spy:
        model.fit([(dataset_of(TRIPLES[:4]), loss)], document_prompt="dor: ", **SGD)
    mined = [call.kwargs.get("prompt") for call in spy.call_args_list if set(call.args[1]) <= set(texts(9, 5))]
    assert mined == ["dor: "] * 2


def changed(column, row, value):
    return Dataset.from_dict(POOLS | {column: [value if at == row else each for at, each in enumerate(POOLS[column])]})


BAD = {
    "Row 9 .* None in place of a text, in the column 'positive'": (changed("positive", 9, None), MNRL),
    "Row 4 .* None in place of a text, in the column 'query'": (
        changed("query", 9, None).select(range(13, 0, -1)),
        MNRL,
    ),
    "Row 7 .* None in place of a text, in the column 'negatives'": (changed("negatives", 7, ["bap", None]), MNRL),
    "Row 8 .* None in place of a text, in the column 'negatives'": (changed("negatives", 8, None), MNRL),
    "Row 3 .* has 1 negatives and row 0 has 5.*negatives_per_row=1": (changed("negatives", 3, ["bap"]), MNRL),
    "Row 0 .* 0 in place of a text, in the column 'number'": (Dataset.from_dict(POOLS | {"number": range(14)}), MNRL),
    "Row 0 .* has 1 text.* A column is missing": (Dataset.from_dict({"query": texts(4)}), MNRL),
    "Row 0 .* no label column, which CoSENTLoss needs": (dataset_of(TRIPLES, labelled=False), L.CoSENTLoss),
    "Row 1 .* None in place of numbers": (Dataset.from_dict({"a": "ab", "b": "cd", "score": [1, None]}), L.CoSENTLoss),
    "a list in the column 'negatives'": (Dataset.from_dict(POOLS).remove_columns("positive"), MNRL),
    "DatasetDict with .'train'": (DatasetDict(train=Dataset.from_dict(POOLS)), MNRL),
    "is empty": (Dataset.from_dict(POOLS).take(0), MNRL),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_row_is_named_on_every_rank_before_the_first_step(two, zoo, tmp_path, message):
    for error in two.errors(lambda: fit(zoo, *BAD[message], checkpoint_path=tmp_path, checkpoint_save_steps=1)):
        with pytest.raises((ValueError, TypeError), match=message):
            raise error
    assert list(tmp_path.iterdir()) == []


def test_a_bad_row_of_a_stream_leaves_the_checkpoints(two, zoo, tmp_path):
    def train():
        data = changed("query", 13, None).to_iterable_dataset()
        fit(zoo, data, max_steps=5, checkpoint_path=tmp_path, checkpoint_save_steps=1)

    assert all("Row 13 of objective 1 has None" in str(error) for error in two.errors(train))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-1", "checkpoint-2"]


def test_a_row_that_was_filtered_out_does_not_count(zoo):
    data = changed("query", 13, None).filter(lambda row: row["query"])
    kept = Dataset.from_dict(POOLS).take(13)
    assert torch.equal(fit(zoo, data.with_format("numpy"), shuffle=False), fit(zoo, kept, shuffle=False))


def test_costs_follow_the_rows_in_any_layout():
    data = Dataset.from_dict(POOLS).flatten_indices(writer_batch_size=3).select(range(2, 13)).shuffle(seed=0)
    expected = [sum(min(len(text), 40) for text in (row["query"], *row["negatives"])) for row in data]
    assert row_costs(data, ["query", "negatives"], 40).tolist() == expected


def test_ranks_tell_the_same_data_from_data_that_differs_in_one_text(two, tmp_path):
    rows = {"text": texts(2000)}
    other = {"text": [*rows["text"][:1001], "bap", *rows["text"][1002:]]}
    for name, content in (("0", rows), ("1", rows), ("other", other)):
        Dataset.from_dict(content).save_to_disk(tmp_path / name)

    def same(*names):
        join_process_group()
        return is_same_on_all_ranks([load_from_disk(tmp_path / names[rank()])], world_group())

    assert two.run(lambda: [same("0", "0"), same("0", "1"), same("0", "other")]) == [[True, True, False]] * 2


def test_validation_takes_a_data_set(zoo):
    def score(data):
        model = models.load(zoo)
        scores = []
        options = {"validation_objectives": [(data, MNRL(model))], "callback": lambda *given: scores.append(given[0])}
        model.fit([(DataLoader(TRIPLES, 8), MNRL(model))], batch_size=4, negatives_per_row=2, **options, **SGD)
        return scores

    rows = [InputExample(texts=[query, positive, *pool]) for query, positive, pool in zip(*POOLS.values())]
    assert score(Dataset.from_dict(POOLS)) == pytest.approx(score(DataLoader(rows, 4)))
