from unittest import mock

import pytest
import torch
from sentence_transformers import InputExample
from sentence_transformers.accelerated.encoding.chunk_encoder import ChunkEncoder
from sentence_transformers.accelerated.encoding.options import EncodeOptions
from sentence_transformers.accelerated.modeling.architectures import PACKABLE
from sentence_transformers.accelerated.modeling.packing import attention
from sentence_transformers.accelerated.modeling.packing.attention import PackedMask
from sentence_transformers.accelerated.modeling.packing.microbatch import MicroBatchCosts
from sentence_transformers.accelerated.modeling.packing.packer import Packer
from sentence_transformers.accelerated.modeling.probe import warn_once
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ...support import models, reference
from ...support.models import of_architecture
from ...support.ranks import logged
from ...training.fit.test_fit import accelerator

TEXTS = [*models.texts(20, longest=100), "bap [PAD] dap", "bap", "dap"]


@pytest.mark.parametrize("name", sorted(PACKABLE))
@pytest.mark.quick_cases(5)
def test_every_packed_architecture_gives_stocks_vectors(zoo, tmp_path, name):
    model = of_architecture(zoo, tmp_path, name)
    assert Packer.checked(model) is not None
    assert ChunkEncoder(model).encode(TEXTS, EncodeOptions()) == pytest.approx(model.encode(TEXTS), abs=1e-5)


@pytest.mark.parametrize("name", ["deberta-v2", "roformer"])
def test_other_architectures_are_not_packed_and_stay_right(zoo, tmp_path, name):
    model = of_architecture(zoo, tmp_path, name)
    assert Packer.checked(model) is None
    assert ChunkEncoder(model).encode(TEXTS, EncodeOptions()) == pytest.approx(model.encode(TEXTS), abs=1e-5)


def test_eager_attention_is_not_packed(model):
    model.transformers_model.set_attn_implementation("eager")
    assert Packer.checked(model) is None
    with pytest.raises(TypeError, match="packed batch"):
        torch.add(torch.zeros(2, 2), PackedMask.of([1, 1], False, torch.device("cpu")))


def test_a_failed_probe_is_logged_once(model, monkeypatch):
    monkeypatch.setattr(attention, "_on_cpu", lambda inputs, *_, **__: attention.attention(*inputs))  # across texts
    warn_once.cache_clear()
    with logged() as messages:
        assert [Packer.checked(model), Packer.checked(model)] == [None, None]
    assert ["Packing is off for this bert model" in message for message in messages] == [True]


def test_a_repeated_text_is_encoded_once(model):
    encoder = ChunkEncoder(model)
    rows = []
    model.register_forward_pre_hook(lambda _, call: rows.append(len(call[0]["input_ids"])))
    found = encoder.encode(TEXTS * 3, EncodeOptions())
    assert sum(rows) == len(TEXTS)
    assert found == pytest.approx(model.encode(TEXTS * 3), abs=1e-5)


@pytest.mark.parametrize("way", ["usual", "adaptive layers", "attention as on a GPU"])
@pytest.mark.parametrize("kind", ["bert", "roberta", "llama", "mpnet"])
@pytest.mark.quick_cases(3)
def test_training_skips_the_padding_and_keeps_the_gradient(zoo, monkeypatch, kind, way):
    # For a model as tiny as this one, more passes would not pay.
    monkeypatch.setattr(MicroBatchCosts, "on_cpu", lambda *_, **__: MicroBatchCosts(overhead=8, max_tokens=300))
    monkeypatch.setattr(attention, "_SHORT", 12)
    if way == "attention as on a GPU":
        monkeypatch.setattr(attention, "_on_cpu", attention.attend_padded)
    rows = models.examples(32, 3)

    def build():
        model = models.load(zoo, kind)
        loss = L.MultipleNegativesRankingLoss(model)
        return model, L.AdaptiveLayerLoss(model, loss, -1) if way == "adaptive layers" else loss

    model, loss = build()
    masks = []
    table = model.transformers_model.get_input_embeddings()
    look_up = torch.nn.functional.embedding

    def spy(tokens, weight, *args, **kwargs):  # a hook or a replaced method would turn the speed-ups off
        if weight is table.weight and table.training:
            masks.append(tokens.flatten() != 0)
        return look_up(tokens, weight, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "embedding", spy)
    model.fit([(DataLoader(rows, batch_size=32), loss)], **reference.SGD)
    reference.assert_same_training([reference.weights(model)], reference.train(*build(), [rows]))
    assert torch.cat(masks).float().mean() > 0.9999


@pytest.mark.parametrize("by", ["accelerator", "user"])
@pytest.mark.quick_cases(1)
def test_a_compiled_model_trains_alike_and_comes_back_unmodified(zoo, by):
    model = models.load(zoo)
    rows = models.examples(8)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    if by == "user":
        model.compile(backend="eager")
    with accelerator(dynamo_backend="eager" if by == "accelerator" else "no") as made:
        model.fit([(DataLoader(rows, 4), L.CosineSimilarityLoss(model))], accelerator=made, **reference.SGD)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert "forward" not in vars(model.transformers_model)
    unmodified = models.load(zoo)
    expected = reference.train(unmodified, L.CosineSimilarityLoss(unmodified), reference.batches(rows, 4))
    reference.assert_same_training([reference.weights(model)], expected)


@pytest.mark.parametrize(
    "case",
    [
        "bert",
        pytest.param("roberta, checkpointed", marks=pytest.mark.slow),
        pytest.param("modernbert", marks=pytest.mark.slow),
        pytest.param("qwen3", marks=pytest.mark.slow),
        pytest.param("qwen3, checkpointed", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_compiling_packs_with_one_graph_for_all_lengths(zoo, tmp_path, case):
    name = case.partition(",")[0]
    graphs = []
    model, unmodified = (models.of_architecture(zoo, tmp_path, name) for _ in range(2))
    rows = [*models.examples(22), *(InputExample(texts=models.texts(2, row, 60), label=0.5) for row in range(4))]
    if "checkpointed" in case:
        model.gradient_checkpointing_enable()
    loss = L.CosineSimilarityLoss(model)
    loss.register_forward_hook(lambda *_: graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"]))
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with (
        accelerator(dynamo_backend="aot_eager") as made,
        mock.patch.object(Packer, "run", autospec=True, side_effect=Packer.run) as run,
    ):
        model.fit([(DataLoader(rows, 6), loss)], accelerator=made, **reference.SGD)
    assert sum(call.args[2]["input_ids"].ndim == 1 for call in run.mock_calls) == 5  # both columns at once
    # The `kernels` package breaks Qwen3's graph within an activation checkpoint. One piece turns dynamic in step 2.
    assert graphs[1:] == [graphs[1] if case == "qwen3, checkpointed" else 1] * 4
    assert model.transformers_model.config._attn_implementation == "sdpa"
    expected = reference.train(unmodified, L.CosineSimilarityLoss(unmodified), reference.batches(rows, 6))
    reference.assert_same_training([reference.weights(model)], expected)
