import contextlib
from unittest import mock

import pytest
import sentence_transformers as st
import torch
from accelerate import Accelerator
from accelerate.utils import GradScalerKwargs
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.modeling.packing.packer import Packer
from sentence_transformers.accelerated.performer import use_performer_attention
from sentence_transformers.sentence_transformer import losses as L
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from torch.utils.data import DataLoader

from ..losses import test_contrastive as ours
from ..losses import test_distillation as distillation
from ..losses import test_mined_triplet as mined
from ..support import models, reference, trainers
from ..support.accelerators import fresh_state
from ..support.devices import GPU, needs_cuda, needs_standin
from ..support.models import examples
from ..support.ranks import logged, rank
from ..support.reference import SGD, assert_same_training, batches, contrastive, weights
from ..training.checkpoint.test_checkpoints import ADAM, two_objectives
from ..training.fit.test_bad_batches import with_nan
from ..training.step import test_upstream_losses as upstream
from ..training.trainer.test_trainer import building

ROWS = examples(24, 3)


@contextlib.contextmanager
def accelerator(**options):
    with fresh_state(device_too=True):
        yield Accelerator(**options)


def fit(model, objectives, settings=None, **options):
    with accelerator(**settings or {}) as made:
        model.fit(objectives, accelerator=made, **options)
        assert model.device.type == ("cpu" if (settings or {}).get("cpu") else GPU)
    return weights(model, *(loss for _, loss in objectives))


def in_batch(zoo, size, kind="bert", settings=None, load=models.load, **options):
    model = load(zoo, kind)
    return fit(model, [(DataLoader(ROWS, size), ours.IN_BATCH(model, temperature=0.5))], settings, **SGD, **options)


def expected_in_batch(zoo, kind="bert"):
    model = models.load(zoo, kind)
    return reference.train(model, ours.IN_BATCH(model, temperature=0.5), batches(ROWS, 8))


@contextlib.contextmanager
def packing():
    """The calls of the packer, whose probe is one."""
    with mock.patch.object(Packer, "run", autospec=True, side_effect=Packer.run) as run:
        yield run


@pytest.mark.parametrize("name", upstream.CASES)
def test_upstreams_losses(gpus, zoo, name):
    make_loss, rows = upstream.CASES[name]

    def build():
        torch.manual_seed(0)
        model = models.load(zoo)
        return model, make_loss(model)

    def train():
        model, loss = build()
        return fit(model, [(DataLoader(rows, 8 // gpus.size), loss)], **SGD)

    model, loss = build()
    assert_same_training(gpus.run(train), reference.train(model, loss.cpu(), batches(rows, 8)))


@pytest.mark.parametrize(("name", "pieces"), [*((name, None) for name in ours.CASES), ("both", 2)])
def test_our_losses_with_ragged_rows_and_an_empty_share(gpus, zoo, name, pieces):
    make_loss, formula = ours.CASES[name]
    rows = ours.RAGGED[:21]

    def train():
        model = models.load(zoo)
        loss = make_loss(model, mini_batch_size=pieces) if pieces else make_loss(model)
        return fit(model, [(DataLoader(rows, 10 // gpus.size), loss)], **SGD)

    model = models.load(zoo)
    steps = [lambda rows=rows: contrastive(model, rows, **formula) for rows in batches(rows, 10)]
    assert_same_training(gpus.run(train), reference.descend([model], steps))


def test_mining(gpus, zoo):
    def train():
        model = models.load(zoo)
        loss = L.MinedTripletLoss(model, mined.CORPUS, samples=len(mined.CORPUS), bank_steps=1, positive_term=True)
        return fit(model, [(DataLoader(mined.ROWS, 6 // gpus.size), loss)], **SGD)

    model = models.load(zoo)
    steps = [lambda rows=rows: mined.triplets(model, rows, True) for rows in batches(mined.ROWS, 6)]
    assert_same_training(gpus.run(train), reference.descend([model], steps))


@pytest.mark.parametrize("case", distillation.CASES)
def test_distillation(gpus, zoo, case):
    sizes, options, terms = distillation.CASES[case]

    def train():
        student, teacher = distillation.pair(zoo, **sizes)
        loss = L.LayerwiseDistillationLoss(student, teacher, **options)
        return fit(student, [(DataLoader(distillation.ROWS, 6 // gpus.size), loss)], **SGD)

    student, teacher = distillation.pair(zoo, **sizes)
    loss = L.LayerwiseDistillationLoss(student, teacher, **options)
    steps = [lambda r=r: distillation.formula(loss, teacher, r, **terms) for r in batches(distillation.ROWS, 6)]
    assert_same_training(gpus.run(train), reference.descend([student, loss], steps))


@pytest.mark.parametrize("kind", ["roberta", "mpnet", "convbert", "llama", "gpt2"])
def test_other_architectures(gpus, zoo, kind):
    assert_same_training(gpus.run(lambda: in_batch(zoo, 8 // gpus.size, kind)), expected_in_batch(zoo, kind))


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("kind", ["bert", "roberta", "llama"])
def test_packed_batches(zoo, kind, precision):
    with packing() as run:
        result = in_batch(zoo, 8, kind, {"mixed_precision": precision})
    assert run.call_count > 3
    assert_same_training([result], expected_in_batch(zoo, kind), tolerance=2e-3 if precision == "no" else 0.1)


@pytest.mark.parametrize(
    ("settings", "options", "dtype"),
    [
        ({"mixed_precision": "bf16"}, {}, torch.bfloat16),
        ({"mixed_precision": "fp16"}, {}, torch.float16),
        ({"mixed_precision": "fp16", "kwargs_handlers": [GradScalerKwargs(init_scale=2.0**30)]}, {}, torch.float16),
        ({}, {"use_amp": True}, torch.float16),
    ],
    ids=["bf16", "fp16", "fp16 that overflows", "use_amp"],
)
def test_mixed_precision_loses_no_step(gpus, zoo, settings, options, dtype):
    def train():
        types = []

        def load(*place):
            model = models.load(*place)
            model[0].model.encoder.layer[0].output.dense.register_forward_hook(
                lambda *call: types.append(call[2].dtype)
            )
            return model

        result = in_batch(zoo, 8 // gpus.size, settings=settings, load=load, **options)
        assert types[-1] == dtype
        return result

    assert_same_training(gpus.run(train), expected_in_batch(zoo), tolerance=0.1 if dtype == torch.bfloat16 else 0.02)


@needs_cuda("Inductor generates no code for the stand-in")
def test_inductor(zoo):
    assert_same_training([in_batch(zoo, 8, settings={"dynamo_backend": "inductor"})], expected_in_batch(zoo))


@pytest.fixture(params=["as on CUDA", pytest.param("as on MPS", marks=needs_standin("it alters the device"))])
def _either_generator(request, monkeypatch):
    if request.param == "as on MPS":  # torch's checkpoints leave the generator of such a device alone
        monkeypatch.delattr(torch.get_device_module(GPU), "_initialized")


@pytest.mark.usefixtures("_either_generator")
def test_dropout_is_replayed_for_pieces(zoo, monkeypatch):
    def train():
        torch.manual_seed(0)
        model = models.load(zoo, "dropout")
        return fit(model, [(DataLoader(ours.RAGGED, 10), ours.BOTH(model, mini_batch_size=3))], **SGD)

    replayed = train()
    monkeypatch.setattr("sentence_transformers.accelerated.losses.grad_cache.checkpoint", lambda run, *a, **_: run(*a))
    assert_same_training([replayed], (weights(models.load(zoo, "dropout")), train()), tolerance=1e-4)


@pytest.mark.usefixtures("_either_generator")
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_on_packed_batches_replays_dropout(zoo, reentrant):
    def load(*place):
        model = models.load(*place)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def train(load):
        torch.manual_seed(0)
        with packing() as run:
            result = in_batch(zoo, 24, "dropout", load=load)
        assert run.call_count > 1
        return result

    assert_same_training([train(load)], (weights(models.load(zoo, "dropout")), train(models.load)), tolerance=1e-4)


def resumable(zoo, size, kind, settings, **options):
    torch.manual_seed(0)
    model = models.load(zoo, kind)
    with mock.patch("random.shuffle"):
        objectives = two_objectives(model, size)
    torch.use_deterministic_algorithms(True)
    try:
        return fit(model, objectives, settings, **ADAM, **options)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_resuming_is_bit_identical_with_deterministic_kernels(gpus, zoo, tmp_path, precision):
    def train(**options):
        return gpus.run(lambda: resumable(zoo, 4, "dropout", {"mixed_precision": precision}, **options))[0]

    whole = train(checkpoint_path=tmp_path, checkpoint_save_steps=3)
    assert torch.equal(train(resume_from_checkpoint=tmp_path / "checkpoint-3"), whole)


def test_checkpoints_move_between_cpus_and_gpus(pair, zoo, tmp_path):
    def on_cpu(**options):
        return resumable(zoo, 4, "bert", {"cpu": True}, checkpoint_save_steps=3, **options)

    def on_gpus(**options):
        return pair.run(lambda: resumable(zoo, 2, "bert", {}, checkpoint_save_steps=3, **options))

    expected = on_cpu(checkpoint_path=tmp_path / "cpu")
    first = on_gpus(resume_from_checkpoint=tmp_path / "cpu/checkpoint-3", checkpoint_path=tmp_path / "gpu")
    second = on_cpu(resume_from_checkpoint=tmp_path / "gpu/checkpoint-6")
    before = weights(models.load(zoo))
    for results in (first, [second]):
        assert_same_training([each[: len(before)] for each in results], (before, expected[: len(before)]))


def test_bad_batches_evaluation_and_the_saved_model(gpus, zoo, tmp_path):
    def train(size, settings=None, **options):
        model = models.load(zoo)
        rows = with_nan(9) + examples(8, label=lambda row: 50.0) + examples(16, seed=1)
        options |= {"rollback_on_spike": 20, "rollback_window": 1, "save_best_model": False}
        options["evaluator"] = EmbeddingSimilarityEvaluator.from_input_examples(examples(40, seed=1))
        with logged() as messages:
            result = fit(model, [(DataLoader(rows, size), L.CosineSimilarityLoss(model))], settings, **ADAM, **options)
        return result, messages

    results, messages = zip(*gpus.run(lambda: train(8 // gpus.size, output_path=tmp_path)))
    assert ["Skipping" in messages[0][0], "Rollback 1" in messages[0][1], len(messages[0])] == [True, True, 2]
    assert_same_training(results, (weights(models.load(zoo)), train(8, {"cpu": True})[0]))
    assert torch.equal(weights(SentenceTransformer(str(tmp_path), device="cpu")), results[0])


def test_performer(gpus, zoo):
    def load(*place):
        return use_performer_attention(models.load(*place), features=24, redraw_steps=2)

    expected = weights(models.load(zoo)), in_batch(zoo, 8, settings={"cpu": True}, load=load)
    assert_same_training(gpus.run(lambda: in_batch(zoo, 8 // gpus.size, load=load)), expected)


def test_an_error_on_one_rank_reaches_both_and_leaves_them_usable(pair, zoo):
    def train():
        model = models.load(zoo)
        if rank() == 1:
            model.register_forward_pre_hook(lambda module, _: module.training and torch.empty(1 << 40, device=GPU))
        fit(model, [(DataLoader(ROWS, 4), ours.IN_BATCH(model))], **SGD)

    pair.run(lambda: in_batch(zoo, 4))
    assert all("out of memory" in str(error) for error in pair.errors(train))
    assert_same_training(pair.run(lambda: in_batch(zoo, 4)), expected_in_batch(zoo))


@pytest.mark.parametrize("name", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss", "SoftmaxLoss"])
def test_the_trainer_reaches_and_logs_what_stocks_does_on_a_cpu(gpus, zoo, name):
    build = building(zoo, *upstream.CASES[name])
    with fresh_state(device_too=True):
        before, after, expected = trainers.run(build, st.SentenceTransformerTrainer, logging_steps=1)
    results = gpus.run(lambda: trainers.run(build, logging_steps=1, use_cpu=False))
    assert_same_training([found for _, found, _ in results], (before, after))
    assert [line["loss"] for line in results[0][2][:3]] == pytest.approx([line["loss"] for line in expected[:3]], 1e-3)
