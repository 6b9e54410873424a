"""`fit`'s checkpoints: whole or absent, and resumed to the same weights."""

import errno
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import stat
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.digests import digest_file
from sentence_transformers.base.sampler import DefaultBatchSampler
from sentence_transformers.sentence_transformer import losses as L
from sentence_transformers.sentence_transformer.modules import Dense
from torch.utils.data import DataLoader, SequentialSampler

from ...data.test_loaders import UPSTREAM, Endless
from ...support import models
from ...support.models import WIDTH, examples
from ...support.ranks import logged, rank
from ...support.reference import SGD, assert_same_training, weights
from ...support.spy import Spy, all_rows, numbered, watch
from ..fit.test_evaluation import Scripted
from ..fit.test_fit import accelerator

ADAM = {"warmup_steps": 2, "optimizer_params": {"lr": 1e-3, "eps": 1e-4}, "show_progress_bar": False}


def unseed():
    random.seed()
    np.random.seed()
    torch.seed()


def two_objectives(model, size):
    first = examples(22, 3)
    second = examples(30, label=lambda row: row % 3, seed=1)
    random.shuffle(first)
    return [
        (DataLoader(first, batch_size=size, shuffle=True), L.InBatchPlusHardNegativesLoss(model)),
        (DataLoader(second, batch_size=size, shuffle=True), L.SoftmaxLoss(model, WIDTH, 3)),
    ]


def run(zoo, make_objectives=two_objectives, size=2, kind="dropout", accumulation=1, **options):
    def train():
        unseed()
        model = models.load(zoo, kind)
        objectives = make_objectives(model, size)
        with accelerator(gradient_accumulation_steps=accumulation) as made, logged() as messages:
            model.fit(objectives, accelerator=made, **{**ADAM, "epochs": 2, **options})
        assert not [message for message in messages if "other rows" in message]
        pairs = objectives.values() if isinstance(objectives, dict) else objectives
        return weights(model, *(loss for _, loss in pairs))

    return train


def test_resuming_at_any_step_is_bit_identical(two, zoo, tmp_path):
    whole, _ = two.run(run(zoo, accumulation=2, checkpoint_path=tmp_path, checkpoint_save_steps=1))
    assert torch.equal(weights(SentenceTransformer(str(tmp_path / "checkpoint-12"))), whole[: -3 * (3 * WIDTH + 1)])
    for step in (1, 4, 6, 9, 12):
        for resumed in two.run(run(zoo, accumulation=2, resume_from_checkpoint=tmp_path / f"checkpoint-{step}")):
            assert torch.equal(resumed, whole), step


OTHER_DATA = {
    **{name: lambda model, size, make=make: [make(model, size)] for name, make in UPSTREAM.items()},
    "workers": lambda model, size: [
        (DataLoader(examples(20), size, True, num_workers=1, persistent_workers=True), L.CosineSimilarityLoss(model))
    ],
    "own generator": lambda model, size: [
        (DataLoader(examples(20), size, True, generator=torch.Generator().manual_seed(torch.seed() % 999)), Spy(model))
    ],
}


@pytest.mark.parametrize("name", OTHER_DATA)
@pytest.mark.quick_cases(2)
def test_loaders_with_a_state_resume_exactly_in_a_later_epoch(zoo, tmp_path, name):
    whole = run(zoo, OTHER_DATA[name], 4, checkpoint_path=tmp_path, checkpoint_save_steps=9, epochs=3)()
    assert torch.equal(
        run(zoo, OTHER_DATA[name], 4, resume_from_checkpoint=tmp_path / "checkpoint-9", epochs=3)(), whole
    )


def test_a_stream_resumes_without_tokenising_the_skipped_rows(zoo, model, tmp_path):
    def loader():
        return DataLoader(Endless(), batch_size=4)

    watch(zoo, loader, steps_per_epoch=3, checkpoint_path=tmp_path)()
    tokenised = []
    model.preprocess = lambda texts, stock=model.preprocess: tokenised.extend(texts) or stock(texts)
    spy = Spy(model)
    model.fit([(loader(), spy)], None, 2, 3, checkpoint_path=tmp_path, resume_from_checkpoint=True, **SGD)
    assert all_rows([spy.seen]) == list(range(12, 24))
    assert tokenised.count("bap") == 12


@pytest.mark.slow
def test_another_number_of_processes_reaches_the_same_weights(two, three, zoo, tmp_path):
    whole, _ = two.run(run(zoo, size=3, kind="bert", checkpoint_path=tmp_path, checkpoint_save_steps=5))
    start = {"kind": "bert", "resume_from_checkpoint": tmp_path / "checkpoint-5"}
    for resumed in (*three.run(run(zoo, size=2, **start)), run(zoo, size=6, **start)()):
        torch.testing.assert_close(resumed, whole, atol=2e-5, rtol=0)


@pytest.mark.slow
def test_another_global_batch_neither_skips_nor_repeats_a_row(two, three, zoo, tmp_path):
    def loader():
        return DataLoader(numbered(128), batch_size=8, shuffle=True)

    before = two.run(watch(zoo, loader, checkpoint_path=tmp_path, checkpoint_save_steps=1))
    after = three.run(watch(zoo, loader, epochs=2, resume_from_checkpoint=tmp_path / "checkpoint-4"))
    assert all_rows([*(seen[:4] for seen in before), *after]) == sorted(2 * list(range(128)))


def spied(zoo, folder, count=24, **options):
    return watch(zoo, lambda: DataLoader(numbered(count), batch_size=4), checkpoint_path=folder, **options)


DAMAGE = {
    "a short state": lambda folder: os.truncate(folder / "training_state.pt", 100),
    "changed weights": lambda folder: (folder / "model.safetensors").write_bytes(b"x"),
    "no manifest": lambda folder: (folder / "checkpoint.json").unlink(),
    "no configuration": lambda folder: (folder / "config.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.quick_cases(1)
def test_a_damaged_checkpoint_is_passed_over(zoo, tmp_path, damage):
    spied(zoo, tmp_path, checkpoint_save_steps=2, checkpoint_save_total_limit=2)()
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-4", "checkpoint-6"]
    DAMAGE[damage](tmp_path / "checkpoint-6")
    with pytest.raises(ValueError, match="is damaged"):
        spied(zoo, None, resume_from_checkpoint=tmp_path / "checkpoint-6")()
    with logged() as messages:
        assert all_rows([spied(zoo, tmp_path, resume_from_checkpoint=True)()]) == list(range(16, 24))
    assert "checkpoint-6' is damaged" in messages[0]


def test_the_newest_checkpoint_is_the_last_written(zoo, tmp_path):
    spied(zoo, tmp_path, checkpoint_save_steps=2)()
    spied(zoo, tmp_path, epochs=0.5, resume_from_checkpoint=tmp_path / "checkpoint-2")()
    assert all_rows([spied(zoo, tmp_path, resume_from_checkpoint=True)()]) == list(range(12, 24))


class Payload:
    def __reduce__(self):
        return print, ("unpickled",)


def test_what_cannot_be_continued_is_refused(zoo, tmp_path):
    spied(zoo, tmp_path)()
    folder = tmp_path / "checkpoint-6"

    def refused(message, train=None):
        with pytest.raises(Exception, match=message):
            (train or spied(zoo, tmp_path, resume_from_checkpoint=True))()

    refused("data length .*24 rows.*28 rows", spied(zoo, tmp_path, 28, resume_from_checkpoint=True))
    refused("trained parameters", run(zoo, kind="roberta", resume_from_checkpoint=folder))
    refused("no checkpoint at", spied(zoo, None, resume_from_checkpoint=tmp_path / "absent"))
    manifest = json.loads((folder / "checkpoint.json").read_text())
    torch.save(Payload(), folder / "training_state.pt")
    manifest["files"]["training_state.pt"] = digest_file(folder / "training_state.pt")
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    refused("Weights only load failed")
    (folder / "checkpoint.json").write_text(json.dumps({**manifest, "version": 99}))
    refused("Upgrade")
    (folder / "checkpoint.json").rename(folder / "trainer_state.json")
    refused("stock's Trainer.*SentenceTransformer.path.")


@pytest.mark.parametrize("key", ["course", "updater", "rollback", "evaluation", "meter", "journal"])
def test_a_state_that_lacks_a_part_is_refused(tmp_path, key):
    stored = shutil.copytree(Path(__file__).parents[2] / "stored" / "checkpoint-2", tmp_path / "stored")
    state = torch.load(stored / "training_state.pt")
    manifest = json.loads((stored / "checkpoint.json").read_text())
    del state["parts"][key]
    torch.save(state, stored / "training_state.pt")
    manifest["files"]["training_state.pt"] = digest_file(stored / "training_state.pt")
    (stored / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=f"lacks .'parts/{key}'"):
        train_by_formula(resume_from_checkpoint=stored)


@pytest.mark.parametrize("same_folder", [True, False])
def test_the_best_model_survives_a_resume(zoo, tmp_path, same_folder):
    first = Scripted([3, 1])
    spied(zoo, tmp_path / "steps", epochs=2, evaluator=first, output_path=tmp_path / "a")()
    output = tmp_path / ("a" if same_folder else "b")
    spied(zoo, tmp_path / "steps", epochs=3, evaluator=Scripted([2]), output_path=output, resume_from_checkpoint=True)()
    assert torch.equal(weights(SentenceTransformer(str(output))), first.weights[0])


@pytest.mark.parametrize(("number", "kind"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
@pytest.mark.quick_cases(1)
def test_a_signal_on_any_rank_writes_a_checkpoint_and_exits(two, zoo, tmp_path, number, kind):
    def objectives(model, size, signalled=False):
        def send(spy, *_):
            if signalled and rank() == 1 and len(spy.seen) == 3:
                os.kill(os.getpid(), number)
            if signalled and len(spy.seen) == 3:  # launchers signal the loader's workers too
                for worker in multiprocessing.active_children():
                    os.kill(worker.pid, number)

        torch.manual_seed(0)
        spy = Spy(model)
        spy.register_forward_hook(send)
        return [(DataLoader(numbered(24), batch_size=size, num_workers=1), spy)]

    errors = two.errors(run(zoo, lambda *given: objectives(*given, signalled=True), checkpoint_path=tmp_path))
    assert [type(error) for error in errors] == [kind, kind]
    assert os.listdir(tmp_path) == ["checkpoint-3"]
    resumed, _ = two.run(run(zoo, objectives, checkpoint_path=tmp_path, resume_from_checkpoint=True))
    assert torch.equal(resumed, two.run(run(zoo, objectives))[0])


@pytest.mark.parametrize("limit", [20_000, 200_000])  # too little for the model, or for the state
@pytest.mark.quick_cases(1)
def test_a_full_disk_leaves_the_earlier_checkpoint(zoo, tmp_path, limit):
    def train(epochs):
        options = {"checkpoint_path": tmp_path, "checkpoint_save_total_limit": 1, "resume_from_checkpoint": True}
        run(zoo, size=32, epochs=epochs, **options)()

    train(1)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*earlier checkpoints are intact"):
            train(2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert os.listdir(tmp_path) == ["checkpoint-2"]
    train(2)
    assert os.listdir(tmp_path) == ["checkpoint-4"]


def train_by_formula(model=None, **options):
    model = model or models.by_formula()
    loader = DataLoader(examples(12), batch_size=4, shuffle=True)
    torch.manual_seed(0 if "checkpoint_path" in options else 1)
    model.fit([(loader, L.CosineSimilarityLoss(model))], epochs=2, **ADAM, **options)
    return weights(model)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_checkpoint_of_each_format_resumes(tmp_path, version):
    stored = shutil.copytree(Path(__file__).parents[2] / "stored" / f"checkpoint-{version}", tmp_path / "stored")
    expected = weights(models.by_formula()), train_by_formula(checkpoint_path=tmp_path / "new")
    assert_same_training([train_by_formula(resume_from_checkpoint=stored)], expected)
    assert SentenceTransformer(str(stored)).encode(["bap"]).shape == (1, 4)


def test_a_run_of_format_2_goes_on_without_the_models_prompts_and_refuses_another_model():
    stored = Path(__file__).parents[2] / "stored" / "checkpoint-2"
    model = models.by_formula()
    model.prompts["query"] = "bap "
    expected = train_by_formula(resume_from_checkpoint=stored)
    assert torch.equal(train_by_formula(model, resume_from_checkpoint=stored), expected)
    other = models.by_formula()
    next(other.parameters()).data.neg_()
    with pytest.raises(ValueError, match="other weights"):
        train_by_formula(other, resume_from_checkpoint=stored)


def test_a_model_of_the_same_shape_is_not_mixed_in_silently(zoo, model, tmp_path):
    def resume(model, rows=None):
        with logged() as messages:
            loader = DataLoader(rows or numbered(24), batch_size=4)
            model.fit([(loader, Spy(model))], checkpoint_path=tmp_path, resume_from_checkpoint=True, **SGD)
        return " ".join(messages)

    spied(zoo, tmp_path)()
    assert "other" not in resume(SentenceTransformer(str(tmp_path / "checkpoint-6")))
    assert "nothing left to train" in resume(models.load(zoo))
    with pytest.raises(ValueError, match="other rows"):
        resume(models.load(zoo), models.examples(24, label=lambda row: -row))
    next(model.parameters()).data.neg_()
    with pytest.raises(ValueError, match="other weights"):
        resume(model)
    reordered = {token: number for number, token in enumerate(models.VOCABULARY[:5] + models.VOCABULARY[:4:-1])}
    model[0].processor = type(model.tokenizer)(vocab=reordered)
    with pytest.raises(ValueError, match="vocabulary"):
        resume(model)


@pytest.mark.parametrize("rates", [None, {"word_embeddings": 0}], ids=["all trained", "frozen word table"])
def test_other_starting_weights_are_noticed_in_any_layer_but_new_ones(zoo, tmp_path, rates):
    def resume(model):
        options = {"checkpoint_path": tmp_path, "resume_from_checkpoint": True, "learning_rates": rates, **SGD}
        with logged() as messages:
            model.fit([(DataLoader(models.examples(8), 4), L.CosineSimilarityLoss(model))], **options)
        return " ".join(messages)

    def fresh():
        model = models.load(zoo).append(Dense(WIDTH, 8))
        model.transformers_model.pooler.dense.reset_parameters()
        return model

    resume(fresh())
    assert "other weights" not in resume(fresh()) + resume(SentenceTransformer(str(tmp_path / "checkpoint-2")))
    changed = fresh()
    changed.transformers_model.encoder.layer[1].output.dense.weight.data[0, 0] += 1e-3
    with pytest.raises(ValueError, match="other weights"):
        resume(changed)


def test_a_better_model_saved_after_the_checkpoint_is_kept(zoo, tmp_path):
    first = Scripted([1, 3])
    options = {"epochs": 2, "output_path": tmp_path / "best"}
    spied(zoo, tmp_path, evaluator=first, checkpoint_save_steps=6, **options)()
    options |= {"resume_from_checkpoint": tmp_path / "checkpoint-6", "optimizer_params": {"lr": 0.1}}
    spied(zoo, None, evaluator=Scripted([2]), **options)()
    assert torch.equal(weights(SentenceTransformer(str(tmp_path / "best"))), first.weights[1])


class Stalling(Endless):
    def __iter__(self):
        yield from numbered(4)
        time.sleep(600)


def test_a_stuck_loader_worker_does_not_outlive_fit(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)  # how long torch waits for a worker
    watch(zoo, lambda: DataLoader(Stalling(), 4, num_workers=1), steps_per_epoch=1, checkpoint_path=tmp_path)()
    for worker in multiprocessing.active_children():
        worker.join(2)
    assert not multiprocessing.active_children()


def test_a_second_job_is_refused_and_a_killed_job_holds_no_lock(zoo, tmp_path):
    context = multiprocessing.get_context("fork")
    running = context.Event()
    worker_pid = context.Value("i")

    def wait_with_a_worker(*_):
        pid = os.fork()
        if pid != 0:
            worker_pid.value = pid
            running.set()
        time.sleep(120)

    options = {"evaluator": Scripted([0]), "evaluation_steps": 3, "callback": wait_with_a_worker}
    first = context.Process(target=spied(zoo, tmp_path, checkpoint_save_steps=2, **options))
    first.start()
    try:
        assert running.wait(60)
        with pytest.raises(RuntimeError, match="Another job is using the checkpoint_path"):
            spied(zoo, tmp_path, checkpoint_save_steps=1, checkpoint_save_total_limit=1)()
        first.kill()
        while first.is_alive():
            time.sleep(0.01)
        assert all_rows([spied(zoo, tmp_path, resume_from_checkpoint=True)()]) == list(range(8, 24))
        assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-6"]
    finally:
        first.kill()
        if worker_pid.value:
            os.kill(worker_pid.value, signal.SIGKILL)


def test_a_file_system_without_folder_fsync_or_locks_takes_checkpoints(zoo, tmp_path, monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    with logged() as messages:
        spied(zoo, tmp_path / "steps", output_path=tmp_path / "model")()
    assert "Cannot lock" in messages[0]
    saved = [SentenceTransformer(str(tmp_path / name)) for name in ("model", "steps/checkpoint-6")]
    assert torch.equal(*map(weights, saved))


def by_a_batch_sampler(**options):
    """How `checkpoint-1-sampler` was written, on 2 ranks."""
    model = models.by_formula()
    rows = numbered(24)
    sampler = DefaultBatchSampler(SequentialSampler(rows), batch_size=2, drop_last=False)
    spy = Spy(model)
    model.fit([(DataLoader(rows, batch_sampler=sampler), spy)], **SGD, **options)
    return spy.seen


def test_a_run_of_format_1_goes_on_with_its_batch_samplers_position(two, tmp_path):
    stored = Path(__file__).parents[2] / "stored" / "checkpoint-1-sampler"
    options = {"checkpoint_path": tmp_path, "checkpoint_save_steps": 1}
    assert all_rows(two.run(lambda: by_a_batch_sampler(resume_from_checkpoint=stored, **options))) == list(range(8, 24))
    again = two.run(lambda: by_a_batch_sampler(resume_from_checkpoint=tmp_path / "checkpoint-4"))
    assert all_rows(again) == list(range(16, 24))
