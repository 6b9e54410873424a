import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from sentence_transformers.accelerated.compression import shrink
from sentence_transformers.sentence_transformer import losses as L
from torch import nn
from torch.utils.data import DataLoader

from ..support import models, reference
from ..support.models import examples
from ..support.ranks import logged
from ..support.reference import SGD, assert_same_training, batches, contrastive, weights
from ..training.backends import test_sharded as sharded
from ..training.checkpoint.test_checkpoints import run

Distil = L.LayerwiseDistillationLoss
ROWS = examples(13, lambda row: 1 + row % 2)
# DeepSpeed takes many seconds to import on each rank.
BACK_ENDS = [name if name == "fsdp2" else pytest.param(name, marks=pytest.mark.slow) for name in sharded.MAIN]


def pair(zoo, **sizes):
    torch.manual_seed(0)
    teacher = models.load(zoo)
    return shrink(teacher, models.texts(40), **sizes), teacher


def formula(loss, teacher, rows, layer_map, growth=1.0, power=2, scores=0.0):
    """One text at a time."""

    def outputs(model, text):
        features = model.preprocess([text])
        states = model.transformers_model(features["input_ids"], output_hidden_states=True).hidden_states
        return [state[0] for state in states], model(features)["sentence_embedding"][0]

    def distance(found, target, power=2):
        return ((found - target).abs().pow(power).sum(-1) / target.abs().pow(power).sum(-1)).mean()

    def softened_scores(all_outputs, number):
        others = [vector for _, vector in all_outputs]
        own = others.pop(number)
        return torch.stack([F.cosine_similarity(own, other, 0) / 0.1 for other in others]).softmax(0)

    texts = [text for row in rows for text in row.texts]
    ours = [outputs(loss.model, text) for text in texts]
    with torch.no_grad():
        theirs = [outputs(teacher, text) for text in texts]
    odds = [growth**layer for layer in range(len(layer_map))]
    total = 0
    for number, ((states, vector), (taught, target)) in enumerate(zip(ours, theirs)):
        for layer, depth in enumerate(layer_map):
            total = total + odds[layer] / sum(odds) * distance(loss.projections[layer](states[layer]), taught[depth])
        total = total + distance(vector, target, power)
        if scores and len(texts) > 1:
            q = softened_scores(ours, number)
            p = softened_scores(theirs, number)
            total = total + scores * (p * (p / q).log()).sum()
    return total / len(texts)


CASES = {
    "fewer layers": ({"layers": 1}, {}, {"layer_map": [0, 2]}),
    "narrower": (
        {"hidden_size": 16},
        {"layer_growth": 0.5, "embedding_distance": "l1", "score_weight": 2},
        {"layer_map": [0, 1, 2], "growth": 0.5, "power": 1, "scores": 2},
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.quick_cases(2)
def test_fit_gives_the_weights_of_the_formula(ranks, zoo, case):
    sizes, options, terms = CASES[case]

    def train():
        student, teacher = pair(zoo, **sizes)
        loss = Distil(student, teacher, **options)
        student.fit([(DataLoader(ROWS, 6 // ranks.size), loss)], **SGD)
        return weights(loss)

    student, teacher = pair(zoo, **sizes)
    loss = Distil(student, teacher, **options)
    steps = [lambda rows=rows: formula(loss, teacher, rows, **terms) for rows in batches(ROWS, 6)]
    assert_same_training(ranks.run(train), reference.descend([loss], steps))


@pytest.mark.parametrize("task", [L.InBatchPlusHardNegativesLoss, L.CoSENTLoss])
@pytest.mark.quick_cases(1)
def test_with_a_task_loss(two, zoo, task):
    rows = examples(13)

    def train():
        student, teacher = pair(zoo, layers=1)
        student.fit([(DataLoader(rows, 3), Distil(student, teacher, task_loss=task(student), task_weight=0.5))], **SGD)
        return weights(student)

    def step(rows):
        if task is L.CoSENTLoss:
            value = reference.loss_value(student, task(student), rows)
        else:
            value = contrastive(student, rows, True, True)
        return formula(Distil(student, teacher), teacher, rows, [0, 2]) + value / 2

    student, teacher = pair(zoo, layers=1)
    steps = [lambda rows=rows: step(rows) for rows in batches(rows, 6)]
    assert_same_training(two.run(train), reference.descend([student], steps))


def test_the_progressive_mode_adds_one_layer_at_a_time(zoo):
    def trained_parts(steps):
        student = models.load(zoo)
        network = student.transformers_model
        parts = [network.embeddings, *network.encoder.layer]
        before = list(map(weights, parts))
        teacher = models.load(zoo, "roberta")
        student.fit([(DataLoader(ROWS, 2), Distil(student, teacher, progressive_steps=2))], max_steps=steps, **SGD)
        return [not torch.equal(weights(part), old) for part, old in zip(parts, before)]

    assert [sum(trained_parts(steps)) for steps in range(1, 6)] == [1, 1, 2, 2, 3]
    with logged() as messages:
        assert trained_parts(4) == [True, True, False]
    assert "ends before step 5" in messages[0]


def everything(zoo, teacher="roberta"):
    def objectives(model, size):
        options = {"progressive_steps": 1, "score_weight": 1}
        mined = L.MinedTripletLoss(model, models.texts(30), samples=4)
        return [(DataLoader(examples(17), size), Distil(model, models.load(zoo, teacher), task_loss=mined, **options))]

    return objectives


@pytest.mark.slow
def test_resuming_is_exact_and_needs_the_same_teacher(two, zoo, tmp_path):
    whole, _ = two.run(run(zoo, everything(zoo), checkpoint_path=tmp_path, checkpoint_save_steps=1))
    resumed, _ = two.run(run(zoo, everything(zoo), resume_from_checkpoint=tmp_path / "checkpoint-1"))
    assert torch.equal(resumed, whole)
    with pytest.raises(ValueError, match="teacher"):
        run(zoo, everything(zoo, "bert"), resume_from_checkpoint=tmp_path / "checkpoint-1")()


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_on_sharded_back_ends(two, zoo, back_end):
    results = two.run(lambda: sharded.train(zoo, back_end, everything(zoo), **SGD))
    assert_same_training(results, sharded.expected(zoo, everything(zoo), **SGD))


def test_the_teacher_stays_out_of_the_run(zoo, tmp_path):
    student = models.load(zoo)
    teacher = models.load(zoo, "dropout")
    loss = Distil(student, teacher)
    before = weights(teacher)
    teacher.train()
    assert loss.train()(*student.smart_batching_collate(ROWS)).item() < 1e-9  # the same weights, and no dropout
    student.fit([(DataLoader(ROWS, 6), loss)], checkpoint_path=tmp_path, **SGD)
    assert torch.equal(weights(teacher), before) and all(p.grad is None for p in teacher.parameters())
    assert not any(module.training for module in teacher.modules())
    assert len(loss.state_dict()) == len(student.state_dict())
    for path in tmp_path.rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            assert not [key for key in file.keys() if "teacher" in key]  # noqa: SIM118


def test_a_student_with_a_lower_length_limit_has_its_teachers_tokenizer(zoo, model):
    student = models.load(zoo)
    student.max_seq_length = 6
    assert Distil(student, model)(*student.smart_batching_collate(ROWS)).item() < 1e-9
    assert (student.max_seq_length, model.max_seq_length) == (6, 128)


def test_another_tokenizer_teaches_the_vectors_only(model):
    teacher = models.by_formula()
    with pytest.raises(ValueError, match="tokenizers differ"):
        Distil(model, teacher)
    loss = Distil(model, teacher, hidden_weight=0)
    texts = [row.texts[0] for row in examples(5, 1)]
    assert isinstance(loss.output_projection, nn.Linear)
    found = loss.output_projection(torch.tensor(model.encode(texts)))
    target = torch.tensor(teacher.encode(texts))
    expected = ((found - target).square().sum(1) / target.square().sum(1)).mean()
    assert loss(*model.smart_batching_collate(examples(5, 1))).item() == pytest.approx(expected.item(), rel=1e-4)
