"""Losses, layers, evaluators and Trainer subclasses of the user's own give the weights of one process."""

import json
from pathlib import Path

import pytest
import sentence_transformers as st
import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from sentence_transformers.accelerated import SentenceTransformerTrainer
from sentence_transformers.base.evaluation import BaseEvaluator
from sentence_transformers.sentence_transformer import losses as L
from sentence_transformers.sentence_transformer import modules
from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from ...support import models, trainers
from ...support.models import WIDTH, examples
from ...support.ranks import rank
from ...support.reference import SGD, assert_same_training, batches, weights
from ...support.reference import train as plain_training
from ...support.sharding import sharding
from ..trainer.test_trainer import building

ROWS = examples(14)
MNRL = L.MultipleNegativesRankingLoss


class InBatch(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def embed(self, column):
        return self.model(column)["sentence_embedding"]

    def candidates(self, passages):
        return passages, 0

    def forward(self, features, labels):
        queries, passages = map(self.embed, features)
        passages, first = self.candidates(passages)
        return F.cross_entropy(queries @ passages.T / 8, first + torch.arange(len(queries)))


class ReadsItsInput(InBatch):
    def embed(self, column):
        output = self.model(column)
        assert "token_embeddings" in output
        return column["sentence_embedding"] + output.get("token_embeddings")[:, 0]


def concat_all(rows):
    return torch.cat(torch.distributed.nn.all_gather(rows))


class Gathers(InBatch):
    across_devices = True

    def candidates(self, passages):
        if not (self.across_devices and dist.is_initialized()):
            return passages, 0
        return concat_all(passages), dist.get_rank() * len(passages)


class CouldGather(Gathers):
    across_devices = False


class ExchangesFigures(InBatch):
    def forward(self, features, labels):
        loss = super().forward(features, labels)
        if dist.is_initialized():
            dist.all_reduce(torch.stack([loss, loss.exp()]).detach())
            dist.all_gather_object([None] * dist.get_world_size(), {"loss": loss.item()})
        return loss


class AddsATerm(InBatch):
    def __init__(self, model):
        super().__init__(model)
        self.inner = L.GatheredInBatchNegativesLoss(model)

    def forward(self, features, labels):
        return super().forward([dict(column) for column in features], labels) + self.inner(features, labels)


class Correlation(nn.Module):
    reduction = "mean"

    def forward(self, scores, labels):
        return -(scores - scores.mean()) @ (labels - labels.mean())


LOSSES = {
    "in-batch": InBatch,
    "reads its input": ReadsItsInput,
    "gathers": Gathers,
    "could gather": CouldGather,
    "exchanges figures": ExchangesFigures,
    "adds a term": AddsATerm,
    "its own criterion": lambda model: L.CosineSimilarityLoss(model, loss_fct=Correlation()),
}


def fit(model, loss, size, rows=ROWS, **options):
    model.fit([(DataLoader(rows, size), loss)], **SGD, **options)
    return weights(model)


def in_one_process(model, make_loss, rows=ROWS, size=4):
    return plain_training(model.train(), make_loss(model), batches(rows, size))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.quick_cases(3)
def test_a_users_loss_in_fit(two, zoo, model, name):
    def train():
        own = models.load(zoo)
        return fit(own, LOSSES[name](own), 2)

    results = two.run(train)
    assert_same_training(results, in_one_process(model, LOSSES[name]))


@pytest.mark.parametrize("make_loss", [Gathers, CouldGather, ExchangesFigures])
def test_a_loss_that_may_gather_in_the_trainer(two, zoo, make_loss):
    trainers.compare(two, building(zoo, make_loss, ROWS), batch=4)


@pytest.mark.slow
@pytest.mark.parametrize("back_end", ["zero3", "fsdp2"])
@pytest.mark.parametrize("make_loss", [InBatch, Gathers])
def test_a_users_loss_on_a_sharded_back_end(two, zoo, model, back_end, make_loss):
    def train():
        own = models.load(zoo)
        with sharding(back_end) as made:
            return fit(own, make_loss(own), 2, accelerator=made)

    assert_same_training(two.run(train), in_one_process(model, make_loss))


def test_a_loss_that_gathers_is_refused_an_uneven_batch_before_the_first_update(two, zoo, model):
    def train():
        own = models.load(zoo)
        with pytest.raises(ValueError, match="Gathers gathers across ranks itself"):
            fit(own, Gathers(own), 2, ROWS[:13])
        return weights(own)

    assert torch.equal(two.run(train)[0], weights(model))


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, features):
        features["sentence_embedding"] = self.norm(features["sentence_embedding"])
        return features


def with_batch_norm(zoo):
    return models.load(zoo).append(Normalised())


@pytest.mark.parametrize("make_loss", [L.CosineSimilarityLoss, MNRL, L.GatheredInBatchNegativesLoss])
@pytest.mark.slow
def test_batch_norm_has_the_statistics_of_the_global_batch(three, zoo, make_loss):
    def train():
        own = with_batch_norm(zoo)
        return fit(own, make_loss(own), 2), own[2].norm.running_var

    results = three.run(train)  # the last batch leaves a rank without a row
    model = with_batch_norm(zoo)
    assert_same_training([found for found, _ in results], in_one_process(model, make_loss, size=6))
    for _, variance in results:
        assert torch.allclose(variance, model[2].norm.running_var, rtol=1e-3)


def test_batch_norm_in_the_trainer(two, zoo):
    def build():
        model = with_batch_norm(zoo)
        return {"model": model, "loss": L.CosineSimilarityLoss(model), "train_dataset": trainers.dataset_of(ROWS)}

    trainers.compare(two, build)


def with_clamped_gradients(zoo):
    model = models.load(zoo)
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model


@pytest.mark.parametrize("make_loss", [L.CosineSimilarityLoss, L.GatheredInBatchNegativesLoss])
@pytest.mark.slow
def test_a_hook_on_a_gradient_sees_that_of_the_global_batch(three, zoo, make_loss):
    def train():
        own = with_clamped_gradients(zoo)
        return fit(own, make_loss(own), 2)

    results = three.run(train)
    assert_same_training(results, in_one_process(with_clamped_gradients(zoo), make_loss, size=6))


def test_a_hook_on_a_gradient_in_the_trainer_with_gradient_caching(two, zoo):
    def build():
        model = with_clamped_gradients(zoo)
        loss = L.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3)
        return {"model": model, "loss": loss, "train_dataset": trainers.dataset_of(ROWS)}

    trainers.compare(two, build)


class Adversarial:
    """FGM: a second pass, with the word table moved along its gradient."""

    def direction(self, model, inputs, table):
        return table.grad

    def training_step(self, model, inputs, *rest):
        loss = super().training_step(model, dict(inputs), *rest)
        table = self.model.transformers_model.get_input_embeddings().weight
        shift = 0.5 * F.normalize(self.direction(model, inputs, table).flatten(), dim=0).view_as(table)
        table.data += shift
        self.compute_loss(model, dict(inputs)).backward()
        table.data -= shift
        return loss


class AsksForTheGradient(Adversarial):
    def direction(self, model, inputs, table):
        return torch.autograd.grad(self.compute_loss(model, dict(inputs)), table)[0]


class ChangesItsBatches:
    def get_batch_samples(self, *args):
        samples, count = super().get_batch_samples(*args)
        return [inputs | {"label": 1 - inputs["label"]} for inputs in samples], count

    def floating_point_ops(self, inputs):
        return inputs["text0_input_ids"].numel()


def compare(ranks, mixin, build, **options):
    stocks = type("Stocks", (mixin, st.SentenceTransformerTrainer), {})
    before, after, _ = trainers.run(build, stocks, **options)
    results = ranks.run(
        lambda: trainers.run(build, type("Ours", (mixin, SentenceTransformerTrainer), {}), **options)[1]
    )
    assert_same_training(results, (before, after))


@pytest.mark.parametrize(
    ("mixin", "make_loss", "accumulation"),
    [
        (Adversarial, L.CosineSimilarityLoss, 1),
        (Adversarial, lambda model: L.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3), 2),
        (AsksForTheGradient, MNRL, 1),
        (ChangesItsBatches, L.CosineSimilarityLoss, 2),
    ],
)
@pytest.mark.quick_cases(2)
def test_a_subclass_gets_what_stock_gives_it_in_one_process(two, zoo, mixin, make_loss, accumulation):
    compare(two, mixin, building(zoo, make_loss, ROWS), batch=4, gradient_accumulation_steps=accumulation)


def test_a_subclass_may_gather_figures_but_not_embeddings(two, zoo):
    def train(value):
        class Gathering(SentenceTransformerTrainer):
            def compute_loss(self, *args, **kwargs):
                self.accelerator.gather(value)
                return super().compute_loss(*args, **kwargs)

        return trainers.run(building(zoo, MNRL, ROWS), Gathering)[1]

    expected = trainers.run(building(zoo, MNRL, ROWS), st.SentenceTransformerTrainer)[:2]
    assert_same_training(two.run(lambda: train(torch.ones(1))), expected)
    assert all("gathers embeddings" in str(error) for error in two.errors(lambda: train(torch.ones(4, WIDTH))))


class SavesMore(SentenceTransformerTrainer):
    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        dist.barrier()
        Path(output_dir, f"rank{rank()}.json").write_text(json.dumps(output_dir))
        assert Path(output_dir, "model.safetensors").exists()
        dist.barrier()


def test_a_subclasss_save_model_runs_on_every_rank_with_the_checkpoints_own_path(two, zoo, tmp_path):
    build = building(zoo, MNRL, ROWS)
    saving = {"save_strategy": "steps", "save_steps": 1}
    before, after, _ = two.run(lambda: trainers.run(build, SavesMore, folder=str(tmp_path), **saving))[0]
    for number in range(2):
        assert json.loads((tmp_path / "checkpoint-1" / f"rank{number}.json").read_text()) == str(
            tmp_path / "checkpoint-1"
        )
    (tmp_path / "checkpoint-2" / "trainer_state.json").unlink()  # as after a kill in save_model
    assert_same_training([trainers.run(build, folder=str(tmp_path), resume=True)[1]], (before, after))


class WaitingModel(st.SentenceTransformer):
    def save(self, *args, **kwargs):
        super().save(*args, **kwargs)
        dist.barrier()


class WaitingPooling(modules.Pooling):
    def save(self, *args, **kwargs):
        super().save(*args, **kwargs)
        dist.barrier()


@pytest.mark.parametrize("part", ["model", "module"])
@pytest.mark.quick_cases(1)
def test_a_models_own_save_may_wait_for_the_other_ranks(two, zoo, tmp_path, part):
    def build():
        model = WaitingModel(str(zoo / "bert"), device="cpu") if part == "model" else models.load(zoo)
        if part == "module":
            model[1] = WaitingPooling(WIDTH)
        return {"model": model, "loss": MNRL(model), "train_dataset": trainers.dataset_of(ROWS)}

    def train():
        given = build()
        fit(given["model"], given["loss"], 4, output_path=tmp_path / "fit", checkpoint_path=tmp_path / "steps")
        given["model"].save(str(tmp_path / "saved"))
        trainers.run(build, folder=str(tmp_path / "trainer"), save_strategy="epoch")

    two.run(train)
    for folder in ("fit", "steps/checkpoint-2", "saved", "trainer/checkpoint-2"):
        assert (tmp_path / folder / "model.safetensors").exists()


def last_layer(model):
    return model.transformers_model.encoder.layer[1].output.dense


CHANGES = {
    "changes the model's values": lambda layer: layer.register_forward_hook(lambda _, __, output: 2 * output),
    "hook that changes": lambda layer: layer.weight.register_hook(torch.zeros_like),
    "replaced a module's method": lambda layer: setattr(layer, "forward", lambda rows: rows @ layer.weight.T),
    "gradient checkpointing": lambda layer: setattr(layer, "gradient_checkpointing", True),
    "replaced parameters": lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(WIDTH))),
}


@pytest.mark.parametrize("message", CHANGES)
def test_an_evaluators_change_that_cannot_be_passed_on_is_refused(two, zoo, message):
    def train():
        own = models.load(zoo)

        def evaluator(model, **_):
            CHANGES[message](last_layer(model))
            return 1.0

        fit(own, MNRL(own), 2, evaluator=evaluator, evaluation_steps=1)

    assert all(message in str(error) for error in two.errors(train))


def test_what_the_trainers_evaluator_changes_counts_on_every_rank(two, zoo):
    class Changing(BaseEvaluator):
        def __call__(self, model, **_):
            last_layer(model).weight.data *= 0.9
            model[1].pooling_mode = "max"
            return {"score": 1.0}

    trainers.compare(two, building(zoo, MNRL, ROWS, evaluator=Changing()), batch=4, eval_strategy="steps", eval_steps=1)


def test_a_callback_finds_a_data_loaders_attributes(one, zoo):
    class Looks(TrainerCallback):
        def on_train_begin(self, *_, train_dataloader, **__):
            seen.append((train_dataloader.collate_fn([{"text": "bap"}]).keys(), train_dataloader.num_workers))

    seen = []
    trainers.compare(one, building(zoo, MNRL, ROWS, callbacks=[Looks()]))
    assert seen[0] == seen[1]
