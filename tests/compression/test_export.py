"""An exported graph and its tokenizer give the vectors of `encode`, or the export is refused."""

from unittest import mock

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.compression import export_onnx, refitting, shrink
from sentence_transformers.accelerated.digests import item_id
from sentence_transformers.sentence_transformer import modules

from ..modeling.tokenizing.test_tokenizing import with_chat_template
from ..onnx.test_runtimes import encode
from ..support import models

TEXTS = [*models.texts(9), "", "bap " * 200]


def exported_vectors(path, texts):
    batch = tokenizers.Tokenizer.from_file(str(path.with_name("tokenizer.json"))).encode_batch(texts)
    feeds = {"input_ids": [each.ids for each in batch], "attention_mask": [each.attention_mask for each in batch]}
    assert dict(transformers.AutoTokenizer.from_pretrained(path.parent)(texts, padding=True, truncation=True)) == feeds
    return onnxruntime.InferenceSession(path).run(None, feeds)[0]


def with_default_prompt(model):
    model.prompts["own"] = "dap fit: "
    model.default_prompt_name = "own"


CHANGES = {
    "chat template": with_chat_template,
    "default prompt": with_default_prompt,
    "both": lambda model: with_default_prompt(with_chat_template(model)),
    "processing_kwargs": lambda model: model[0].processing_kwargs.update(
        text={"max_length": 9, "add_special_tokens": False}
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_tokenizer_carries_what_the_model_does_to_a_text(model, tmp_path, change):
    CHANGES[change](model)
    np.testing.assert_allclose(exported_vectors(export_onnx(model, tmp_path), TEXTS), model.encode(TEXTS), atol=1e-4)


def test_the_tokenizer_keeps_do_lower_case_when_it_is_loaded(zoo, tmp_path):
    first = modules.Transformer(str(zoo / "bert"), do_lower_case=True, processor_kwargs={"do_lower_case": False})
    model = SentenceTransformer(modules=[first, modules.Pooling(first.get_embedding_dimension())], device="cpu")
    texts = [text.upper() for text in TEXTS]
    np.testing.assert_allclose(exported_vectors(export_onnx(model, tmp_path), texts), model.encode(TEXTS), atol=1e-4)


def test_the_graph_keeps_truncate_dim_and_a_pool_can_still_ask_for_more(model, tmp_path):
    model.truncate_dim = 8
    path = export_onnx(model, tmp_path)
    np.testing.assert_allclose(exported_vectors(path, TEXTS), model.encode(TEXTS), atol=1e-4)
    wider = model.encode(TEXTS, truncate_dim=20)
    np.testing.assert_allclose(encode(model, path, TEXTS, truncate_dim=20), wider, atol=1e-4)


class Doubling(SentenceTransformer):
    def encode(self, inputs, **options):
        return 2 * super().encode(inputs, **options)


IMPOSSIBLE = {
    "chat template for every text": lambda model: with_chat_template(
        model, "{{ messages[0].content }} {{ messages[0].content }}"
    ),
    "For 'query'": lambda model: with_chat_template(model).prompts.update(query="dap "),
    "default prompt too": lambda model: (with_default_prompt(model), model.prompts.update(query="bap ")),
    "own preprocess": lambda model: setattr(model, "preprocess", lambda *a, f=model.preprocess, **k: f(*a, **k)),
    "own encode": lambda model: setattr(model, "__class__", Doubling),
}


@pytest.mark.parametrize("cause", IMPOSSIBLE)
@pytest.mark.quick_cases(2)
def test_what_no_tokenizer_can_carry_is_refused_with_a_way_out(model, tmp_path, cause):
    IMPOSSIBLE[cause](model)
    with pytest.raises(ValueError, match=f"{cause}.*tokenizer=False"):
        export_onnx(model, tmp_path)
    assert not list(tmp_path.iterdir())
    path = export_onnx(model, tmp_path, tokenizer=False)
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_allclose(encode(model, path, TEXTS), model.encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_precision_model_is_shrunk_in_fp32(zoo, dtype):
    halved = models.load(zoo).to(dtype)
    texts = models.texts(40)
    sizes = {"intermediate_size": 20, "heads": 1, "refit": True}
    expected = shrink(models.load(zoo).to(dtype).float(), texts, **sizes).to(dtype)
    torch.testing.assert_close(shrink(halved, texts, **sizes).state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_shrink_measures_texts_with_the_default_prompt(zoo, model):
    texts = models.texts(16)
    expected = shrink(models.load(zoo), [f"dap fit: {text}" for text in texts], layers=[1], refit=True)
    with_default_prompt(model)
    with mock.patch.object(refitting, "item_id", lambda text: item_id(f"dap fit: {text}")):  # the same two folds
        found = shrink(model, texts, layers=[1], refit=True)
    torch.testing.assert_close(found.state_dict(), expected.state_dict())
