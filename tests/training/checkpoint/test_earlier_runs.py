"""A run neither continues another run by mistake nor destroys its files, in `fit` and in the Trainer."""

import shutil
import uuid
from pathlib import Path

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses as L
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding
from torch.utils.data import DataLoader, Subset
from transformers import TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from ...support import models, trainers
from ...support.models import examples
from ...support.ranks import rank
from ...support.reference import SGD, assert_same_training, weights
from ...support.trainers import dataset_of
from ..fit.test_evaluation import Scripted
from ..trainer.test_trainer import building

ROWS = examples(40)
EDITED = [*ROWS[:4], *examples(1, seed=1), *ROWS[5:]]
COSINE = L.CosineSimilarityLoss
SAVING = {"save_strategy": "steps", "save_steps": 1}
DATA = {
    "Dataset": dataset_of,
    "transform": lambda rows: dataset_of(rows).with_transform(dict),
    "stream": lambda rows: dataset_of(rows).to_iterable_dataset(),
    "list": lambda rows: DataLoader(rows, 8),
    "other loader": lambda rows: DataLoader(Subset(rows, range(40)), 8),
}


def fit(model, data=None, **options):
    data = DataLoader(ROWS, 8) if data is None else data
    model.fit([(data, COSINE(model))], **{"batch_size": 8, "max_steps": 3, **SGD, **options})
    return weights(model)


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.quick_cases(2)
def test_fit_refuses_a_resume_with_one_other_row(zoo, tmp_path, kind):
    whole = fit(models.load(zoo), DATA[kind](ROWS), checkpoint_path=tmp_path, checkpoint_save_steps=2)
    resume = {"resume_from_checkpoint": tmp_path / "checkpoint-2"}
    with pytest.raises(ValueError, match="gives other rows"):
        fit(models.load(zoo), DATA[kind](EDITED), **resume)
    assert torch.equal(fit(models.load(zoo), DATA[kind](ROWS), **resume), whole)
    assert torch.isfinite(fit(models.load(zoo), DATA[kind](EDITED), resume_on_other_rows=True, **resume)).all()


@pytest.mark.parametrize("kind", ["Dataset", "transform", "stream"])
@pytest.mark.quick_cases(1)
def test_the_trainer_refuses_a_resume_with_one_other_row(two, zoo, tmp_path, kind):
    def train(rows, **options):
        return trainers.run(building(zoo, COSINE, lambda: DATA[kind](rows)), max_steps=3, **options)[1]

    whole = train(ROWS, folder=str(tmp_path), **SAVING)
    resume = str(tmp_path / "checkpoint-2")
    assert all("gives other rows" in str(error) for error in two.errors(lambda: train(EDITED, resume=resume)))
    assert torch.equal(train(ROWS, resume=resume), whole)


def test_a_stream_that_varies_a_column_at_random_is_compared_by_the_others(zoo, tmp_path):
    def train(rows, **options):
        def noisy():
            stream = DATA["stream"](rows)
            return stream.map(lambda row: {"text1": f"{row['text1']} {uuid.uuid4().hex[:4]}"}, features=stream.features)

        return trainers.run(building(zoo, COSINE, noisy), max_steps=3, **options)[1]

    train(ROWS, folder=str(tmp_path), **SAVING)
    assert torch.isfinite(train(ROWS, resume=str(tmp_path / "checkpoint-2"))).all()
    with pytest.raises(ValueError, match="gives other rows"):
        train(EDITED, resume=str(tmp_path / "checkpoint-2"))


def test_the_trainer_resumes_only_the_runs_own_model(zoo, tmp_path):
    def train(model, **options):
        given = {"model": model, "loss": COSINE(model), "train_dataset": dataset_of(ROWS)}
        return trainers.run(lambda: given, max_steps=3, **options)[1]

    trained = models.load(zoo)
    whole = train(trained, folder=str(tmp_path / "run"), **SAVING)
    resume = tmp_path / "run/checkpoint-1"
    moved = shutil.copytree(resume, tmp_path / "moved")
    for model in (trained, SentenceTransformer(str(moved)), SentenceTransformer(str(tmp_path / "run/checkpoint-2"))):
        assert torch.equal(train(model, resume=str(resume)), whole)
    other = models.load(zoo)
    other.transformers_model.encoder.layer[1].output.dense.weight.data[0, 0] += 1e-3
    with pytest.raises(ValueError, match="began from other weights"):
        train(other, resume=str(resume))
    with pytest.raises(ValueError, match="differs in its modules"):
        train(SentenceTransformer(modules=[models.load(zoo)[0], Pooling(models.WIDTH, "cls")]), resume=str(resume))


def test_a_static_model_resumes_from_scratch_but_not_from_another_saved_table(model, tmp_path):
    def train(seed, saved=False, **options):
        torch.manual_seed(seed)
        static = SentenceTransformer(modules=[StaticEmbedding(model.tokenizer, embedding_dim=8)], device="cpu")
        if saved:
            static.save(str(tmp_path / "other"))
            static = SentenceTransformer(str(tmp_path / "other"), device="cpu")
        given = {"model": static, "loss": COSINE(static), "train_dataset": dataset_of(ROWS)}
        return trainers.run(lambda: given, max_steps=2, **options)[1]

    whole = train(0, folder=str(tmp_path), **SAVING)
    resume = str(tmp_path / "checkpoint-1")
    assert torch.equal(train(1, resume=resume), whole)
    with pytest.raises(ValueError, match="began from other weights"):
        train(1, saved=True, resume=resume)


def test_a_new_head_or_added_tokens_are_not_another_model(zoo, tmp_path):
    def train(**options):
        torch.seed()
        model = CrossEncoder(str(zoo / "bert-base"), num_labels=1)
        model.tokenizer.add_tokens(["<new>"])
        model.transformers_model.resize_token_embeddings(len(model.tokenizer), mean_resizing=False)
        model.fit(DataLoader(ROWS[:16], 8), **SGD, **options)
        return weights(model)

    whole = train(checkpoint_path=tmp_path, checkpoint_save_steps=1)
    assert torch.equal(train(resume_from_checkpoint=tmp_path / "checkpoint-1"), whole)


def test_a_length_that_a_callback_set_survives_a_resume(two, zoo, tmp_path):
    def train(**options):
        model = models.load(zoo)

        def shorten(score, epoch, steps):
            if steps == 1:
                model.max_seq_length = 8

        return fit(model, evaluator=Scripted([1, 2, 3]), evaluation_steps=1, callback=shorten, **options)

    whole = two.run(lambda: train(checkpoint_path=tmp_path, checkpoint_save_steps=1))[0]
    assert torch.equal(two.run(lambda: train(resume_from_checkpoint=tmp_path / "checkpoint-2"))[1], whole)


def test_fit_does_not_start_anew_over_an_earlier_run(zoo, tmp_path):
    fit(models.load(zoo), checkpoint_path=tmp_path / "a")
    before = files_in(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for resume in (False, tmp_path / "b" / "checkpoint-3"):
        with pytest.raises(FileExistsError, match="resume_from_checkpoint=True"):
            fit(models.load(zoo), checkpoint_path=tmp_path / "a", resume_from_checkpoint=resume)
    assert files_in(tmp_path / "a") == before


def test_the_trainer_sets_an_earlier_run_aside(two, zoo, tmp_path):
    options = {"folder": str(tmp_path), "save_total_limit": 1, **SAVING}
    trainers.run(building(zoo, COSINE, ROWS), max_steps=3, **options)
    before = files_in(tmp_path)
    two.run(lambda: trainers.run(building(zoo, COSINE, EDITED), max_steps=2, **options))
    assert files_in(tmp_path / "earlier-run-1") == before
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_run_that_was_set_aside_keeps_its_own_best_model(zoo, tmp_path):
    def train(rows, **options):
        build = building(zoo, COSINE, rows, eval_dataset=dataset_of(ROWS))
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
        return trainers.run(
            build, folder=str(tmp_path), eval_strategy="steps", eval_steps=1, **SAVING, **best, **options
        )

    best = train(ROWS, max_steps=2)[1]  # the loss falls, so that is the model of step 1
    train(EDITED[::-1], max_steps=1)
    assert torch.equal(train(ROWS, max_steps=3, resume=str(tmp_path / "earlier-run-1/checkpoint-2"))[1], best)


def test_fit_removes_only_its_own_files(model, tmp_path):
    mine = [".checkpoint-notes/a.txt", "checkpoint-1/notes.txt", "checkpoint-3/notes.txt", "best/model.safetensors.bak"]
    for name in mine:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("mine")
    options = {"checkpoint_save_steps": 1, "checkpoint_save_total_limit": 1, "output_path": tmp_path / "best"}
    whole = fit(model, checkpoint_path=tmp_path, **options)
    assert all((tmp_path / name).read_text() == "mine" for name in mine)
    assert [path.name for path in (tmp_path / "checkpoint-1").iterdir()] == ["notes.txt"]
    assert torch.equal(fit(model, checkpoint_path=tmp_path, resume_from_checkpoint=True), whole)


class Notes(TrainerCallback):
    def on_evaluate(self, args, state, control, **_):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        folder.mkdir(exist_ok=True)
        (folder / "notes.txt").write_text("mine")


def test_the_trainer_keeps_a_callbacks_file_in_a_checkpoint(zoo, tmp_path):
    build = building(zoo, COSINE, ROWS, eval_dataset=dataset_of(ROWS[:8]), callbacks=[Notes()])
    options = {"folder": str(tmp_path), "max_steps": 3, "eval_strategy": "steps", "eval_steps": 1}
    whole = trainers.run(build, save_strategy="steps", save_steps=2, **options)[1]
    assert [(tmp_path / f"checkpoint-{step}" / "notes.txt").read_text() for step in (1, 2, 3)] == ["mine"] * 3
    (tmp_path / "checkpoint-3" / "trainer_state.json").unlink()
    assert torch.equal(trainers.run(build, resume=True, **options)[1], whole)


def signalled_at(event, step):
    """A callback that acts as SIGTERM does on the last rank, just before stock's callback looks for it."""

    class Trainer(trainers.SentenceTransformerTrainer):
        def train(self, **options):
            callback = next(each for each in self.callback_handler.callbacks if isinstance(each, JITCheckpointCallback))

            def signal(_, args, state, control, **__):
                if state.global_step == step and rank() == args.world_size - 1:
                    callback.jit_manager.is_checkpoint_requested = True

            self.callback_handler.callbacks.insert(0, type("Signal", (TrainerCallback,), {event: signal})())
            return super().train(**options)

    return Trainer


@pytest.mark.parametrize("kind", ["Dataset", "stream"])
@pytest.mark.parametrize(("event", "step"), [("on_step_begin", 1), ("on_pre_optimizer_step", 3), ("on_step_end", 2)])
@pytest.mark.quick_cases(2)
def test_a_checkpoint_on_a_signal_resumes_bit_for_bit(two, zoo, tmp_path, kind, event, step):
    build = building(zoo, COSINE, lambda: DATA[kind](ROWS[:24]), "dropout")
    options = {"folder": str(tmp_path), "batch": 4, "gradient_accumulation_steps": 2, "max_steps": 5}
    whole = two.run(lambda: trainers.run(build, **options)[1])[0]
    two.run(lambda: trainers.run(build, signalled_at(event, step), enable_jit_checkpoint=True, **options))
    assert [path.name for path in tmp_path.iterdir()] == [f"checkpoint-{step}"]
    assert not list(tmp_path.rglob("*incomplete*"))
    assert torch.equal(two.run(lambda: trainers.run(build, resume=True, **options)[1])[0], whole)


@pytest.mark.parametrize("first_run", [9, 3], ids=["killed later", "stopped at the stream's end"])
@pytest.mark.quick_cases(1)
def test_a_stream_resumes_after_an_epoch_without_evaluating_again(two, zoo, tmp_path, first_run):
    def shuffled():
        return DATA["stream"](ROWS[:20]).shuffle(seed=1)

    def train(max_steps=9, **more):
        build = building(zoo, COSINE, shuffled, eval_dataset=dataset_of(ROWS[:8]))
        plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
        before, after, log = trainers.run(build, max_steps=max_steps, eval_strategy="epoch", **plateau, **more)
        return (before, after), [entry["step"] for entry in log if "eval_loss" in entry]

    expected, evaluations = train()
    train(first_run, folder=str(tmp_path), save_strategy="epoch")
    results = two.run(lambda: train(resume=str(tmp_path / "checkpoint-3")))
    assert results[0][1] == evaluations == [3, 6, 9]
    assert_same_training([after for (_, after), _ in results], expected)
