"""`fit` under DeepSpeed and FSDP gives the weights of one process."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.distributed import launcher
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader

from ...support import flash_stub, models
from ...support.accelerators import fresh_state
from ...support.models import WIDTH, examples
from ...support.ranks import ROOT, environment, free_port, logged
from ...support.reference import SGD, assert_same_training, batches, weights
from ...support.reference import train as plain_training
from ...support.sharding import BACK_ENDS, FP32_ACCUMULATION, JSON_CONFIG, sharding
from ..checkpoint.test_checkpoints import ADAM
from ..fit.test_bad_batches import with_nan
from ..fit.test_evaluation import Scripted
from ..fit.test_fit import accelerator

MAIN = ["zero2", "zero3", "fsdp2"]


def slow_except(back_ends, *kept):
    """Mark all back ends as slow but the `kept` ones."""
    return [name if name in kept else pytest.param(name, marks=pytest.mark.slow) for name in back_ends]


def mixed(model, size):
    """Even batches, ragged ones, and a tail of one row."""
    return [
        (
            DataLoader(examples(8, 3) + examples(9, lambda row: 2 + row % 3, seed=2), size),
            L.InBatchPlusHardNegativesLoss(model),
        ),
        (DataLoader(examples(17, label=lambda row: row % 3, seed=1), size), L.SoftmaxLoss(model, WIDTH, 3)),
    ]


def train(zoo, back_end, objectives=mixed, load=models.load, plugin=None, precision=None, **options):
    """With `back_end` None, the one-process reference."""
    settings = {"gradient_accumulation_steps": 2, "mixed_precision": precision}
    with sharding(back_end, plugin, **settings) if back_end else accelerator(**settings) as made:
        torch.manual_seed(0)
        model = load(zoo)
        pairs = objectives(model, 2 if back_end else 4)
        model.fit(pairs, accelerator=made, **{"max_grad_norm": 0.5, **options})
        assert model.encode(["bap"]).shape == (1, WIDTH)
    return weights(model, *(loss for _, loss in pairs))


def expected(zoo, objectives=mixed, load=models.load, **options):
    torch.manual_seed(0)
    model = load(zoo)
    return weights(model, *(loss for _, loss in objectives(model, 4))), train(zoo, None, objectives, load, **options)


CLIPPED_SGD = {**SGD, "max_grad_norm": 0.5}
DECAYING_ADAM = {**ADAM, "weight_decay": 1.0, "epochs": 2}


@pytest.mark.parametrize("options", [SGD, CLIPPED_SGD], ids=["sgd", "clipped"])
@pytest.mark.parametrize("back_end", slow_except(BACK_ENDS, "zero2", "fsdp2"))
def test_the_weights_are_those_of_one_process(two, zoo, back_end, options):
    assert_same_training(two.run(lambda: train(zoo, back_end, **options)), expected(zoo, **options))


@pytest.mark.parametrize("back_end", slow_except(BACK_ENDS, "fsdp2"))
def test_evaluation_best_model_checkpoint_and_resume(two, zoo, tmp_path, back_end):
    def whole_run():
        evaluator = Scripted([2, 1])

        def evaluate(model, **_):
            model.encode(models.texts(9))
            return evaluator(model)

        files = {"output_path": tmp_path / "best", "checkpoint_path": tmp_path, "checkpoint_save_steps": 3}
        return train(zoo, back_end, evaluator=evaluate, **files, **DECAYING_ADAM), evaluator.weights

    results, (evaluated, _) = zip(*two.run(whole_run))
    reference = expected(zoo, **DECAYING_ADAM)
    assert_same_training(results, reference)
    assert torch.equal(weights(SentenceTransformer(str(tmp_path / "best"))), evaluated[0])
    assert torch.equal(weights(SentenceTransformer(str(tmp_path / "checkpoint-12"))), evaluated[1])
    resume = {"resume_from_checkpoint": tmp_path / "checkpoint-3", **DECAYING_ADAM}
    for resumed in two.run(lambda: train(zoo, back_end, **resume)):
        assert torch.equal(resumed, results[0])
    assert_same_training([train(zoo, None, **resume)], reference)  # on one process, without sharding


@pytest.mark.slow
@pytest.mark.parametrize("back_end", MAIN)
def test_bad_batches_are_skipped_and_rolled_back(two, zoo, back_end):
    def objectives(model, size):
        rows = with_nan(9) + examples(8, label=lambda row: 50.0) + examples(16, seed=1)
        return [(DataLoader(rows, size), L.CosineSimilarityLoss(model))]

    options = {**ADAM, "rollback_on_spike": 20, "rollback_window": 1}
    with logged() as messages:
        reference = expected(zoo, objectives, **options)
    assert ["Skipping" in messages[0], "Rollback 1" in messages[1], len(messages)] == [True, True, 2]
    assert_same_training(two.run(lambda: train(zoo, back_end, objectives, **options)), reference)


@pytest.mark.slow
@pytest.mark.parametrize("back_end", MAIN)
def test_the_recipe_of_the_train_command_keeps_its_two_rates(two, zoo, back_end):
    from ...finetuning.test_training import measure_rates  # which needs extras that tests/gpu can do without

    def moves():
        model = models.load(zoo)
        with sharding(back_end, None) as made:
            return measure_rates(model, made)

    for found in two.run(moves):
        (table,) = (name for name in found if "word_embeddings" in name)
        assert (found.pop(table), max(found.values())) == pytest.approx((1e-3, 5e-5), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("back_end", MAIN)
def test_the_train_command_chooses_the_model_of_one_process(two, zoo, model, tmp_path, back_end):
    from sentence_transformers.accelerated.finetuning import Recipe, fine_tune

    from ...finetuning.helpers import learnable_pairs

    def train(name):
        fine_tune(zoo / "bert", learnable_pairs(), tmp_path / name, Recipe(epochs=2, learning_rate=3e-3))
        return weights(SentenceTransformer(str(tmp_path / name)))

    def train_sharded():
        with sharding(back_end, None) as made, mock.patch.object(launcher, "_default_accelerator", lambda: made):
            return train("sharded")

    assert_same_training(two.run(train_sharded), (weights(model), train("one")), tolerance=0.05)


def checkpointed(zoo):
    model = models.load(zoo)
    model.gradient_checkpointing_enable()
    return model


def with_lora(zoo):
    from peft import LoraConfig

    model = models.load(zoo)
    model.add_adapter(LoraConfig(r=4, target_modules=["query", "value"]))
    return model


def wrapped(model, size):
    loss = L.MatryoshkaLoss(model, L.MultipleNegativesRankingLoss(model), [WIDTH, 8])
    return [(DataLoader(examples(13, 3), size), loss)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [{"load": checkpointed}, {"load": with_lora}, {"objectives": wrapped}],
    ids=["recompute", "lora", "wrapped"],
)
@pytest.mark.parametrize("back_end", MAIN)
def test_variants(two, zoo, back_end, variant):
    assert_same_training(two.run(lambda: train(zoo, back_end, **variant, **SGD)), expected(zoo, **variant, **SGD))


@pytest.mark.slow
@pytest.mark.parametrize("back_end", MAIN)
def test_bf16_keeps_fp32_weights(two, zoo, back_end):
    def load_first():  # after the Accelerator, ZeRO-3 would have transformers load it in bf16
        model = models.load(zoo)
        return train(zoo, back_end, load=lambda _: model, precision="bf16", **CLIPPED_SGD)

    results = two.run(load_first)
    assert_same_training(results, expected(zoo, **CLIPPED_SGD), tolerance=0.1)


def with_fp32_accumulation(zoo, **options):
    return train(zoo, "zero1", plugin={"hf_ds_config": FP32_ACCUMULATION}, precision="bf16", **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [SGD, CLIPPED_SGD], ids=["sgd", "clipped"])
def test_zero_1_with_fp32_accumulation_gives_the_weights_of_one_process(two, zoo, options):
    results = two.run(lambda: with_fp32_accumulation(zoo, **options))
    assert_same_training(results, expected(zoo, **options), tolerance=0.1)


@pytest.mark.slow
def test_zero_1_with_fp32_accumulation_resumes(two, zoo, tmp_path):
    files = {"checkpoint_path": tmp_path, "checkpoint_save_steps": 3}
    results = two.run(lambda: with_fp32_accumulation(zoo, **files, **ADAM))
    resume = {"resume_from_checkpoint": tmp_path / "checkpoint-3", **ADAM}
    for resumed in two.run(lambda: with_fp32_accumulation(zoo, **resume)):
        assert torch.equal(resumed, results[0])
    assert_same_training([train(zoo, None, **resume)], (expected(zoo, **ADAM)[0], results[0]), tolerance=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("bad", ["loss", "gradient"])
def test_zero_1_with_fp32_accumulation_skips_what_is_not_finite(two, zoo, bad):
    class Spoiled(L.CosineSimilarityLoss):
        batch_scope = "process"

        def forward(self, features, labels):
            value = super().forward(features, labels.nan_to_num())
            if labels.isnan().any():
                return value + torch.nan if bad == "loss" else value + (value * 0).sqrt()
            return value

    def objectives(model, size):
        return [(DataLoader(with_nan(9), size), Spoiled(model))]

    def on_rank():
        with logged() as messages:
            return with_fp32_accumulation(zoo, objectives=objectives, **CLIPPED_SGD), messages

    results, (messages, _) = zip(*two.run(on_rank))
    assert [f"Skipping step 2: the {bad}" in message for message in messages] == [True]
    assert_same_training(results, expected(zoo, objectives, **CLIPPED_SGD), tolerance=0.1)


@pytest.mark.slow
def test_zero_evaluates_flash_attention_with_fp32_weights(two, zoo):
    def on_rank():
        model = flash_stub.load(zoo)
        options = {"evaluator": lambda model, **_: float(model.encode(["bap"]).sum()), **SGD}
        with sharding("zero2", mixed_precision="bf16") as made:
            model.fit([(DataLoader(examples(8), 2), L.CosineSimilarityLoss(model))], accelerator=made, **options)
        return weights(model)

    model = models.load(zoo)
    plain = plain_training(model, L.CosineSimilarityLoss(model), batches(examples(8), 4))
    assert_same_training(two.run(on_rank), plain, tolerance=0.1)


@pytest.mark.slow
def test_a_model_that_zero_3_loaded_in_bf16_keeps_what_it_learns(two, zoo):
    results = two.run(lambda: train(zoo, "zero3", precision="bf16", **CLIPPED_SGD))
    assert_same_training(results, expected(zoo, **CLIPPED_SGD), tolerance=0.1)


def tension(model, size):
    return [(DataLoader(examples(9, 1), size), L.ContrastiveTensionLossInBatchNegatives(model))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("back_end", "plugin", "objectives"),
    [("zero2", None, tension), ("fsdp2", {"activation_checkpointing": True}, mixed)],
)
def test_a_second_tower_and_the_plugins_recomputation(two, zoo, back_end, plugin, objectives):
    results = two.run(lambda: train(zoo, back_end, objectives, plugin=plugin, **SGD))
    assert_same_training(results, expected(zoo, objectives, **SGD))


def cached(model, size):
    return [(DataLoader(examples(13), size), L.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2))]


@pytest.mark.slow
@pytest.mark.parametrize("back_end", ["zero2-offload", "zero3", "fsdp2"])
def test_upstreams_gradient_caching(two, zoo, back_end):
    assert_same_training(two.run(lambda: train(zoo, back_end, cached, **SGD)), expected(zoo, cached, **SGD))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("back_end", "options", "message"),
    [
        ("zero3", {"objectives": tension}, "before you create the Accelerator"),
        ("fsdp2", {"objectives": tension}, "scalar parameters"),
        ("zero2", {"optimizer_class": torch.optim.Adafactor}, "optimizer_class must be"),
        ("zero2", {"plugin": {"gradient_clipping": 3.0}}, "max_grad_norm is 0.5"),
        (
            "zero3-json",
            {"plugin": {"hf_ds_config": {**JSON_CONFIG, "optimizer": {"type": "Adam"}}}},
            "Remove 'optimizer'",
        ),
    ],
)
def test_what_cannot_work_is_refused(two, zoo, back_end, options, message):
    assert all(message in str(error) for error in two.errors(lambda: train(zoo, back_end, **options)))


def test_a_plugin_that_the_accelerator_dropped_is_reported(two, zoo):
    def train_unsharded():
        with fresh_state(), mock.patch.dict(os.environ), logged() as messages:
            made = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
            model = models.load(zoo)
            model.fit(mixed(model, 8), accelerator=made, **SGD)
        return [message for message in messages if "FSDP was asked for" in message]

    assert list(map(len, two.run(train_unsharded))) == [1, 0]


SCRIPT = """
import os, sys, torch, deepspeed
from pathlib import Path
from sentence_transformers.accelerated.training.fit import loop
Loop = loop.TrainingLoop
from tests.training.backends.test_sharded import SGD, mixed, models, weights
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
used = Path(sys.argv[2]).with_name(f"used-{os.environ['RANK']}")  # a file each: the ranks' prints can interleave
Loop.train = lambda run, train=Loop.train: (used.write_text(type(run.backend).__name__), train(run))
model = models.load(Path(sys.argv[1]))
torch.manual_seed(0)
model.fit(mixed(model, 2), output_path=sys.argv[2], **SGD)
assert torch.equal(weights(models.load(Path(sys.argv[2]), "")), weights(model))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "back_end"), [("zero", "DeepSpeedBackend"), ("fsdp2", "FSDPBackend"), ("cpu", "DDPBackend")]
)
def test_the_launcher_alone_chooses_the_back_end(zoo, model, tmp_path, config, back_end):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    variables = environment(PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path]), CUDA_VISIBLE_DEVICES="")
    del variables["ACCELERATE_USE_CPU"]
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        ROOT / f"examples/configs/{config}.yaml",
    ]
    command += [
        "--num_processes=2",
        "--mixed_precision=no",
        f"--main_process_port={free_port()}",
        script,
        zoo,
        tmp_path / "m",
    ]
    subprocess.run(command, env=variables, check=True)
    assert [(tmp_path / f"used-{rank}").read_text() for rank in range(2)] == [back_end] * 2
    before = weights(model)
    torch.manual_seed(0)
    model.fit(mixed(model, 4), **SGD)
    assert_same_training([weights(models.load(tmp_path, "m"))], (before, weights(model)))
