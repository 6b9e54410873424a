"""The package on an imitation of Windows. One interpreter does every job, since starting it takes most of the time."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from sentence_transformers import SentenceTransformer, accelerated
from sentence_transformers.accelerated.encoding.engines import worker
from sentence_transformers.sentence_transformer import losses
from torch.utils.data import DataLoader

from .finetuning.helpers import learnable_pairs
from .support import models, trainers, windows
from .support.corpora import write
from .support.ranks import ROOT
from .support.reference import SGD, weights

TEXTS = models.texts(300, longest=8)
PAIRS = [{"anchor": " ".join(text.split()[:2]), "positive": text} for text in models.texts(80, seed=5)]
_pools = []


def import_everything(zoo, folder):
    for module in pkgutil.walk_packages(accelerated.__path__, f"{accelerated.__name__}."):
        if not module.name.endswith(("__main__", "deepspeed")):
            importlib.import_module(module.name)


def use_a_pool(zoo, folder):
    model = models.load(zoo)
    model.register_forward_pre_hook(lambda *_: print("What a worker prints does not reach its channel."))
    torch.set_float32_matmul_precision("high")
    model.register_forward_pre_hook(lambda *_: {"high": None}[torch.get_float32_matmul_precision()])
    _pools.append(pool := model.start_multi_process_pool(["cpu"]))  # its worker must end with this process
    np.testing.assert_allclose(model.encode(TEXTS, pool=pool), model.encode(TEXTS), atol=1e-4)
    torch.set_float32_matmul_precision("highest")
    (folder.parent / "pid").write_text(str(pool["processes"][0].pid))
    worker.start_interpreter = windows.start_quickly


def replace_a_dead_worker(zoo, folder):
    model = models.load(zoo)
    with model.start_multi_process_pool(["cpu"]) as pool:
        pool["processes"][0].kill()
        np.testing.assert_allclose(model.encode(TEXTS, pool=pool), model.encode(TEXTS), atol=1e-5)
    assert not pool["processes"][0].is_alive()


def write_and_resume_a_file(zoo, folder):
    model, path = models.load(zoo), folder / "x.npy"

    def failing():
        yield from TEXTS[:280]
        model.encode(TEXTS, output_path=path)

    with pytest.raises(RuntimeError, match="Another job"):
        model.encode(failing(), output_path=path)
    np.testing.assert_allclose(model.encode(TEXTS, output_path=path), model.encode(TEXTS), atol=1e-5)
    assert model.encode(TEXTS, output_path=folder / "y.npy", precision="int8").dtype == np.int8
    assert sorted(os.listdir(folder)) == ["x.npy", "x.npy.json", "y.npy", "y.npy.json"]


def fit_and_resume(zoo, folder):
    def fit(**options):
        model = models.load(zoo)
        objectives = [(DataLoader(models.examples(16), 4), losses.CosineSimilarityLoss(model))]
        saving = {"checkpoint_path": str(folder / "checkpoints"), "checkpoint_save_steps": 1}
        model.fit(
            objectives, **SGD, **saving, checkpoint_save_total_limit=2, output_path=str(folder / "best"), **options
        )
        return weights(model)

    models.load(zoo, "roberta").save(str(folder / "best"), create_model_card=False)
    assert torch.equal(fit(), fit(resume_from_checkpoint=True))
    assert SentenceTransformer(str(folder / "best"))[0].config.model_type == "bert"


def use_the_trainer(zoo, folder):
    def build():
        model = models.load(zoo)
        rows = trainers.dataset_of(models.examples(24))
        return {"model": model, "loss": losses.CosineSimilarityLoss(model), "train_dataset": rows}

    options = {"folder": folder, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    _, whole, _ = trainers.run(build, **options)
    _, resumed, _ = trainers.run(build, resume=str(folder / "checkpoint-2"), **options)
    assert torch.equal(whole, resumed)


def _command(*arguments):
    from sentence_transformers.accelerated import cli

    with mock.patch.object(sys, "argv", ["st-accelerated", *map(str, arguments)]), pytest.raises(SystemExit) as ended:
        cli.main()
    assert not ended.value.code


def run_encode(zoo, folder):
    import pyarrow.parquet

    for count in (100, 90):
        write(folder / "in.jsonl", [{"id": row, "text": text} for row, text in enumerate(TEXTS[:count])])
        _command("encode", zoo / "bert", folder / "in.jsonl", folder / "out", "--id", "id")
        assert len(pyarrow.parquet.read_table(folder / "out")) == count


def run_mine(zoo, folder):
    import pyarrow.parquet

    _command("mine", zoo / "bert", write(folder / "pairs.jsonl", PAIRS), folder / "out")
    assert len(pyarrow.parquet.read_table(folder / "out")) > 0


def run_train(zoo, folder):
    data = write(folder / "pairs.jsonl", [{"query": query, "positive": text} for query, text in learnable_pairs()])
    _command("train", zoo / "bert", data, folder / "out", "--learning-rate", 3e-3, "--epochs", 2)
    assert [path.name for path in (folder / "out/.work").glob("*.arrow")] == []
    assert not torch.equal(weights(SentenceTransformer(str(folder / "out"))), weights(models.load(zoo)))


JOBS = [
    *(import_everything, use_a_pool, replace_a_dead_worker, write_and_resume_a_file),
    *(fit_and_resume, use_the_trainer, run_encode, run_mine, run_train),
]


def main(zoo, folder):
    assert not hasattr(os, "fork") and accelerated.is_installed()
    failures = {}
    for job in JOBS:
        (folder / job.__name__).mkdir()
        try:
            job(zoo, folder / job.__name__)
        except Exception:
            failures[job.__name__] = traceback.format_exc()
    (folder / "failures.json").write_text(json.dumps(failures))
    os._exit(0)  # as if killed


@pytest.mark.slow
def test_every_job_runs(zoo, tmp_path):
    command = [sys.executable, "-m", __name__, zoo, tmp_path]
    subprocess.run(command, cwd=ROOT, env=windows.environment() | {"OMP_NUM_THREADS": "1"}, check=True)
    failures = json.loads((tmp_path / "failures.json").read_text())
    assert not failures, "\n".join(failures.values())
    if psutil.pid_exists(pid := int((tmp_path / "pid").read_text())):
        _, left = psutil.wait_procs([psutil.Process(pid)], timeout=5)
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
