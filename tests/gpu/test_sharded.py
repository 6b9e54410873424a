import os
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.training.backends.sharded import ShardedBackend
from torch.utils.data import DataLoader

from ..losses.test_contrastive import BOTH, IN_BATCH
from ..support import models, reference
from ..support.accelerators import fresh_state
from ..support.counting import device_memory
from ..support.models import examples
from ..support.ranks import rank
from ..support.reference import SGD, assert_same_training, weights
from ..support.sharding import BACK_ENDS, sharding
from ..training.backends.test_sharded import CLIPPED_SGD, DECAYING_ADAM, MAIN, expected, train
from .test_training import ROWS, expected_in_batch


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_the_weights_are_those_of_one_cpu_process(pair, zoo, back_end):
    assert_same_training(pair.run(lambda: train(zoo, back_end, **CLIPPED_SGD)), expected(zoo, **CLIPPED_SGD))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("back_end", MAIN)
def test_mixed_precision(pair, zoo, back_end, precision):
    def load_first():  # after the Accelerator, ZeRO-3 would have transformers round the weights while loading
        model = models.load(zoo)
        return train(zoo, back_end, load=lambda _: model, precision=precision, **CLIPPED_SGD)

    results = pair.run(load_first)
    assert_same_training(results, expected(zoo, **CLIPPED_SGD), tolerance=0.15 if precision == "bf16" else 0.03)


@pytest.mark.parametrize("back_end", MAIN)
def test_checkpoints_resume_sharded_and_on_a_cpu(pair, zoo, tmp_path, back_end):
    files = {"output_path": tmp_path / "model", "checkpoint_path": tmp_path, "checkpoint_save_steps": 3}
    results = pair.run(lambda: train(zoo, back_end, **files, **DECAYING_ADAM))
    wanted = expected(zoo, **DECAYING_ADAM)
    assert_same_training(results, wanted)
    saved = weights(SentenceTransformer(str(tmp_path / "model"), device="cpu"))
    assert torch.equal(saved, results[0][: len(saved)])
    resume = {"resume_from_checkpoint": tmp_path / "checkpoint-3", **DECAYING_ADAM}
    assert_same_training(pair.run(lambda: train(zoo, back_end, **resume)), wanted)
    assert_same_training([train(zoo, None, **resume)], wanted)


@pytest.mark.parametrize("back_end", MAIN)
def test_pieces(pair, zoo, back_end):
    def objectives(model, size):
        return [(DataLoader(examples(19, 3), 2 * size), BOTH(model, mini_batch_size=2))]

    assert_same_training(pair.run(lambda: train(zoo, back_end, objectives, **SGD)), expected(zoo, objectives, **SGD))


def test_an_fsdp_launch_serves_a_second_fit_and_a_later_accelerator(pair, zoo):
    def on_rank():
        model = models.load(zoo)
        with fresh_state(device_too=True), mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true", FSDP_VERSION="2"):
            for rows in (ROWS[:8], ROWS[8:]):
                model.fit([(DataLoader(rows, 4), IN_BATCH(model, temperature=0.5))], **SGD)
            assert Accelerator().state.fsdp_plugin.fsdp_version == 2
        return weights(model)

    assert_same_training(pair.run(on_rank), expected_in_batch(zoo))


# The optimizer's share is left out, so that the peak is that of the weights.
SMALL_BUFFERS = {
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 50_000, "offload_optimizer": {"device": "cpu"}},
    "train_batch_size": "auto",
}


@pytest.mark.parametrize("back_end", ["fsdp2", "zero3"])
def test_a_model_on_the_cpu_is_sharded_before_it_moves_and_may_be_too_large_to_move(pair, zoo, tmp_path, back_end):
    shape = {"num_hidden_layers": 12, "intermediate_size": 4096}
    models.of_architecture(zoo, tmp_path / "base", "bert", **shape).save(str(tmp_path / "bert"))

    def on_rank():
        model = models.load(tmp_path)
        peaks = []
        places = []
        loss = IN_BATCH(model)
        size = sum(parameter.nbytes for parameter in model.parameters())
        evaluator = {"evaluator": lambda model, **_: places.append(model.device.type) or 1.0}
        empty = ShardedBackend.empty_the_users_model
        move = torch.nn.ModuleDict.to

        def no_room(root, device):
            if rank() == 1:
                raise torch.OutOfMemoryError("out of memory")
            return move(root, device)

        with (
            sharding(back_end, {"hf_ds_config": SMALL_BUFFERS} if back_end == "zero3" else None) as made,
            device_memory() as peak,
            mock.patch.object(ShardedBackend, "empty_the_users_model", lambda it: peaks.append(peak()) or empty(it)),
            mock.patch.object(torch.nn.ModuleDict, "to", no_room),
        ):
            model.fit(
                [(DataLoader(ROWS[:4], 2), loss)], accelerator=made, output_path=tmp_path / "out", **evaluator, **SGD
            )
        return peaks[0] / size, places, model.device.type, weights(model)

    peaks, (places, _), ends, results = zip(*pair.run(on_rank))
    assert max(peaks) < 0.75
    assert (places, ends) == (["cpu"], ("cpu", "cpu"))
    plain = models.load(tmp_path)
    assert_same_training(
        [*results, weights(models.load(tmp_path, "out"))], reference.train(plain, IN_BATCH(plain), [ROWS[:4]])
    )
