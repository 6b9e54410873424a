import os
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder
from torch.utils.data import DataLoader

from ..support.accelerators import fresh_state
from ..support.ranks import rank
from ..support.reference import weights
from ..support.spy import numbered


class Noting(torch.nn.MSELoss):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, scores, labels):
        self.seen += labels.tolist()
        return super().forward(scores, labels.float())


def test_unseeded_ranks_use_each_row_once_and_each_saves_the_same_model(two, zoo, tmp_path):
    def train():
        torch.seed()
        model, start = CrossEncoder(str(zoo / "bert-base"), num_labels=1), Path.cwd()
        os.chdir(tmp_path)  # stock's Trainer makes a folder here
        try:
            with fresh_state():
                model.fit(DataLoader(numbered(32), 4, shuffle=True), loss_fct=(loss := Noting()), warmup_steps=0)
        finally:
            os.chdir(start)
        model.save(str(tmp_path / f"at-second-{rank()}"))
        return loss.seen, weights(model)

    (first, trained), (second, _) = two.run(train)
    assert sorted(first + second) == list(range(32))
    for number in range(2):
        assert torch.equal(weights(CrossEncoder(str(tmp_path / f"at-second-{number}"))), trained)
