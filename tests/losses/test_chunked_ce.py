import pytest
import torch
import torch.nn.functional as F
from sentence_transformers.accelerated.losses import chunked_ce


@pytest.mark.parametrize("seed", range(8))
def test_chunks_equal_the_full_matrix(monkeypatch, seed):
    torch.manual_seed(seed)
    monkeypatch.setattr(chunked_ce, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunked_ce, "FEWEST_ROWS", 1 + seed)
    anchors, candidates = (torch.randn(rows, 6, dtype=torch.float64, requires_grad=True) for rows in (11, 17))
    targets = torch.randint(17, (11,))
    masked = torch.rand(11, 17) < 0.3
    chunked = chunked_ce.summed_cross_entropy(anchors * 50, candidates, targets, lambda rows: masked[rows].clone())
    logits = (anchors * 50 @ candidates.T).masked_fill(masked & ~F.one_hot(targets, 17).bool(), -torch.inf)
    full = F.cross_entropy(logits, targets, reduction="sum")
    torch.testing.assert_close(chunked, full)
    inputs = (anchors, candidates)
    torch.testing.assert_close(torch.autograd.grad(3 * chunked, inputs), torch.autograd.grad(3 * full, inputs))
