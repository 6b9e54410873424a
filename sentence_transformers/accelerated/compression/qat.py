"""Quantization-aware training (QAT): `fake_quantize`."""

from __future__ import annotations

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer

from ..modeling.int8_scales import add_fake_quantization
from ..utils.checks import check_is_model
from ..utils.logging import logger


def fake_quantize(model: SentenceTransformer) -> SentenceTransformer:
    """Prepare the model, in place, for quantization-aware training (QAT) that matches its int8 export. Return it.

    The new parameters end in `_scale`. A model that was saved in this state and loaded again gets its scales back.
    """
    check_is_model("fake_quantize", model)
    if not isinstance(model[0], Transformer):
        raise ValueError(f"fake_quantize needs a model that begins with a Transformer, not {type(model[0]).__name__}.")
    if not add_fake_quantization(model[0].model):
        logger.warning("The model's int8 scales start anew, since the files that it was loaded from are not at hand.")
    if not isinstance(model, SentenceTransformer):
        logger.warning(f"export_onnx is for SentenceTransformer models, so this {type(model).__name__} has no export.")
    return model
