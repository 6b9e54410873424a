"""`false_negative_margin` and `teacher_weight`, against a reference that takes one text at a time."""

import copy
import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from sentence_transformers import InputExample
from sentence_transformers.accelerated.data.rows import Row, sample_row_negatives
from sentence_transformers.accelerated.data.teacher_scores import TeacherScores
from sentence_transformers.accelerated.losses import chunked_ce
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ..support import models, reference, trainers
from ..support.models import WIDTH, examples
from ..support.reference import SGD, assert_same_training, batches, weights

IN_BATCH = L.GatheredInBatchNegativesLoss
HARD = L.HardNegativesLoss
BOTH = L.InBatchPlusHardNegativesLoss
TEACHER = {"teacher_weight": 0.7, "teacher_temperature": 2.0}
ALL = {"false_negative_margin": 0.01, "include_hard_negatives": True, "symmetric": True, **TEACHER}
CASES = {
    "in-batch": (IN_BATCH, {"false_negative_margin": -0.01}),
    "hard": (HARD, {"false_negative_margin": 0.0}),
    "teacher": (HARD, TEACHER),
    "all": (BOTH, ALL),
    "cached": (BOTH, ALL | {"mini_batch_size": 2}),
}


def scored_rows(count):
    rows = examples(count, columns=lambda row: [3, 2, 5, 4, 2][row % 5])
    draws = random.Random(0)
    rows[2].texts[0] = rows[5].texts[0] = rows[0].texts[0]  # one query with three positives
    rows[0].texts[2] = rows[4].texts[1] = rows[5].texts[1]  # one of which is its negative, and another's positive
    return [InputExample(texts=row.texts, label=[draws.gauss(0, 3) for _ in row.texts[1:]]) for row in rows]


ROWS = scored_rows(13)


def dataset_of(rows):
    records = ((row.texts[0], row.texts[1], row.texts[2:], row.label) for row in rows)
    return Dataset.from_list([dict(zip(("query", "positive", "negatives", "scores"), each)) for each in records])


def expected(model, rows, kind, options, width=None, shares=None):
    texts = {text for row in rows for text in row.texts}
    vector = {t: F.normalize(model(model.preprocess([t]))["sentence_embedding"][0, :width], dim=0) for t in texts}
    pairs = {tuple(row.texts[:2]) for row in rows}
    margin = options.get("false_negative_margin")
    masked = seen = 0

    def entropy(anchor, right, wrong, count, is_passage=False):
        nonlocal masked, seen
        limit = math.inf if margin is None else vector[anchor] @ vector[right] + margin
        kept = [text for text in wrong if vector[anchor] @ vector[text] <= limit]
        if margin is not None:
            kept = [text for text in kept if ((text, anchor) if is_passage else (anchor, text)) not in pairs]
        masked = masked + len(wrong) - len(kept)
        seen = seen + count
        return -(torch.stack([vector[anchor] @ vector[text] for text in [right, *kept]]) / 0.05).log_softmax(0)[0]

    total = 0
    for row in rows:
        query, positive, *negatives = row.texts
        if kind is not HARD:
            if "include_hard_negatives" in options:
                pool = [text for each in rows for text in each.texts[1:]]
            else:
                pool = [each.texts[1] for each in rows]
            value = entropy(query, positive, [text for text in pool if text != positive], len(pool) - 1)
            if "symmetric" in options:
                queries = [each.texts[0] for each in rows if each.texts[0] != query and each.texts[1] != positive]
                value = (value + entropy(positive, query, queries, len(rows) - 1, is_passage=True)) / 2
            total = total + value
        if kind is not IN_BATCH:
            total = total + entropy(query, positive, negatives, len(negatives))
        if "teacher_weight" in options:
            own = (torch.stack([vector[query] @ vector[text] for text in row.texts[1:]]) / 0.05).log_softmax(0)
            teachers = (torch.tensor(row.label) / options["teacher_temperature"]).softmax(0)
            total = total + options["teacher_weight"] * F.kl_div(own, teachers, reduction="sum")
    if shares is not None:
        shares.append(masked / max(1, seen))
    return total / len(rows)


def descended(zoo, name, widths=(None,), rows=ROWS, shares=None):
    model = models.load(zoo)

    def step(batch):
        return lambda: sum(expected(model, batch, *CASES[name], width, shares) for width in widths)

    return reference.descend([model], list(map(step, batches(rows, 6))))


def loss_of(model, name, widths=None):
    loss = CASES[name][0](model, **CASES[name][1])
    return L.MatryoshkaLoss(model, loss, widths) if widths else loss


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_cases(3)
def test_fit_equals_the_reference_and_logs_the_masked_share(ranks, zoo, tmp_path, name):
    def train():
        model = models.load(zoo)
        size = 6 // ranks.size
        data = dataset_of(ROWS) if name in ("all", "hard") else DataLoader(ROWS, size)
        options = {"batch_size": size, "shuffle": False, "logging_steps": 1, "output_path": tmp_path}
        model.fit([(data, loss_of(model, name))], **options, **SGD)
        return weights(model)

    shares = []
    assert_same_training(ranks.run(train), descended(zoo, name, shares=shares))
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    logged = [line.get("train/objective_1/masked_share") for line in lines]
    assert logged == ([None] * 3 if name == "teacher" else pytest.approx(shares))
    assert name == "teacher" or 0 < logged[0] < 1


@pytest.mark.parametrize("widths", [None, [WIDTH, 8]])
@pytest.mark.parametrize("name", ["all", "cached"])
@pytest.mark.quick_cases(2)
def test_the_trainer_takes_lists_of_any_length(ranks, zoo, name, widths):
    def build():
        model = models.load(zoo)
        return {"model": model, "train_dataset": dataset_of(ROWS), "loss": loss_of(model, name, widths)}

    def in_order(dataset, batch_size, **_):
        return torch.utils.data.BatchSampler(range(len(dataset)), batch_size, drop_last=False)

    results = ranks.run(lambda: trainers.run(build, batch=6, batch_sampler=in_order, logging_steps=1))
    shares = []
    before_and_after = descended(zoo, name, widths or (None,), shares=shares)
    assert_same_training([after for _, after, _ in results], before_and_after)
    means = [sum(step) / len(step) for step in batches(shares, len(widths or [0]))]
    assert [line["masked_share"] for line in results[0][2] if "loss" in line] == pytest.approx(means)


@pytest.mark.parametrize("stream", [False, True])
def test_the_trainers_own_batches_of_lists_do_not_depend_on_the_ranks(one, two, zoo, stream):
    def build():
        model = models.load(zoo)
        data = dataset_of(ROWS)
        data = data.to_iterable_dataset() if stream else {"a": data}
        return {"model": model, "train_dataset": data, "eval_dataset": dataset_of(ROWS), "loss": loss_of(model, "all")}

    def train():
        return trainers.run(build, batch=6, max_steps=3, eval_strategy="epoch", prompts={"negatives": "bap "})

    ((before, after, _),) = one.run(train)
    assert_same_training([found for _, found, _ in two.run(train)], (before, after))


def test_a_list_of_negatives_equals_columns_for_upstreams_losses(two, zoo):
    rows = examples(11, 4)
    prompts = {"negatives": "bap ", "text2": "bap ", "text3": "bap "}

    def build(data):
        model = models.load(zoo)
        return {"model": model, "train_dataset": data, "loss": L.MultipleNegativesRankingLoss(model)}

    columns = trainers.dataset_of(rows, labelled=False)
    lists = dataset_of(rows)
    stock = trainers.run(lambda: build(columns), trainers.st.SentenceTransformerTrainer, prompts=prompts)
    results = two.run(lambda: trainers.run(lambda: build(lists), prompts=prompts))
    assert_same_training([after for _, after, _ in results], stock[:2])
    with pytest.raises(ValueError, match="Row 1 of the data set has 0 negatives and row 2 has 3"):
        trainers.run(lambda: build(dataset_of(ROWS)))


@pytest.mark.slow
def test_matryoshka_does_not_take_scores_for_vectors(two, zoo):
    rows = [InputExample(texts=row.texts, label=list(range(WIDTH))) for row in examples(6, WIDTH + 1)]

    def train():
        model = models.load(zoo)
        model.fit([(DataLoader(rows, 3), loss_of(model, "all", [WIDTH, 8]))], **SGD)
        return weights(model)

    def build():
        model = models.load(zoo)
        return {"model": model, "train_dataset": trainers.dataset_of(rows), "loss": loss_of(model, "all", [WIDTH, 8])}

    for way in (train, lambda: trainers.run(build, batch=6)[1]):
        assert_same_training(two.run(way), descended(zoo, "all", (WIDTH, 8), rows))


def test_chunks_of_logits_change_nothing(model, monkeypatch):
    monkeypatch.setattr(chunked_ce, "FEWEST_ROWS", 2)
    monkeypatch.setattr(chunked_ce, "CHUNK_LOGITS", 1)
    loss = loss_of(model, "all")
    value = loss(*model.smart_batching_collate(ROWS))
    shares = []
    assert value.item() == pytest.approx(expected(model, ROWS, BOTH, ALL, shares=shares).item(), abs=1e-4)
    assert loss.take_figures()["masked_share"].item() == pytest.approx(shares[0])


def test_drawn_negatives_keep_their_scores():
    draws = random.Random(0)
    for _ in range(200):
        texts = ["query", *(str(draws.randrange(8)) for _ in range(draws.randint(1, 9)))]
        drawn = sample_row_negatives(
            Row(tuple(texts), TeacherScores(map(float, texts[1:]))), draws.randint(1, 5), draws
        )
        assert list(drawn.label) == list(map(float, drawn.texts[1:])) and drawn.texts[:2] == tuple(texts[:2])


@pytest.mark.parametrize("as_dataset", [False, True])
def test_fit_draws_scores_with_their_texts(two, zoo, as_dataset):
    # Drawing all of a row's negatives shuffles them, which changes nothing if the scores follow.
    def train():
        model = models.load(zoo)
        data = dataset_of(ROWS) if as_dataset else DataLoader(ROWS, 3)
        model.fit([(data, loss_of(model, "teacher"))], negatives_per_row=3, batch_size=3, shuffle=False, **SGD)
        return weights(model)

    assert_same_training(two.run(train), descended(zoo, "teacher"))


@pytest.mark.parametrize("kind", [BOTH, L.MultipleNegativesRankingLoss])
def test_scores_are_ignored_without_a_teacher_weight(zoo, kind):
    rows = dataset_of([row for row in ROWS if len(row.texts) > 2])
    found = []
    for data in (rows, rows.remove_columns("scores")):
        torch.manual_seed(0)
        model = models.load(zoo)
        model.fit([(data, kind(model))], negatives_per_row=1, **SGD)
        found.append(weights(model))
    assert torch.equal(*found) and not torch.equal(found[0], weights(models.load(zoo)))


@pytest.mark.parametrize(("label", "cause"), [([1.0], "has 1 scores"), ([1.0, math.nan, 2.0], "NaN"), (None, "None")])
@pytest.mark.parametrize("way", ["loader", "dataset", "stream", "trainer"])
@pytest.mark.quick_cases(4)
def test_a_bad_label_is_named_with_its_row_on_every_rank(two, zoo, way, label, cause):
    rows = copy.deepcopy(ROWS)
    rows[8].label = label

    def train():
        model = models.load(zoo)
        data = dataset_of(rows)
        if way == "loader":
            data = DataLoader(rows, 3)
        elif way == "stream":
            data = data.to_iterable_dataset()
        with pytest.raises(ValueError, match=f"Row 8 .*{cause}"):
            if way == "trainer":
                trainers.run(lambda: {"model": model, "train_dataset": data, "loss": loss_of(model, "all")})
            model.fit([(data, loss_of(model, "all"))], max_steps=3, batch_size=3, **SGD)

    two.run(train)


def test_the_loss_itself_refuses_bad_scores(model):
    features, labels = model.smart_batching_collate(ROWS[:5])
    for bad in (math.nan, math.inf, -math.inf):
        with pytest.raises(ValueError, match="Row 3 of the batch"):
            loss_of(model, "teacher")(features, labels.index_put((torch.tensor(3), torch.tensor(2)), torch.tensor(bad)))
    with pytest.raises(ValueError, match="no labels"):
        loss_of(model, "teacher")(features, None)


@pytest.mark.parametrize(
    "option", [{"false_negative_margin": math.nan}, {"teacher_weight": -1}, {"teacher_temperature": 0}]
)
def test_bad_options_are_refused(model, option):
    for kind in (HARD, BOTH):
        with pytest.raises(ValueError, match=next(iter(option))):
            kind(model, **option)


def test_a_negative_that_the_teacher_rates_highly_counts_only_in_the_divergence(model):
    query, positive, close, far = models.texts(4)

    def compute_parts(texts, scores, **options):
        loss = L.HardNegativesLoss(model, teacher_weight=1.0, **options)
        loss(*model.smart_batching_collate([InputExample(texts=[query, positive, *texts], label=scores)]))
        return {name: part.item() for name, part in loss.parts.items()}

    masked = compute_parts([close, far], [5.0, 4.5, 1.0], teacher_margin=1)
    unmasked = compute_parts([close, far], [5.0, 4.5, 1.0])
    assert masked["hard"] == pytest.approx(compute_parts([far], [5.0, 1.0])["hard"], rel=1e-4)
    assert masked["hard"] < unmasked["hard"]
    assert masked["teacher"] == unmasked["teacher"]
