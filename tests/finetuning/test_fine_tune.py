"""`fine_tune` gives one model on any number of processes, resumes, and spares the user's files."""

import json
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.finetuning import Recipe, fine_tune
from sentence_transformers.accelerated.finetuning.run.folder import RunFolder
from sentence_transformers.accelerated.finetuning.training.fit_call import train_model
from sentence_transformers.sentence_transformer import modules

from ..support import models
from ..support.corpora import write
from ..support.reference import assert_same_training, weights
from .helpers import ONE_STEP, PAIRS, PASSAGES, QUERIES, Stop, patch_training, stop_after_training, write_beir_folder


@pytest.mark.quick_cases(1)
def test_ranks_train_the_model_of_one_process(ranks, zoo, model, saved_teacher, tmp_path):
    def train(name):
        trained = models.load(zoo)
        recipe = Recipe(epochs=1, batch_size=8, num_negatives=2, learning_rate=1e-3, select="last")
        fine_tune(trained, PAIRS, tmp_path / name, recipe, teacher=saved_teacher)
        return weights(trained)

    on_ranks = ranks.run(lambda: train("ranks"))
    assert_same_training(on_ranks, (weights(model), train("one")), tolerance=0.05)  # Adam magnifies rounding


@pytest.mark.slow
def test_the_passage_prompt_is_used_once_and_saved_as_the_document_prompt(zoo, tmp_path):
    queries = {f"q{n}": query for n, query in enumerate(QUERIES[:9])}
    beir = write_beir_folder(tmp_path / "beir", queries, dict(enumerate(PASSAGES)), {f"q{n}": n for n in range(9)})
    prompted_pairs = [(f"lit {query}", f"lot {text}") for query, text in PAIRS]

    def train(name, pairs, **prompts):
        model = models.load(zoo)
        model.prompts.update(prompts)
        result = fine_tune(model, pairs, tmp_path / name, Recipe(batch_size=64, select="last"), evaluation=beir)
        return result, weights(model)

    result, trained_weights = train("a", PAIRS, query="lit ", passage="lot ")
    expected_result, expected_weights = train("b", prompted_pairs, query="lit ", document="lot ")
    assert result == expected_result
    assert torch.equal(trained_weights, expected_weights)
    assert SentenceTransformer(str(tmp_path / "a")).prompts["document"] == "lot "
    with pytest.raises(ValueError, match="another document prompt"):
        train("a", PAIRS, query="lit ", passage="nut ")


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_checkpoint_in_half_precision_trains_and_resumes_as_its_weights_in_fp32(model, tmp_path, dtype):
    half = str(tmp_path / "half")
    output = tmp_path / "out"
    recipe = Recipe(batch_size=1, select="last")
    model.to(dtype).save(half)
    start = weights(model.float())
    expected = fine_tune(model, PAIRS, tmp_path / "full", recipe)

    with stop_after_training(), pytest.raises(Stop):
        fine_tune(half, PAIRS, output, recipe)
    shutil.rmtree(output / ".work/checkpoints/checkpoint-36")
    assert fine_tune(half, PAIRS, output, recipe) == expected
    assert {weight.dtype for weight in load_file(output / "model.safetensors").values()} == {torch.float32}
    assert_same_training([weights(SentenceTransformer(str(output)))], (start, weights(model)), tolerance=0)


@pytest.mark.slow
def test_overwrite_replaces_a_model_with_another_pooling_and_only_its_files(zoo, tmp_path):
    names = ["NOTES.txt", "README.md", "model.safetensors.bak", "1_Pooling/why.txt", ".work/checkpoints/log.txt"]
    notes = [tmp_path / name for name in names]
    said = []

    def load(*more, pooling="mean"):
        return SentenceTransformer(modules=[models.load(zoo)[0], modules.Pooling(models.WIDTH, pooling), *more])

    def train_and_take_notes(*arguments, **options):
        train_model(*arguments, **options)
        for path in notes:
            path.parent.mkdir(exist_ok=True)
            path.write_text("mine")

    with patch_training(train_and_take_notes):
        fine_tune(load(modules.Dense(models.WIDTH, 8)), PAIRS, tmp_path, ONE_STEP, say=said.append)
    assert "README.md is not from this run" in said[-1]

    first = fine_tune(load(), PAIRS, tmp_path, ONE_STEP, overwrite=True)
    assert not (tmp_path / "2_Dense").exists()
    with pytest.raises(ValueError, match="another model"):
        fine_tune(load(pooling="cls"), PAIRS, tmp_path, ONE_STEP)
    assert fine_tune(load(pooling="cls"), PAIRS, tmp_path, ONE_STEP, overwrite=True).before != first.before
    assert json.loads((tmp_path / "1_Pooling/config.json").read_text())["pooling_mode"] == "cls"
    assert [path.read_text() for path in notes] == ["mine"] * len(notes)


def test_a_run_that_cannot_resume_names_the_way_out(zoo, tmp_path):
    with stop_after_training(), pytest.raises(Stop):
        fine_tune(models.load(zoo), PAIRS, tmp_path, ONE_STEP)
    other_rows = Dataset.from_list([{"a": "bap", "b": "lot"}])
    with (
        mock.patch.object(Dataset, "select_columns", return_value=other_rows),
        pytest.raises(ValueError, match=r"Cannot resume.*Delete .*checkpoints") as error,
    ):
        fine_tune(models.load(zoo), PAIRS, tmp_path, ONE_STEP)
    assert "checkpoint_path" not in str(error.value)


def test_a_signal_is_answered_in_the_commands_words(model, tmp_path, caplog):
    def interrupt(module, *_):
        if module.training:
            signal.raise_signal(signal.SIGTERM)

    def train_until_signal(*arguments, **options):
        with model[1].register_forward_hook(interrupt):
            train_model(*arguments, **options)

    with patch_training(train_until_signal), pytest.raises(SystemExit):
        fine_tune(model, PAIRS, tmp_path, Recipe(num_negatives=0, batch_size=8, select="last"))
    assert "Stopped after step 1. Run the same command to resume." in caplog.messages


def test_a_second_job_is_kept_out_of_the_output(model, tmp_path):
    with RunFolder(tmp_path).lock(), pytest.raises(RuntimeError, match="Another job is training"):
        fine_tune(model, PAIRS, tmp_path, ONE_STEP)


def test_no_input_may_be_in_the_output_and_the_output_is_no_input(zoo, model, tmp_path):
    data = tmp_path / "data"
    output = data / "model"
    write(data / "pairs.csv", [{"query": query, "positive": text} for query, text in PAIRS])
    assert fine_tune(model, data, output, ONE_STEP) == fine_tune(zoo / "bert", data, output, ONE_STEP)

    shutil.copy(data / "pairs.csv", output)
    link = tmp_path / "link"
    link.symlink_to(output)
    folder_of_links = shutil.copytree(output, tmp_path / "links", copy_function=os.symlink)
    saved = (output / "model.safetensors").read_bytes()
    for start, pairs in [
        (link, PAIRS),
        (folder_of_links, PAIRS),
        (SentenceTransformer(str(link)), PAIRS),
        (zoo / "bert", f"{link}/*.csv"),
        (zoo / "bert", f"file://{output}/../model/pairs.csv"),
    ]:
        with pytest.raises(ValueError, match=r"is (in )?the output"):
            fine_tune(start, pairs, output, ONE_STEP, overwrite=True)
    assert (output / "model.safetensors").read_bytes() == saved
