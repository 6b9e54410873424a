from unittest import mock

from sentence_transformers.accelerated.modeling import optimize as module
from sentence_transformers.accelerated.modeling.probe import Padding


def test_a_model_is_probed_once_and_again_only_after_a_change(model):
    with mock.patch.object(module, "padding_of", wraps=module.padding_of) as probe:
        assert [module.optimize(model).packs for _ in range(3)] == [True] * 3
        assert probe.call_count == 1
        model.tokenizer.padding_side = "left"  # BERT's positions then depend on the padding
        assert module.optimize(model).padding is Padding.MATTERS
        assert probe.call_count == 2
