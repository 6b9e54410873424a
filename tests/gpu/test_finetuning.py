import pytest
import torch

from ..support import models
from ..support.devices import GPU
from ..support.reference import weights

pytest.importorskip("duckdb")
pytest.importorskip("semantic_text_splitter")
pytest.importorskip("matplotlib")


def test_every_gpu_trains_in_mixed_precision_and_the_chosen_model_is_saved(zoo, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.accelerated.finetuning import fine_tune

    from ..finetuning.helpers import QUICK, learnable_pairs

    model = models.load(zoo).to(GPU)
    result = fine_tune(model, learnable_pairs(), tmp_path, QUICK)
    assert result.change.mean > 0.1
    saved = SentenceTransformer(str(tmp_path), device="cpu")
    assert weights(saved).dtype == torch.float32
    assert torch.equal(weights(saved), weights(model.cpu()))
