"""`max_minutes` ends a run in time, with its learning rate decayed."""

from unittest import mock

import pytest
from sentence_transformers.accelerated.curves import read_curves
from sentence_transformers.accelerated.distributed.launcher import rank
from sentence_transformers.accelerated.losses import GatheredInBatchNegativesLoss
from sentence_transformers.accelerated.training import time_limit
from torch.utils.data import DataLoader

from ..support import models


def test_all_ranks_take_the_steps_that_fit_by_the_main_processs_clock(two, zoo, tmp_path):
    def train():
        model = models.load(zoo)
        loss = GatheredInBatchNegativesLoss(model)
        evaluated = []
        seconds = iter(range(0, 10**6, 6 if rank() == 0 else 50))  # that each step takes
        with mock.patch.object(time_limit, "time", mock.Mock(monotonic=seconds.__next__)):
            model.fit(
                [(DataLoader(models.examples(200), 2), loss)],
                evaluator=lambda model, steps, **_: evaluated.append(steps) or 0.0,
                warmup_steps=0,
                max_minutes=1,
                logging_steps=1,
                output_path=tmp_path,
            )
        return evaluated

    assert two.run(train)[0] == [10]
    rates = read_curves(tmp_path)["train/lr"]
    assert list(rates) == list(range(1, 11))
    assert rates[10] == pytest.approx(2e-5 / 10)


def test_a_time_that_is_no_time_is_refused(model):
    with pytest.raises(ValueError, match="max_minutes must be"):
        model.fit([(DataLoader(models.examples(4), 2), GatheredInBatchNegativesLoss(model))], max_minutes=0)
