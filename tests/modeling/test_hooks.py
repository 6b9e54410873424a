"""A user's hook sees the activations that it sees on stock."""

import numpy as np
import pytest
from sentence_transformers.accelerated.encoding.chunk_encoder import ChunkEncoder
from sentence_transformers.accelerated.encoding.options import EncodeOptions
from sentence_transformers.accelerated.modeling.probe import Padding, padding_of
from sentence_transformers.sentence_transformer import losses as L
from torch import nn
from torch.utils.data import DataLoader

from ..support import models, reference
from ..support.reference import SGD, assert_same_training, batches, weights

ROWS = models.examples(16)
TEXTS = models.texts(40, longest=100)


def centred(states):
    """Depends on which tokens share a row, and on the padding."""
    return states - states.mean(dim=1, keepdim=True) / 2


def inner(model):
    return model.transformers_model.encoder.layer[0].output.dense


def centre_tokens(_, call):
    call[0]["token_embeddings"] = centred(call[0]["token_embeddings"])


def replace_forward(model):
    unmodified = inner(model).forward
    inner(model).forward = lambda states: centred(unmodified(states))


def replace_the_first_modules_forward(model):
    def forward(features, unmodified=model[0].forward):
        output = unmodified(features)
        centre_tokens(None, [output])
        return output

    model[0].forward = forward


HOOKS = {
    "forward": lambda model: inner(model).register_forward_hook(lambda _, __, output: centred(output)),
    "pre": lambda model: inner(model).register_forward_pre_hook(lambda _, call: centred(call[0])),
    "backward": lambda model: inner(model).register_full_backward_pre_hook(lambda _, grads: (centred(grads[0]),)),
    "on pooling": lambda model: model[1].register_forward_pre_hook(centre_tokens),
    "replaced forward": replace_forward,
    "replaced forward of the first module": replace_the_first_modules_forward,
}


def hooked(zoo, name):
    model = models.load(zoo)
    HOOKS[name](model)
    return model


def fit(model, size, **options):
    model.fit([(DataLoader(ROWS, size), L.CosineSimilarityLoss(model))], **SGD, **options)
    return weights(model)


@pytest.mark.parametrize("name", HOOKS)
def test_training(two, zoo, name):
    model = hooked(zoo, name)
    expected = reference.train(model, L.CosineSimilarityLoss(model), batches(ROWS, 8))
    assert_same_training([fit(hooked(zoo, name), 8)], expected)
    assert_same_training(two.run(lambda: fit(hooked(zoo, name), 4)), expected)


@pytest.mark.parametrize("name", HOOKS)
def test_encoding(zoo, name):
    model = hooked(zoo, name)
    np.testing.assert_allclose(
        ChunkEncoder(model).encode(TEXTS[:32], EncodeOptions()), model.encode(TEXTS[:32]), atol=1e-5
    )


def test_a_hook_gets_no_probe_text_and_no_packed_row(model):
    rows = []
    inner(model).register_forward_hook(lambda _, __, output: rows.append(len(output)))
    ChunkEncoder(model).encode(TEXTS, EncodeOptions())
    assert rows == [32, 8]


def test_a_global_hook(model):
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert padding_of(model) is Padding.MATTERS


@pytest.mark.parametrize(
    "change",
    [HOOKS["forward"], lambda model: model.transformers_model.set_attn_implementation("eager")],
    ids=["hook", "eager attention"],
)
def test_a_change_by_a_callback_counts_from_the_next_step(zoo, model, change):
    def callback(score, epoch, step):
        if step == 1:
            change(model)

    result = fit(model, 8, evaluator=lambda *_, **__: 0.0, evaluation_steps=1, callback=callback)
    unmodified = models.load(zoo)
    before, _ = reference.train(unmodified, L.CosineSimilarityLoss(unmodified), [ROWS[:8]])
    change(unmodified)
    _, after = reference.train(unmodified, L.CosineSimilarityLoss(unmodified), [ROWS[8:]])
    assert_same_training([result], (before, after))


def test_an_encoder_stops_packing_when_a_hook_is_added(model):
    encoder = ChunkEncoder(model)
    rows = []
    inner(model).register_forward_hook(lambda _, __, output: rows.append(len(output)))
    encoder.encode(TEXTS, EncodeOptions())
    assert sum(rows) == len(TEXTS)


def test_the_hooks_of_transformers_cost_no_speed(model):
    model.gradient_checkpointing_enable()
    model.transformers_model(model.preprocess(["bap"])["input_ids"], output_hidden_states=True)
    assert any(module._forward_hooks for module in model.transformers_model.encoder.modules())
    assert padding_of(model) is Padding.INERT
