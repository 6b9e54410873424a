import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.accelerated.compression import export_onnx, fake_quantize, pruning, shrink
from sentence_transformers.sentence_transformer import modules

from ..onnx.test_runtimes import cosines, encode
from ..support import models
from ..support.models import WIDTH
from ..support.ranks import logged
from ..support.reference import weights

TEXTS = models.texts(100)
HELD_OUT = models.texts(50, seed=1)
IN_STOCK = [{"layers": 1}, {"intermediate_size": 20}, {"hidden_size": 16, "layers": [0]}]
IN_THIS_PACKAGE = [{"heads": 1}, {"hidden_size": 20, "heads": 2, "intermediate_size": 7}]


def teacher(zoo, kind="bert"):
    return models.load(zoo, kind).append(modules.Normalize())


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@pytest.mark.parametrize("sizes", IN_STOCK + IN_THIS_PACKAGE, ids=str)
@pytest.mark.quick_cases(3)
def test_a_smaller_copy_saves_loads_and_runs_in_the_pool(zoo, tmp_path, kind, sizes):
    model = teacher(zoo, kind)
    before = model.encode(HELD_OUT)
    student = shrink(model, TEXTS, **sizes)
    assert np.array_equal(model.encode(HELD_OUT), before)
    assert len(weights(student)) < len(weights(model))
    vectors = student.encode(HELD_OUT)
    assert vectors.shape == (50, WIDTH) and np.linalg.norm(vectors, axis=1) == pytest.approx(1)
    student.save(str(tmp_path), create_model_card=False)
    loaded = SentenceTransformer(str(tmp_path))
    assert ("accelerated" in (tmp_path / "modules.json").read_text()) == (sizes in IN_THIS_PACKAGE)
    assert np.array_equal(loaded.encode(HELD_OUT), vectors)
    np.testing.assert_allclose(encode(loaded, "torch" if kind == "bert" else "onnx", HELD_OUT), vectors, atol=1e-5)


@pytest.mark.slow
def test_stock_loads_what_transformers_can_express(zoo, tmp_path):
    student = shrink(shrink(teacher(zoo), TEXTS, heads=1), TEXTS, layers=1, intermediate_size=9, hidden_size=16)
    student.save(str(tmp_path))
    script = f"""
import numpy, sys, sentence_transformers as s
numpy.save("found.npy", s.SentenceTransformer(".").encode({HELD_OUT}))
assert "sentence_transformers.accelerated" not in sys.modules"""
    stock = {**os.environ, "SENTENCE_TRANSFORMERS_ACCELERATED": "0"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=stock, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), student.encode(HELD_OUT), atol=1e-5)


def test_what_has_no_effect_is_dropped_without_any(model):
    with torch.no_grad():
        for head, layer in enumerate(model.transformers_model.encoder.layer):
            layer.attention.self.value.weight[16 * head : 16 * head + 16] = 0  # constant, which a bias can replace
            layer.attention.self.value.bias += 1
            layer.output.dense.weight[:, head::2] = 0
    student = shrink(model, TEXTS, heads=1, intermediate_size=24)
    np.testing.assert_allclose(student.encode(HELD_OUT), model.encode(HELD_OUT), atol=1e-4)


def test_importance_beats_a_random_choice(model, monkeypatch):
    def likeness():
        return cosines(shrink(model, TEXTS, intermediate_size=16).encode(HELD_OUT), model.encode(HELD_OUT)).mean()

    measured = likeness()
    torch.manual_seed(0)
    monkeypatch.setattr(pruning, "top_indices", lambda scores, count: torch.randperm(len(scores))[:count].sort().values)
    assert measured > max(likeness() for _ in range(5))


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@pytest.mark.parametrize("sizes", [{"layers": [1]}, {"heads": 1}, {"intermediate_size": 20}], ids=str)
@pytest.mark.quick_cases(2)
def test_refitting_brings_the_copy_closer_on_other_texts(zoo, kind, sizes):
    model = models.load(zoo, kind)
    before = weights(model)
    expected = model.encode(HELD_OUT)
    cut, refitted = (shrink(model, TEXTS, refit=refit, **sizes).encode(HELD_OUT) for refit in (False, True))
    assert np.linalg.norm(refitted - expected) < 0.9 * np.linalg.norm(cut - expected)
    assert torch.equal(weights(model), before)


@pytest.mark.parametrize("texts", [TEXTS[:1], TEXTS[:1] * 50, TEXTS[:3], TEXTS[:6] * 9], ids=["1", "1s", "3", "6s"])
@pytest.mark.parametrize("sizes", [{"heads": 1}, {"intermediate_size": 20}], ids=str)
@pytest.mark.quick_cases(3)
def test_refitting_on_few_texts_does_no_harm(model, texts, sizes):
    expected = model.encode(HELD_OUT)
    cut, refitted = (shrink(model, texts, refit=refit, **sizes).encode(HELD_OUT) for refit in (False, True))
    assert np.linalg.norm(refitted - expected) < 1.05 * np.linalg.norm(cut - expected)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
@pytest.mark.quick_cases(1)
def test_the_callers_modes_change_nothing(zoo, mode):
    sizes = {"hidden_size": 16, "intermediate_size": 20, "refit": True}
    with mode():
        student = shrink(teacher(zoo), TEXTS, **sizes)
    assert torch.equal(weights(student), weights(shrink(teacher(zoo), TEXTS, **sizes)))
    assert all(parameter.requires_grad and not parameter.is_inference() for parameter in student.parameters())


def test_refitting_a_narrower_copy_aims_at_the_kept_dimensions(model):
    def states(each):
        return torch.cat(each.encode(HELD_OUT, output_value="token_embeddings"))[:, -16:]

    with mock.patch.object(pruning, "top_indices", lambda scores, count: torch.arange(len(scores))[-count:]):
        cut, refitted = (states(shrink(model, TEXTS, hidden_size=16, refit=each)) for each in (False, True))
    assert (refitted - states(model)).norm() < 0.9 * (cut - states(model)).norm()


def test_refitting_recovers_units_that_repeat_the_kept_ones(model):
    with torch.no_grad():
        for layer in model.transformers_model.encoder.layer:
            layer.intermediate.dense.weight[24:] = layer.intermediate.dense.weight[:24]
            layer.output.dense.weight[:, 24:] = 0.9 * layer.output.dense.weight[:, :24]
    expected = model.encode(HELD_OUT)
    with mock.patch.object(pruning, "top_indices", lambda scores, count: torch.arange(count)):
        cut, refitted = (shrink(model, TEXTS, intermediate_size=24, refit=each).encode(HELD_OUT) for each in (0, 1))
    assert np.linalg.norm(refitted - expected) < 0.05 * np.linalg.norm(cut - expected)


@pytest.mark.parametrize("texts", [TEXTS, [""]], ids=["many", "one without words"])
def test_refitting_an_uncut_model_in_training_mode_changes_nothing(zoo, texts):
    model = models.load(zoo, "dropout").train()
    torch.testing.assert_close(weights(shrink(model, texts, refit=True)), weights(model), atol=1e-4, rtol=0)
    assert all(module.training for module in model.modules())


@pytest.mark.slow
@pytest.mark.parametrize("count", [100, 9], ids=["many texts", "a rank without any"])
def test_refitting_on_ranks_gives_one_processs_student(three, zoo, count):
    def on_rank():
        return weights(shrink(teacher(zoo), TEXTS[:count], [1], intermediate_size=20, heads=1, refit=True))

    results = three.run(on_rank)
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], on_rank(), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_ranks_share_the_texts_and_get_one_processs_student(three, zoo):
    def on_rank():
        model = teacher(zoo)
        rows = []
        model.register_forward_pre_hook(lambda _, call: rows.append(len(call[0]["input_ids"])))
        return weights(shrink(model, TEXTS, hidden_size=16, intermediate_size=20)), sum(rows)

    results, rows = zip(*three.run(on_rank))
    expected, all_rows = on_rank()
    assert sum(rows) == all_rows and max(rows) < all_rows / 2
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 3}, "more than the model's 2"),
        ({"layers": [1, 0]}, "rising"),
        ({"heads": 0}, "heads"),
        ({"hidden_size": 64}, "hidden_size"),
        ({"hidden_size": 1}, "2 or more"),
        ({"intermediate_size": 2.5}, "intermediate_size"),
        ({"texts": []}, "texts"),
        ({"texts": ["bap", None]}, "row 1"),
    ],
)
def test_impossible_requests_are_refused_on_every_rank(two, zoo, options, message):
    errors = two.errors(lambda: shrink(models.load(zoo), **{"texts": TEXTS, **options}))
    assert all(isinstance(error, ValueError) and message in str(error) for error in errors)


@pytest.mark.parametrize(("kind", "head"), [(CrossEncoder, "SequenceClassification"), (SparseEncoder, "MaskedLM")])
def test_a_task_head_is_named_as_the_cause(zoo, tmp_path, kind, head):
    getattr(transformers, f"AutoModelFor{head}").from_pretrained(zoo / "bert-base").save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(zoo / "bert-base").save_pretrained(tmp_path)
    model = kind(str(tmp_path), device="cpu")
    with pytest.raises(ValueError, match=f"no task head; this {kind.__name__} holds a BertFor{head}"):
        shrink(model, TEXTS, layers=1)


def test_a_cross_encoder_has_no_export(zoo, tmp_path):
    model = CrossEncoder(str(zoo / "bert-base"), device="cpu")
    with pytest.raises(ValueError, match="A CrossEncoder gives scores"):
        export_onnx(model, tmp_path)
    with logged() as messages:
        fake_quantize(model)
    assert len(messages) == 1 and "CrossEncoder has no export" in messages[0]


def test_a_name_or_a_bare_network_is_no_model(model, tmp_path):
    for given in ("a/name", model.transformers_model):
        for function, *arguments in ((shrink, TEXTS), (fake_quantize,), (export_onnx, tmp_path)):
            with pytest.raises(TypeError, match=f"{function.__name__} takes a Sent.*not a {type(given).__name__}"):
                function(given, *arguments)


def test_a_bert_decoder_is_refused_as_a_decoder(model):
    model[0].config.is_decoder = True
    with pytest.raises(ValueError, match="is_decoder=True"):
        shrink(model, TEXTS, layers=1)


def test_other_models_are_refused(zoo):
    for model, message in ((models.load(zoo, "llama"), "is llama"), (fake_quantize(models.load(zoo)), "quantize")):
        with pytest.raises(ValueError, match=message):
            shrink(model, TEXTS, layers=1)
