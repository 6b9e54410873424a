"""Many data sets in one run: sampling, prompts, pools of negatives, and learning rates."""

from collections import Counter

import pytest
import torch
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.accelerated.digests import item_id
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ...support import models, reference
from ...support.models import examples
from ...support.reference import LR, SGD, assert_same_training, batches, contrastive, weights
from ...support.spy import Spy, all_rows, numbered, watch
from ..checkpoint.test_checkpoints import run
from .test_fit import accelerator

SIZES = {"big/a": 41, "big/b": 20, "small": 5}


def sampled(zoo, size, sizes=SIZES, accumulation=1, **options):
    """The batches that a rank saw, in order. A row's thousands are its objective's number."""
    torch.manual_seed(0)
    model = models.load(zoo)
    spy = Spy(model)
    objectives = {
        name: (DataLoader(numbered(count, 1000 * number), size, shuffle=True), spy)
        for number, (name, count) in enumerate(sizes.items())
    }
    with accelerator(gradient_accumulation_steps=accumulation) as made:
        model.fit(objectives, accelerator=made, **{**SGD, **options})
    return spy.seen


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.quick_cases(2)
def test_a_proportional_epoch_uses_every_row_once(ranks, zoo, accumulation):
    seen = ranks.run(lambda: sampled(zoo, 2, accumulation=accumulation, objective_sampling="proportional", epochs=2))
    every = [1000 * number + row for number, count in enumerate(SIZES.values()) for row in range(count)]
    assert all_rows(seen) == sorted(every * 2)
    assert all(len({row // 1000 for row in batch}) == 1 for batch in seen[0])


def test_dozens_of_objectives_are_drawn_alike_on_any_number_of_ranks(two, zoo):
    sizes = {f"set/{number}": 4 * (1 + number % 3) for number in range(30)}
    first, second = two.run(lambda: sampled(zoo, 2, sizes, objective_sampling="proportional"))
    alone = sampled(zoo, 4, sizes, objective_sampling="proportional")
    assert [sorted(a + b) for a, b in zip(first, second)] == list(map(sorted, alone))
    order = [batch[0] // 1000 for batch in alone]
    assert order != sorted(order)


def test_weights_set_the_odds(zoo):
    odds = {"big": 1, "small": 8}
    counts = Counter(batch[0] // 1000 for batch in sampled(zoo, 1, objective_weights=odds, max_steps=200))
    assert counts.total() == 200
    assert counts[2] == pytest.approx(160, abs=20)


@pytest.mark.parametrize(("options", "steps"), [({"epochs": 1.5}, 8), ({"epochs": 0.2}, 1), ({"max_steps": 12}, 12)])
def test_the_length_of_a_run(zoo, options, steps):
    assert len(watch(zoo, lambda: DataLoader(numbered(10), 2), **options)()) == steps


def recipe(model, size):
    return {
        "retrieval/a": (
            DataLoader(examples(22, 7), size, shuffle=True),
            L.InBatchPlusHardNegativesLoss(model, 0.05, 3),
        ),
        "classes": (DataLoader(examples(9, 6, seed=1), size, shuffle=True), L.HardNegativesLoss(model)),
        "mined": (DataLoader(examples(13, seed=2), size), L.MinedTripletLoss(model, models.texts(40), samples=5)),
    }


@pytest.mark.parametrize(
    "sampling",
    [{"objective_sampling": "proportional"}, {"objective_weights": {"retrieval": 2, "classes": 1, "mined": 2}}],
    ids=["proportional", "weights"],
)
@pytest.mark.quick_cases(1)
def test_the_whole_recipe_resumes_bit_for_bit(two, zoo, tmp_path, sampling):
    options = {**sampling, "prompts": {"retrieval": "bap: "}, "negatives_per_row": 2, "min_lr": 2e-4}
    whole, _ = two.run(run(zoo, recipe, checkpoint_path=tmp_path, checkpoint_save_steps=5, **options))
    for step in (5, 15):
        resumed, _ = two.run(run(zoo, recipe, resume_from_checkpoint=tmp_path / f"checkpoint-{step}", **options))
        assert torch.equal(resumed, whole)


def test_the_whole_recipe_does_not_depend_on_the_ranks(two, zoo):
    def train(size):
        torch.manual_seed(0)
        model = models.load(zoo)
        model.fit(recipe(model, size), objective_sampling="proportional", negatives_per_row=2, epochs=2, **SGD)
        return weights(model)

    assert_same_training(two.run(lambda: train(2)), (weights(models.load(zoo)), train(4)))


def test_a_prompt_goes_on_queries_only_and_is_saved(two, zoo, tmp_path):
    rows = examples(8, 3)
    prompt = "bap dap: "

    def train():
        model = models.load(zoo)
        objectives = {"qa/x": (DataLoader(rows, 2), L.InBatchPlusHardNegativesLoss(model))}
        model.fit(objectives, prompts={"qa": prompt}, output_path=tmp_path, **SGD)
        return weights(model)

    model = models.load(zoo)
    prompted = [InputExample(texts=[prompt + row.texts[0], *row.texts[1:]]) for row in rows]
    steps = [lambda rows=rows: contrastive(model, rows, True, True) for rows in batches(prompted, 4)]
    assert_same_training(two.run(train), reference.descend([model], steps))
    assert SentenceTransformer(str(tmp_path)).prompts["qa/x"] == prompt


def test_negatives_are_drawn_afresh_and_are_never_the_positive(model):
    query, positive, *pool = models.texts(26)
    drawn = []
    loss = L.HardNegativesLoss(model)
    loss.register_forward_pre_hook(lambda _, call: drawn.append([int(each.text_ids) for each in call[0]]))
    loader = DataLoader([InputExample(texts=[query, positive, positive, *pool, pool[0]])])
    model.fit([(loader, loss)], negatives_per_row=7, epochs=30, **SGD)
    assert all(row[:2] == [item_id(query), item_id(positive)] and len(set(row)) == len(row) == 9 for row in drawn)
    assert len({frozenset(row) for row in drawn}) == 30
    assert {text for row in drawn for text in row[2:]} == set(map(item_id, pool))


@pytest.mark.parametrize(("kind", "label"), [(L.MarginMSELoss, 0.5), (Spy, [0.1, 0.2])])
def test_negatives_are_not_parted_from_their_scores(model, kind, label):
    with pytest.raises(ValueError, match="negatives_per_row"):
        model.fit([(DataLoader(examples(4, 4, lambda _: label)), kind(model))], negatives_per_row=2, **SGD)


def test_min_lr_is_a_floor_after_the_warm_up_only(model):
    rates = []

    class Noting(torch.optim.SGD):
        def step(self):
            rates.append(self.param_groups[0]["lr"] / LR)

    options = {"optimizer_class": Noting, "scheduler": "warmuplinear", "warmup_steps": 4, "min_lr": 0.6 * LR}
    model.fit([(DataLoader(numbered(8)), Spy(model))], **{**SGD, **options})
    assert rates == pytest.approx([0, 0.25, 0.5, 0.75, 1, 0.75, 0.6, 0.6])


def test_rates_and_freezing_by_pattern(two, zoo):
    rows = examples(4)

    def train():
        model = models.load(zoo)
        rates = {"layer.1.*.LayerNorm": 0, "layer.1.": 3 * LR, "embeddings": 0}
        model.fit([(DataLoader(rows, 2), L.CosineSimilarityLoss(model))], learning_rates=rates, **SGD)
        assert all(parameter.requires_grad for parameter in model.parameters())
        return weights(model)

    def factor(name):
        if "embeddings" in name:
            return 0
        if "layer.1." in name:
            return 0 if "LayerNorm" in name else 3
        return 1

    model = models.load(zoo)
    before, after = reference.train(model, L.CosineSimilarityLoss(model), [rows])
    factors = torch.cat([torch.full((p.numel(),), factor(name)) for name, p in model.named_parameters()])
    results = two.run(train)
    assert_same_training(results, (before, before + factors * (after - before)))
    assert torch.equal(results[0][factors == 0], before[factors == 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective_sampling": "random"}, "objective_sampling"),
        ({"objective_weights": {"a": 1}}, "lacks"),
        ({"objective_weights": {"a": 1, "b": -1}}, "above 0"),
        ({"prompts": {"c": "x"}}, "objectives are"),
        ({"negatives_per_row": -1}, "negatives_per_row"),
        ({"min_lr": 1}, "above the learning rate"),
        ({"max_steps": 0}, "max_steps"),
        ({"learning_rates": {"nowhere": 0.1}}, "matches no parameter"),
        ({"learning_rates": {"*": 0}}, "frozen|train"),
    ],
)
def test_bad_options_are_refused_on_every_rank(two, zoo, options, message):
    for error in two.errors(lambda: sampled(zoo, 2, {"a": 4, "b": 4}, **options)):
        with pytest.raises(ValueError, match=message):
            raise error
