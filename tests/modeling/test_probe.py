import pytest
from sentence_transformers.accelerated.modeling.probe import Padding, padding_of
from sentence_transformers.sentence_transformer import modules

from ..support import models


@pytest.mark.parametrize(
    ("kind", "inert"), [("bert", True), ("roberta", True), ("llama", True), ("gpt2", False), ("convbert", False)]
)
def test_padding_is_dropped_only_where_it_changes_nothing(zoo, kind, inert):
    assert (padding_of(models.load(zoo, kind)) is Padding.INERT) == inert


def test_a_module_that_reads_padding_turns_it_off(model):
    model.insert(1, modules.CNN(models.WIDTH, out_channels=models.WIDTH, kernel_sizes=[3]))
    assert padding_of(model) is Padding.MATTERS
