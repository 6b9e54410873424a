"""A checkpoint that is stored in bf16 or fp16 trains as the same weights do in fp32."""

import copy
import pickle
import shutil

import pytest
import sentence_transformers as st
import torch
from peft import LoraConfig
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses as L
from sentence_transformers.sentence_transformer.modules import Dense
from torch.utils.data import DataLoader

from ...support import flash_stub, models, trainers
from ...support.models import WIDTH, examples, texts
from ...support.reference import SGD, assert_same_training, batches, weights
from ...support.reference import train as plain_training
from ...support.sharding import sharding
from ..fit.test_evaluation import Scripted
from ..trainer.test_trainer import ALL

ROWS = examples(12, label=lambda row: row % 3)
SCORED = examples(12)
ADAM = {"warmup_steps": 0, "optimizer_params": {"lr": 1e-3, "eps": 1e-4}, "show_progress_bar": False}
TRAINER_ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "batch": 4}


@pytest.fixture(scope="module")
def stored(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("half")
    models.load(zoo).bfloat16().save(str(folder / "bert"))
    models.load(zoo).half().save(str(folder / "fp16"))
    models.load(zoo, "llama").bfloat16().save(str(folder / "llama"))
    return folder


def freeze(model, pattern):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(pattern not in name)
    return model


def fit(model, size=4, rows=SCORED, **options):
    model.fit([(DataLoader(rows, size), L.CosineSimilarityLoss(model))], **options)
    return weights(model)


def in_fp32(model):
    model = copy.deepcopy(model).float()
    return plain_training(model, L.CosineSimilarityLoss(model), batches(SCORED, 4))


@pytest.mark.parametrize("kind", ["bert", "fp16"])
@pytest.mark.quick_cases(1)
def test_fit_gives_the_weights_of_fp32_and_saves_them(two, stored, tmp_path, kind):
    results = two.run(lambda: fit(models.load(stored, kind), 2, output_path=tmp_path, **SGD))
    assert_same_training(results, in_fp32(models.load(stored, kind)))
    assert torch.equal(weights(SentenceTransformer(str(tmp_path))), results[0])


@pytest.mark.parametrize("kind", ["bert", "fp16"])
@pytest.mark.quick_cases(1)
def test_the_trainer_gives_stocks_weights_of_fp32_and_resumes(two, stored, tmp_path, kind):
    def build(convert=lambda model: model):
        model = convert(models.load(stored, kind))
        loss = L.SoftmaxLoss(model, WIDTH, 3).to(model.dtype)
        torch.nn.init.constant_(loss.classifier.bias, 0.5)
        loss.classifier.weight.data.copy_(torch.arange(9 * WIDTH).reshape(3, -1) % 8 / 16)
        return {"model": model, "loss": loss, "train_dataset": trainers.dataset_of(ROWS)}

    expected = trainers.run(lambda: build(torch.nn.Module.float), st.SentenceTransformerTrainer, **TRAINER_ADAM)[:2]
    saving = {"folder": str(tmp_path), "save_strategy": "steps", "save_steps": 1, **TRAINER_ADAM}
    assert_same_training(two.run(lambda: trainers.run(build, **saving)[1]), expected)
    assert_same_training([trainers.run(build, resume=str(tmp_path / "checkpoint-1"), **TRAINER_ADAM)[1]], expected)


@pytest.mark.parametrize("frozen", ["embeddings", "layer.1.", "query", "weight", "LayerNorm"])
@pytest.mark.quick_cases(2)
def test_frozen_weights_keep_their_type_and_values(stored, tmp_path, speedups, frozen):
    model = freeze(models.load(stored), frozen)
    expected = in_fp32(model)
    assert_same_training([fit(model, output_path=tmp_path, **SGD)], expected)
    types = {(parameter.requires_grad, parameter.dtype) for parameter in model.parameters()}
    assert types == {(True, torch.float32), (False, torch.bfloat16)}
    saved = SentenceTransformer(str(tmp_path))
    assert torch.equal(weights(saved), weights(model))
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert each.encode(texts(20)) == pytest.approx(saved.encode(texts(20)), abs=1e-5)


@pytest.mark.parametrize("name", ["llama", "modernbert", "mpnet", "deberta-v2", "gemma3_text"])
def test_other_architectures_train_above_frozen_embeddings(zoo, tmp_path, name):
    model = freeze(models.of_architecture(zoo, tmp_path, name).bfloat16(), "embed")
    expected = in_fp32(model)
    assert_same_training([fit(model, **SGD)], expected, tolerance=0.02)  # Gemma rounds its embeddings' scale
    assert {p.dtype for p in model.parameters() if not p.requires_grad} == {torch.bfloat16}


def test_a_new_head_trains_on_a_frozen_model(stored):
    model = models.load(stored).requires_grad_(False).append(Dense(WIDTH, 8).bfloat16())
    expected = in_fp32(model)
    assert_same_training([fit(model, **SGD)], expected)


def test_a_layer_that_is_unfrozen_later_gets_its_master_weights(two, stored):
    def train(convert, size):
        model = freeze(convert(models.load(stored)), "embeddings")
        options = {"evaluator": Scripted([1, 2, 3]), "evaluation_steps": 1, **SGD}
        return fit(model, size, callback=lambda *_: model.requires_grad_(True), **options)

    expected = weights(models.load(stored).float()), train(torch.nn.Module.float, 4)
    assert_same_training(two.run(lambda: train(lambda model: model, 2)), expected)


def test_a_run_with_frozen_weights_resumes_also_from_the_checkpoints_own_model(stored, tmp_path):
    options = {"learning_rates": {"embeddings": 0}, **ADAM}
    whole = fit(models.load(stored), checkpoint_path=tmp_path, checkpoint_save_steps=1, **options)
    path = tmp_path / "checkpoint-1"
    assert torch.equal(fit(models.load(stored), resume_from_checkpoint=path, **options), whole)
    assert torch.allclose(fit(SentenceTransformer(str(path)), resume_from_checkpoint=path, **options), whole, atol=1e-6)


def with_lora(stored):
    torch.manual_seed(0)
    model = models.load(stored)
    model.add_adapter(LoraConfig(r=4, target_modules=["query", "value"]))
    return model


def test_lora_trains_in_fp32_on_a_base_that_stays_in_bf16(stored, tmp_path):
    def build():
        model = with_lora(stored)
        built.append(model)
        return {"model": model, "loss": L.CosineSimilarityLoss(model), "train_dataset": trainers.dataset_of(SCORED)}

    built = []
    whole = trainers.run(build, folder=str(tmp_path), save_strategy="steps", save_steps=1, **TRAINER_ADAM)[1]
    assert torch.equal(trainers.run(build, resume=str(tmp_path / "checkpoint-2"), **TRAINER_ADAM)[1], whole)
    model = with_lora(stored)
    fit(model, **ADAM)
    for each in (*built, model):
        types = {("lora_" in name, parameter.dtype) for name, parameter in each.named_parameters()}
        assert types == {(True, torch.float32), (False, torch.bfloat16)}
        assert each.encode(texts(3)).shape == (3, WIDTH)


def test_an_adapter_saved_into_its_base_models_folder_leaves_the_base(stored, tmp_path):
    shutil.copytree(stored / "bert", tmp_path / "bert")
    before = (tmp_path / "bert" / "model.safetensors").read_bytes()
    fit(with_lora(tmp_path), output_path=tmp_path / "bert", **SGD)
    assert (tmp_path / "bert" / "model.safetensors").read_bytes() == before


def test_a_cross_encoder(zoo, tmp_path):
    models.cross_encoder(zoo, tmp_path).bfloat16().save(str(tmp_path / "half"))
    half = CrossEncoder(str(tmp_path / "half"))
    full = CrossEncoder(str(tmp_path / "half")).float()
    before = weights(full)
    for model in (half, full):
        model.fit(DataLoader(SCORED, 4), **SGD)
    assert_same_training([weights(half)], (before, weights(full)))


def test_flash_attention_goes_on_computing_in_half_precision(stored):
    model = flash_stub.load(stored, "llama")
    assert_same_training([fit(model, **SGD)], in_fp32(models.load(stored, "llama")), tolerance=0.15)
    assert model.dtype == torch.float32
    assert model.encode(texts(3)).shape == (3, WIDTH)


@pytest.mark.slow
@pytest.mark.parametrize("back_end", ["zero2", "zero3", "fsdp2"])
def test_sharded_back_ends(two, stored, back_end):
    def train(model):
        with sharding(back_end) as made:
            found = fit(model, 2, accelerator=made, **SGD)
        return found, {(parameter.requires_grad, parameter.dtype) for parameter in model.parameters()}

    for build, tolerance in (
        (lambda: freeze(models.load(stored), "embeddings"), 2e-3),
        (lambda: with_lora(stored), 0.1),
    ):
        results = two.run(lambda build=build: train(build()))
        assert_same_training([found for found, _ in results], in_fp32(build()), tolerance)
        assert results[0][1] == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.slow
def test_zero_3_with_mixed_precision_does_not_round_a_model_that_it_loads(two, zoo):
    def train(change=lambda model: None):
        with sharding("zero3", mixed_precision="bf16") as made:
            model = models.load(zoo)
            change(model)
            assert model.dtype == torch.bfloat16
            return fit(model, 2, accelerator=made, **SGD | {"optimizer_params": {"lr": 0}})

    for found in two.run(train):
        assert torch.equal(found, weights(models.load(zoo)))

    def lose_the_files(model):
        model.transformers_model.name_or_path = str(zoo / "gone")

    assert all("before you create the Accelerator" in str(error) for error in two.errors(lambda: train(lose_the_files)))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.quick_cases(11)
def test_every_loss_trains_a_bf16_model_as_in_fp32(stored, name):
    def train(convert):
        torch.manual_seed(0)
        model = convert(models.load(stored))
        loss = make_loss(model)
        before = weights(model).float()
        model.fit([(DataLoader(rows[:4], 4), loss)], **SGD)
        return before, weights(model)

    make_loss, rows = ALL[name]
    assert_same_training([train(lambda model: model)[1]], train(torch.nn.Module.float))


def test_a_bf16_teacher_stays_in_bf16(stored):
    def train(convert):
        student = models.load(stored, "llama")
        teacher = convert(models.load(stored))
        student.fit([(DataLoader(examples(8, 1), 4), L.LayerwiseDistillationLoss(student, teacher))], **SGD)
        return weights(student), teacher.dtype

    found, dtype = train(lambda model: model)
    assert dtype == torch.bfloat16
    assert_same_training(
        [found], (weights(models.load(stored, "llama")).float(), train(torch.nn.Module.float)[0]), 0.05
    )
