import pytest
from datasets import Dataset
from sentence_transformers import CrossEncoder
from sentence_transformers.accelerated import mine_negatives

from ..losses import test_false_negatives_and_teachers as scored
from ..mining.test_mining import assert_same
from ..support import models
from ..support.reference import SGD, assert_same_training
from .test_training import accelerator, fit


@pytest.mark.parametrize("name", ["all", "cached"])
def test_a_margin_and_a_teacher(gpus, zoo, name):
    def train():
        model = models.load(zoo)
        objective = scored.dataset_of(scored.ROWS), scored.loss_of(model, name)
        return fit(model, [objective], batch_size=6 // gpus.size, shuffle=False, **SGD)

    assert_same_training(gpus.run(train), scored.descended(zoo, name))


def test_mining_with_a_teacher(gpus, zoo, model, tmp_path):
    pairs = list(zip(models.texts(20, seed=1), models.texts(20, seed=2)))
    name = str(tmp_path / "teacher")
    models.cross_encoder(zoo, tmp_path / "base", initializer_range=0.5).save(name)

    def mine():
        with accelerator() as made:
            return mine_negatives(models.load(zoo), pairs, None, 3, name, accelerator=made).to_dict()

    expected = mine_negatives(model, pairs, None, 3, CrossEncoder(name, device="cpu"), devices=["cpu"])
    for rows in gpus.run(mine):
        assert_same(Dataset.from_dict(rows), expected)
