import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize

from ..support import models
from ..support.ranks import rank
from ..support.reference import weights


def own_model(zoo):
    PartialState(cpu=True)
    torch.manual_seed(rank())
    model = models.load(zoo).append(Dense(models.WIDTH, 8)).append(Normalize())
    next(model.parameters()).data += rank()
    return model


def test_every_rank_leaves_a_whole_model_in_a_folder_of_its_own(two, zoo, tmp_path):
    def save():
        model = own_model(zoo)
        model.save(str(tmp_path / f"at-second-{rank()}"))
        return weights(model)

    for number, expected in enumerate(two.run(save)):
        assert torch.equal(weights(SentenceTransformer(str(tmp_path / f"at-second-{number}"))), expected)


@pytest.mark.parametrize("order", [[0, 1], [1, 0], [None]], ids=["main first", "main last", "together"])
def test_ranks_that_save_to_one_folder_leave_the_main_processs_model(two, zoo, tmp_path, order):
    def save():
        model = own_model(zoo)
        for turn in 2 * order:
            if turn in (None, rank()):
                model.save_pretrained(str(tmp_path))
                assert len(SentenceTransformer(str(tmp_path))) == 4
            dist.barrier()
        return weights(model)

    expected, _ = two.run(save)
    assert torch.equal(weights(SentenceTransformer(str(tmp_path))), expected)
    assert not list(tmp_path.glob(".*"))
