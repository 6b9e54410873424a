import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.compression import export_onnx, fake_quantize
from sentence_transformers.accelerated.modeling.fake_quant import row_scales, simulate_quantization
from sentence_transformers.sentence_transformer.losses import LayerwiseDistillationLoss
from torch.utils.data import DataLoader

from ..onnx.test_runtimes import cosines, encode
from ..support import models
from ..support.reference import SGD, assert_same_training, weights

TEXTS = models.texts(60, longest=8)
INPUTS = ["input_ids", "attention_mask"]


def with_learned_scales(model):
    torch.manual_seed(0)
    for name, parameter in fake_quantize(model).named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(-0.4, 0.2)
    return model


def typical_error(first, second):
    """Rounding can tip a value over to the next integer, in a few texts."""
    return np.median(np.abs(first - second).max(axis=1))


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_simulation_computes_what_the_export_does(zoo, kind):
    exact = models.load(zoo, kind).encode(TEXTS)
    model = with_learned_scales(models.load(zoo, kind))
    assert typical_error(model.encode(TEXTS), exact) > 1e-2
    assert typical_error(model.encode(TEXTS), encode(model, "onnx-int8", TEXTS)) < 1e-5
    with pytest.raises(ValueError, match="fake_quantize"):
        encode(model, "onnx")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_simulation_works_in_half_precision(zoo, model, dtype):
    halved = fake_quantize(models.load(zoo).to(dtype))  # the padding's row of the word table is all 0
    assert cosines(halved.encode(TEXTS).astype(float), fake_quantize(model).encode(TEXTS)).min() > 0.99
    row = torch.tensor([[1e-6, -3e-6, 0], [0, 0, 0]], dtype=dtype)
    torch.testing.assert_close(simulate_quantization(row, row_scales(row, 127), -127, 127), row, rtol=0.02, atol=0)


def test_the_scales_train_alone_and_then_everything(two, zoo, tmp_path):
    def train(size, **rates):
        model = fake_quantize(models.load(zoo))
        loss = LayerwiseDistillationLoss(model, models.load(zoo))
        model.fit([(DataLoader(models.examples(8, 1), size), loss)], learning_rates={"_scale": 30, **rates}, **SGD)
        return weights(model)

    model = fake_quantize(models.load(zoo))
    scales = torch.cat([torch.full((p.numel(),), name.endswith("_scale")) for name, p in model.named_parameters()])
    alone = train(8, **{"*": 0})
    assert torch.equal(alone[~scales], weights(model)[~scales]) and (alone[scales] != 0).all()
    assert_same_training(two.run(lambda: train(4, **{"*": 0})), (weights(model), alone), tolerance=0.05)
    assert (train(8)[~scales] != weights(model)[~scales]).any()


def test_a_saved_model_loads_in_fp32_and_gets_its_scales_back(zoo, model, tmp_path):
    prepared = with_learned_scales(models.load(zoo))
    prepared.save(str(tmp_path), create_model_card=False)
    loaded = SentenceTransformer(str(tmp_path))
    assert np.array_equal(loaded.encode(TEXTS), model.encode(TEXTS))
    for runtime in ("onnx-int8", export_onnx(loaded, tmp_path / "onnx", int8=True)):
        assert typical_error(encode(loaded, runtime, TEXTS), prepared.encode(TEXTS)) < 1e-5
    assert np.array_equal(loaded.encode(TEXTS), model.encode(TEXTS))
    moved = SentenceTransformer(str(tmp_path))
    moved[0].model.name_or_path = str(tmp_path / "gone")
    with pytest.raises(ValueError, match="scales that it learned are not at hand"):
        export_onnx(moved, tmp_path / "onnx", int8=True)
    assert np.array_equal(fake_quantize(fake_quantize(loaded)).encode(TEXTS), prepared.encode(TEXTS))


@pytest.mark.parametrize("int8", [False, True])
def test_an_export_runs_in_plain_onnx_runtime_and_in_the_pool(model, tmp_path, int8):
    model.max_seq_length = 6
    texts = ["bap", *TEXTS]
    path = export_onnx(fake_quantize(model) if int8 else model, tmp_path / "out", int8=int8)
    assert [each.name for each in path.parent.glob("*.onnx*")] == ["model.onnx"]
    batch = tokenizers.Tokenizer.from_file(str(path.with_name("tokenizer.json"))).encode_batch(texts)
    feeds = {"input_ids": [each.ids for each in batch], "attention_mask": [each.attention_mask for each in batch]}
    (plain,) = onnxruntime.InferenceSession(path).run(None, feeds)
    assert typical_error(plain, model.encode(texts)) < 1e-5
    assert typical_error(encode(model, path, texts), plain) < 1e-5
    model.transformers_model.get_input_embeddings().weight.data[-1] += 1e-3
    with pytest.raises(ValueError, match="other weights"):
        encode(model, path)


@pytest.mark.parametrize("neighbour", ["config.json", "first.onnx"])
def test_an_export_spares_the_tokenizer_of_another_model_in_the_folder(model, tmp_path, neighbour):
    def content():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    if neighbour == "config.json":
        model.save(str(tmp_path), create_model_card=False)
    else:
        export_onnx(model, tmp_path / neighbour)
    export_onnx(model, tmp_path)
    before = content()
    words = models.VOCABULARY[:5] + models.VOCABULARY[:4:-1]
    model.max_seq_length = 20
    with pytest.raises(ValueError, match=f"another tokenizer, which {neighbour} needs"):
        export_onnx(model, tmp_path)
    model.tokenizer.__init__(vocab={word: n for n, word in enumerate(words)}, model_input_names=INPUTS)
    model.max_seq_length = 128
    with pytest.raises(ValueError, match=f"another tokenizer, which {neighbour} needs"):
        export_onnx(model, tmp_path)
    assert content() == before
    (tmp_path / neighbour).unlink()
    export_onnx(model, tmp_path)
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).token_to_id(words[5]) == 5


def test_errors_name_only_options_that_the_caller_has(zoo, model, tmp_path):
    with pytest.raises(ValueError, match=r"not StaticEmbedding\.$"):
        export_onnx(models.by_formula(), tmp_path)
    with pytest.raises(ValueError, match=r"Pass int8=True\.$"):
        export_onnx(fake_quantize(model), tmp_path)
    with pytest.raises(ValueError, match="Pass runtime='onnx-int8'"):
        encode(model, "onnx")
    with pytest.raises(ValueError, match="GPT2Model has none"):
        fake_quantize(models.load(zoo, "gpt2"))
