import copy

import pytest
import torch
from accelerate import PartialState
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ..support import models, reference
from ..support.models import WIDTH, examples
from ..support.ranks import rank
from ..support.reference import SGD, assert_same_training, batches, contrastive, weights

IN_BATCH = L.GatheredInBatchNegativesLoss
HARD = L.HardNegativesLoss
BOTH = L.InBatchPlusHardNegativesLoss
EVERYTHING = {"include_hard_negatives": True, "symmetric": True, "temperature": 0.1}
CASES = {
    "in-batch": (IN_BATCH, {"in_batch": True, "hard": False}),
    "hard": (HARD, {"in_batch": False, "hard": True}),
    "both": (BOTH, {"in_batch": True, "hard": True}),
    "options": (
        lambda model: IN_BATCH(model, **EVERYTHING),
        {"in_batch": True, "hard": False, "all_negatives": True, "symmetric": True, "temperature": 0.1},
    ),
}


def with_repeats(rows):
    """Texts that repeat within a rank's share and across ranks."""
    rows = copy.deepcopy(rows)
    rows[1].texts[1] = rows[4].texts[1] = rows[0].texts[1]
    rows[3].texts[2] = rows[0].texts[1]
    rows[2].texts[0] = rows[3].texts[0]
    return rows


RAGGED = with_repeats(examples(29, columns=lambda row: [3, 2, 5, 4, 2][row % 5]))
SHARES = {1: [[5], [1]], 2: [[3, 2], [1, 0], [0, 5]], 3: [[2, 2, 1], [1, 0, 0], [3, 0, 2]]}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_cases(3)
def test_raw_gradients_equal_those_of_one_process(ranks, zoo, name):
    make_loss, formula = CASES[name]

    def gradient(model):
        return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])

    def on_rank(shares):
        if len(shares) > 1:
            PartialState(cpu=True)
        model = models.load(zoo)
        start = sum(shares[: rank()])
        value = make_loss(model)(*model.smart_batching_collate(RAGGED[start : start + shares[rank()]]))
        value.backward()
        return value.item(), gradient(model)

    for shares in SHARES[ranks.size]:
        values, gradients = zip(*ranks.run(lambda shares=shares: on_rank(shares)))
        model = models.load(zoo)
        expected = contrastive(model, RAGGED[: sum(shares)], **formula)
        expected.backward()
        assert sum(values) / ranks.size == pytest.approx(expected.item(), abs=1e-5)
        torch.testing.assert_close(sum(gradients) / ranks.size, gradient(model), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("count", [29, 25])  # tails of 5 rows and of 1
@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick_cases(4)
def test_fit_trains_on_every_row(ranks, zoo, name, count):
    make_loss, formula = CASES[name]

    def train():
        model = models.load(zoo)
        model.fit([(DataLoader(RAGGED[:count], batch_size=6 // ranks.size), make_loss(model))], **SGD)
        return weights(model)

    model = models.load(zoo)
    steps = [lambda rows=rows: contrastive(model, rows, **formula) for rows in batches(RAGGED[:count], 6)]
    assert_same_training(ranks.run(train), reference.descend([model], steps))


@pytest.mark.parametrize("name", ["in-batch", "hard", "both"])
@pytest.mark.quick_cases(1)
def test_under_matryoshka(two, zoo, name):
    make_loss, formula = CASES[name]

    def train():
        model = models.load(zoo)
        model.fit(
            [(DataLoader(RAGGED[:13], batch_size=3), L.MatryoshkaLoss(model, make_loss(model), [WIDTH, 8]))], **SGD
        )
        return weights(model)

    model = models.load(zoo)
    steps = [
        lambda rows=rows: contrastive(model, rows, **formula) + contrastive(model, rows, **formula, width=8)
        for rows in batches(RAGGED[:13], 6)
    ]
    assert_same_training(two.run(train), reference.descend([model], steps))


@pytest.mark.parametrize(("kind", "adaptive"), [("gpt2", False), ("bert", True)])
@pytest.mark.quick_cases(1)
def test_ragged_rows_do_not_depend_on_the_ranks(two, zoo, kind, adaptive):
    def train(size):
        model = models.load(zoo, kind)
        loss = L.AdaptiveLayerLoss(model, BOTH(model), -1, kl_div_weight=100) if adaptive else BOTH(model)
        model.fit([(DataLoader(RAGGED, batch_size=size), loss)], **SGD)
        return weights(model)

    assert_same_training(two.run(lambda: train(3)), (weights(models.load(zoo, kind)), train(6)))


@pytest.mark.parametrize(("name", "pieces"), [("in-batch", None), ("hard", None), ("both", None), ("both", 2)])
@pytest.mark.parametrize("group", ["one", "two"])
@pytest.mark.quick_cases(3)
def test_in_the_trainer(request, zoo, tmp_path, group, name, pieces):
    ranks = request.getfixturevalue(group)
    (make_loss, formula) = CASES[name]
    rows = with_repeats(examples(6, 4))

    def train():
        from datasets import Dataset

        model = models.load(zoo)
        model.model_card_data.generate_widget_examples = False
        data = Dataset.from_dict({f"text{column}": [row.texts[column] for row in rows] for column in range(4)})
        settings = SentenceTransformerTrainingArguments(
            str(tmp_path),
            per_device_train_batch_size=6 // ranks.size,
            max_steps=1,
            optim="sgd",
            learning_rate=reference.LR,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_strategy="no",
            use_cpu=True,
            ddp_find_unused_parameters=True,
            disable_tqdm=True,
        )
        SentenceTransformerTrainer(model, settings, data, loss=make_loss(model, mini_batch_size=pieces)).train()
        return weights(model)

    model = models.load(zoo)
    assert_same_training(ranks.run(train), reference.descend([model], [lambda: contrastive(model, rows, **formula)]))


def test_each_text_is_embedded_once(model):
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0]["input_ids"])))
    BOTH(model)(*model.smart_batching_collate(RAGGED))
    assert sum(seen) == sum(len(row.texts) for row in RAGGED)


def test_rows_without_negatives_add_nothing(model):
    assert HARD(model)(*model.smart_batching_collate(examples(4, 2))).item() == 0


@pytest.mark.parametrize("kind", [IN_BATCH, HARD, BOTH])
@pytest.mark.parametrize("temperature", [0, -1, float("nan"), float("inf"), "0.05"])
def test_a_bad_temperature_is_refused(model, kind, temperature):
    with pytest.raises(ValueError, match="temperature"):
        kind(model, temperature)
