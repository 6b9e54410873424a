"""A kill while a saved model is replaced leaves the old model or the new one."""

import itertools
import multiprocessing
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.accelerated.training.checkpoint.replacing import finish_replacing, replace_model
from sentence_transformers.sentence_transformer.modules import Dense

from ...support import models
from ...support.models import WIDTH
from ...support.reference import weights


@pytest.mark.parametrize("names", [["model.safetensors"], ["model.safetensors", "2_Dense/model.safetensors"]])
def test_a_kill_at_any_moment_leaves_one_whole_model_and_the_users_files(tmp_path, names):
    def saver(content):
        def save(folder):
            for name in names:
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_text(content)

        return save

    def die_at(moment, folder):
        import sys

        events = iter(range(moment))
        changes = ("os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "ctypes.dlsym")
        sys.addaudithook(lambda event, _: event in changes and next(events, None) is None and os._exit(9))
        replace_model(folder, saver("new"))
        os._exit(0)

    outcomes = []
    for moment in range(100):
        folder = tmp_path / str(moment) / "output"
        folder.mkdir(parents=True)
        (folder / "notes.txt").write_text("mine")
        replace_model(folder, saver("old"))
        process = multiprocessing.get_context("fork").Process(target=die_at, args=(moment, folder))
        process.start()
        process.join()
        outcomes.append("+".join({(folder / name).read_text() for name in names}))
        assert (folder / "notes.txt").read_text() == "mine"
        if process.exitcode == 0:
            break
    assert set(outcomes) == {"old", "new"}


def test_a_kill_leaves_a_loadable_model_also_where_the_folder_cannot_be_swapped(zoo, tmp_path):
    class Killed(BaseException):
        pass

    def save_until(moment, folder):
        def replace(*args, real=os.replace):
            if next(calls) == moment:
                shutil.copytree(folder, tmp_path / "killed")
                raise Killed
            real(*args)

        calls = itertools.count()
        with mock.patch("os.path.ismount", return_value=True), mock.patch("os.replace", replace):
            replace_model(folder, lambda draft: shutil.copytree(tmp_path / "new", draft, dirs_exist_ok=True))

    known = {}
    for name in ("old", "new"):
        model = models.load(zoo).append(Dense(WIDTH, 8))
        next(model.parameters()).data += len(known)
        model.save(str(tmp_path / name), create_model_card=False)
        known[name] = weights(model)

    def loaded(folder):
        found = weights(SentenceTransformer(str(folder)))
        return next(name for name in known if torch.equal(found, known[name]))

    outcomes = []
    for moment in range(50):
        try:
            folder = shutil.copytree(tmp_path / "old", tmp_path / str(moment))
            save_until(moment, folder)
            break
        except Killed:
            outcomes.append(loaded(tmp_path / "killed"))
            finish_replacing(tmp_path / "killed")
            assert not (tmp_path / "killed" / ".new-model").exists()
            shutil.rmtree(tmp_path / "killed")
    assert outcomes[0] == "old" and set(outcomes[1:]) == {"new"}
    assert loaded(folder) == "new" and sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "new"))


def test_an_earlier_models_weights_do_not_stay_beside_the_new(model, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    replace_model(tmp_path, model.save)
    assert torch.equal(weights(SentenceTransformer(str(tmp_path))), weights(model))
