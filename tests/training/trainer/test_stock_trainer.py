"""Upstream's Trainers skip the padding, and reach the weights that they reach on stock."""

import copy
import tempfile
from contextlib import nullcontext
from unittest import mock

import pytest
import sentence_transformers as st
import torch
from datasets import Dataset
from sentence_transformers.accelerated import explain_speedups
from sentence_transformers.accelerated.modeling.packing.packer import Packer
from sentence_transformers.accelerated.utils.compat.distributed import preserving_accelerate_state
from sentence_transformers.cross_encoder import losses as cross
from sentence_transformers.sentence_transformer import losses as L
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder import losses as sparse

from ...encoding.test_in_process import BIDIRECTIONAL, with_lora
from ...support import models
from ...support.reference import assert_same_training, weights
from ...support.stock import unpatched

TRIPLES = {"query": models.texts(16, 1, 6), "positive": models.texts(16, 2, 60), "negative": models.texts(16, 3, 60)}
SCORED = {"query": TRIPLES["query"], "positive": TRIPLES["positive"], "label": [row % 2 / 1 for row in range(16)]}


def train(model, make_loss, columns, stock=False, trainer=None, **options):
    """Return the weights before and after, and how many packed passes had a gradient."""
    model, kind = copy.deepcopy(model), type(model).__name__
    before = weights(model)
    packed = []
    run = Packer.run

    def spy(*args):
        packed.append(torch.is_grad_enabled())
        return run(*args)

    with (
        tempfile.TemporaryDirectory() as folder,
        unpatched() if stock else nullcontext(),
        preserving_accelerate_state(),
        mock.patch.object(Packer, "run", spy),
    ):
        options = {"optim": "sgd", "learning_rate": 0.05, "num_train_epochs": 1, "use_cpu": True, **options}
        arguments = getattr(st, f"{kind}TrainingArguments")(
            folder, per_device_train_batch_size=4, save_strategy="no", report_to="none", disable_tqdm=True, **options
        )
        trainer = trainer or getattr(st, f"{kind}Trainer")
        trainer(model, arguments, Dataset.from_dict(columns), loss=make_loss(model)).train()
    assert not any("forward" in vars(module) for module in model[0].modules()) or stock
    return before, weights(model), sum(packed)


def assert_trains_as_stock(model, make_loss, columns=TRIPLES, packs=True, **options):
    before, expected, _ = train(model, make_loss, columns, stock=True, **options)
    _, found, packed = train(model, make_loss, columns, **options)
    assert_same_training([found], (before, expected))
    assert (packed > 0) == packs


def splade_loss(model):
    return sparse.SpladeLoss(model, sparse.SparseMultipleNegativesRankingLoss(model), 1e-2, 1e-2)


@pytest.mark.usefixtures("speedups")
class TestOneProcess:
    @pytest.mark.parametrize("change", [lambda model: model, with_lora], ids=["plain", "LoRA"])
    @pytest.mark.parametrize(("name", "options"), [("mpnet", {}), ("modernbert", {}), ("mistral", {}), *BIDIRECTIONAL])
    @pytest.mark.quick_cases(3)
    def test_architectures(self, zoo, tmp_path, name, options, change):
        model = change(models.of_architecture(zoo, tmp_path, name, **options))
        assert_trains_as_stock(model, L.MultipleNegativesRankingLoss)

    @pytest.mark.parametrize(
        "make_loss",
        [
            L.TripletLoss,
            lambda model: L.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3),
            lambda model: L.MatryoshkaLoss(model, L.MultipleNegativesRankingLoss(model), [32, 8]),
            lambda model: L.AdaptiveLayerLoss(model, L.MultipleNegativesRankingLoss(model), -1),
            lambda model: L.GISTEmbedLoss(model, copy.deepcopy(model).requires_grad_(False)),
            L.InBatchPlusHardNegativesLoss,
        ],
    )
    @pytest.mark.quick_cases(2)
    def test_losses_with_first_token_pooling(self, zoo, make_loss):
        assert_trains_as_stock(models.load(zoo, "roberta"), make_loss, gradient_accumulation_steps=2)

    @pytest.mark.parametrize("name", ["bert", "modernbert"])
    @pytest.mark.parametrize("reentrant", [False, True])
    @pytest.mark.quick_cases(2)
    def test_gradient_checkpointing(self, zoo, tmp_path, name, reentrant):
        options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
        assert_trains_as_stock(models.of_architecture(zoo, tmp_path, name), L.TripletLoss, **options)

    def test_a_router(self, zoo):
        router = modules.Router.for_query_document(list(models.load(zoo, "roberta")), list(models.load(zoo)))
        mapping = {"query": "query", "positive": "document", "negative": "document"}
        model = st.SentenceTransformer(modules=[router])
        assert_trains_as_stock(model, L.MultipleNegativesRankingLoss, router_mapping=mapping)

    @pytest.mark.parametrize("name", ["bert", "mpnet", "modernbert"])
    def test_cross_encoders(self, zoo, tmp_path, name):
        assert_trains_as_stock(models.cross_encoder(zoo, tmp_path, name), cross.BinaryCrossEntropyLoss, SCORED)

    @pytest.mark.parametrize("strategy", ["max", "sum"])
    @pytest.mark.quick_cases(1)
    def test_splade(self, zoo, tmp_path, strategy):
        assert_trains_as_stock(models.splade(zoo, tmp_path, strategy=strategy), splade_loss)

    def test_a_users_own_loss_or_step_sees_the_padding(self, model):
        class Own(L.TripletLoss):
            def forward(self, columns, labels):
                return sum(self.model(column)["token_embeddings"][:, -1, 0].square().mean() for column in columns)

        class OwnTrainer(st.SentenceTransformerTrainer):
            def compute_loss(self, model, inputs, **_):
                return Own(model)(*self.collect_features(inputs))

        assert_trains_as_stock(model, Own, packs=False)
        assert_trains_as_stock(model, L.TripletLoss, packs=False, trainer=OwnTrainer)
        assert "the loss Own" in explain_speedups(model, Own(model)).reason

    def test_gradient_caching_replays_the_dropout(self, zoo):
        model = models.load(zoo, "dropout")
        pairs = {name: TRIPLES[name] for name in ("query", "positive")}
        cached = train(model, lambda model: L.CachedMultipleNegativesRankingLoss(model, mini_batch_size=4), pairs)
        with mock.patch("sentence_transformers.accelerated.modeling.packing.columns.merges_columns", lambda _: False):
            before, plain, _ = train(model, L.MultipleNegativesRankingLoss, pairs)
        assert_same_training([cached[1]], (before, plain))

    @pytest.mark.parametrize("prompts", [None, {"query": "bap ", "positive": "gas dap "}])
    @pytest.mark.parametrize(("name", "pooling", "side"), [("bert", "cls", "right"), ("qwen3", "lasttoken", "left")])
    @pytest.mark.quick_cases(1)
    def test_columns_share_a_pass(self, zoo, tmp_path, name, pooling, side, prompts):
        model = models.of_architecture(zoo, tmp_path, name, pooling, side=side)
        model[1].include_prompt = False
        pairs = {"query": models.texts(16, 1, 6), "positive": models.texts(16, 2, 12)}
        assert_trains_as_stock(model, L.MultipleNegativesRankingLoss, pairs, prompts=prompts)
        assert train(model, L.MultipleNegativesRankingLoss, pairs, prompts=prompts)[2] == 4


@pytest.mark.parametrize("kind", ["dense", "cross", "sparse"])
def test_ddp(two, zoo, tmp_path, kind):
    if kind == "dense":
        model = models.load(zoo, "mpnet")
        task = (L.MultipleNegativesRankingLoss, TRIPLES)
    elif kind == "cross":
        model = models.cross_encoder(zoo, tmp_path)
        task = (cross.BinaryCrossEntropyLoss, SCORED)
    else:
        model = models.splade(zoo, tmp_path)
        task = (splade_loss, TRIPLES)

    def run():
        unused = kind != "cross"  # a cross-encoder has none, and stock fails if DDP looks for them
        return [train(model, *task, stock=stock, ddp_find_unused_parameters=unused) for stock in (True, False)]

    ((before, expected, _), (_, first, packed)), (_, (_, second, _)) = two.run(run)
    assert_same_training([first, second], (before, expected))
    assert packed > 0
