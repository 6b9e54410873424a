"""A loss that hands one model's batch to another, which lays its batches out differently."""

import pytest
import torch
from sentence_transformers.accelerated.losses.teacher import Teacher
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ..support import flash_stub, models, reference
from ..support.reference import SGD, assert_same_training, batches, weights
from .test_distillation import ROWS, formula


@pytest.fixture(autouse=True)
def _exact_flash_attention(monkeypatch):
    monkeypatch.setattr(flash_stub, "DTYPES", {torch.float32})


def load(zoo, name):
    kind, _, flash = name.partition(" ")
    return (flash_stub if flash else models).load(zoo, kind)


@pytest.mark.parametrize("teacher", ["bert", "roberta", "llama", "bert flash", "roberta flash", "llama flash"])
@pytest.mark.parametrize("student", ["bert", "llama", "bert flash", "roberta flash"])
@pytest.mark.quick_cases(8)
def test_a_teacher_gives_the_vectors_of_its_own_encode(zoo, student, teacher):
    texts = models.texts(6)
    ours = load(zoo, student)
    batch = dict(ours.preprocess(texts))
    assert ("cu_seq_lens_q" in batch) == ("flash" in student)
    found = Teacher(load(zoo, teacher), ours).outputs(batch, hidden_states=False)["sentence_embedding"]
    expected = load(zoo, teacher.split()[0]).encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("student", "teacher"), [("bert flash", "roberta"), ("bert", "roberta flash"), ("llama", "roberta")]
)
@pytest.mark.quick_cases(1)
def test_distillation_gives_the_weights_of_the_formula(zoo, student, teacher):
    model = load(zoo, student)
    model.fit([(DataLoader(ROWS, 6), L.LayerwiseDistillationLoss(model, load(zoo, teacher)))], **SGD)
    plain, taught_by = (load(zoo, name.split()[0]) for name in (student, teacher))
    loss = L.LayerwiseDistillationLoss(plain, taught_by)
    steps = [lambda rows=rows: formula(loss, taught_by, rows, [0, 1, 2]) for rows in batches(ROWS, 6)]
    assert_same_training([weights(model)], reference.descend([plain], steps))


@pytest.mark.parametrize("kind", [L.GISTEmbedLoss, L.CachedGISTEmbedLoss])
@pytest.mark.parametrize(("student", "guide"), [("bert flash", "roberta"), ("bert", "roberta flash")])
@pytest.mark.quick_cases(2)
def test_a_guide_reads_each_text_on_its_own(zoo, kind, student, guide):
    rows = models.examples(16)
    model = load(zoo, student)
    plain = models.load(zoo)
    model.fit([(DataLoader(rows, 8), kind(model, load(zoo, guide), temperature=0.1))], **SGD)
    loss = L.GISTEmbedLoss(plain, models.load(zoo, "roberta"), temperature=0.1)
    steps = [lambda rows=rows: reference.loss_value(plain, loss, rows) for rows in batches(rows, 8)]
    assert_same_training([weights(model)], reference.descend([plain], steps))
