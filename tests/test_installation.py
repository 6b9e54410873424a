"""Installs into new environments that borrow the heavy libraries, upstream included, from this one."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
import sentence_transformers

from .support import models
from .support.ranks import ROOT, environment, launch_command
from .support.reference import weights

UPSTREAM = Path(sentence_transformers.__file__).parent
REPORT = "import sentence_transformers as s; print(s.SentenceTransformer.fit.__module__)"


def installed_environment(**variables):
    """Leave out an inherited PYTHONPATH, through which the checkout could stand in for what is installed."""
    return environment(**{"PYTHONPATH": "", **variables})


def run(*command, cwd, **variables):
    arguments = [str(part) for part in command]
    done = subprocess.run(arguments, cwd=cwd, env=installed_environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


class Environment:
    """A new virtual environment within a folder."""

    def __init__(self, folder):
        venv.create(folder / "env", symlinks=True)
        self.folder = folder
        self.python = folder / "env/bin/python"
        (self.packages,) = folder.glob("env/lib/python*/site-packages")
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def pip(self, *arguments):
        run(self.python, "-m", "pip", *arguments, cwd=self.folder)

    def install(self, source):
        self.pip("install", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-cache-dir", source)
        return self

    def installed_files(self):
        """The content of each installed file, without byte code and pip's record of how it came there."""
        pips_own = ("RECORD", "direct_url.json")
        paths = [path for path in self.packages.rglob("*") if path.is_file()]
        paths = [path for path in paths if path.suffix != ".pyc" and path.name not in pips_own]
        return {path.relative_to(self.packages): path.read_bytes() for path in paths}

    def evaluate(self, code, **variables):
        return run(self.python, "-c", code, cwd=self.folder, **variables)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    project = folder / "project"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "output", "build"))
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m."],
    ):
        run("git", *command, cwd=project)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project, cwd=folder)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz")), "git": f"git+file://{project}"}


MAIN_JOB = """
import json, os, sys
from sentence_transformers import InputExample, SentenceTransformer, accelerated, losses
from torch.utils.data import DataLoader

assert accelerated.__file__.startswith(sys.prefix)
model, rows = SentenceTransformer(sys.argv[1]), json.load(open("rows.json"))
loader = DataLoader([InputExample(texts=row) for row in rows], batch_size=4, shuffle=True)
path = f"model-{os.environ['RANK']}"
model.fit([(loader, losses.InBatchPlusHardNegativesLoss(model))], warmup_steps=0, output_path=path)
SentenceTransformer(path).encode_multi_process([row[0] for row in rows], output_path="vectors.npy")
"""


@pytest.fixture(scope="module")
def installed(sources, tmp_path_factory):
    """An environment with the wheel, for the tests that leave it as it is."""
    return Environment(tmp_path_factory.mktemp("installed")).install(sources["wheel"])


@pytest.mark.slow
@pytest.mark.parametrize("source", ["sdist", "git"])
def test_other_sources_install_what_the_wheel_does(sources, installed, tmp_path, source):
    """So the main job, which runs on the wheel's files, runs on theirs too."""
    expected = installed.installed_files()
    assert Path("sentence_transformers/accelerated/patch.py") in expected
    assert Environment(tmp_path).install(sources[source]).installed_files() == expected


@pytest.mark.slow
def test_an_installed_package_runs_the_main_job(installed, zoo, model, tmp_path):
    rows = [row.texts for row in models.examples(20, 3)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "job.py").write_text(MAIN_JOB)
    run(installed.python, *launch_command(2, "job.py", zoo / "bert")[1:], cwd=tmp_path)
    trained = models.load(tmp_path, "model-0")
    assert (weights(trained) != weights(model)).any()
    np.testing.assert_allclose(np.load(tmp_path / "vectors.npy"), trained.encode([row[0] for row in rows]), atol=1e-5)


@pytest.mark.slow
def test_the_switch_the_import_and_uninstalling_beside_upstream(sources, tmp_path):
    installed = Environment(tmp_path)
    shutil.copytree(UPSTREAM, installed.packages / UPSTREAM.name, ignore=shutil.ignore_patterns("accelerated"))

    def files():
        return {path: path.read_bytes() for path in installed.packages.rglob("*.p[yt]*") if path.suffix != ".pyc"}

    before = files()
    installed.install(sources["wheel"])
    code = f"{REPORT}; import sentence_transformers.accelerated; {REPORT}"
    off, on = installed.evaluate(code, SENTENCE_TRANSFORMERS_ACCELERATED="0").stdout.split()
    assert "accelerated" not in off
    assert "accelerated" in on
    installed.pip("uninstall", "-y", "sentence-transformers-accelerated")
    assert files() == before


@pytest.mark.slow
def test_the_source_patch_works_without_the_hook(sources, tmp_path):
    installed = Environment(tmp_path).install(sources["wheel"])
    next(installed.packages.glob("*hook.pth")).unlink()
    checkout = tmp_path / "checkout"
    shutil.copytree(UPSTREAM, checkout / UPSTREAM.name, ignore=shutil.ignore_patterns("accelerated"))
    run("patch", "-p1", "-i", ROOT / "patches/upstream.patch", cwd=checkout)
    assert "accelerated" in installed.evaluate(REPORT, PYTHONPATH=str(checkout)).stdout


def test_the_hook_is_light_and_leaves_an_unsupported_upstream_alone(installed, tmp_path):
    (tmp_path / "sentence_transformers").mkdir()
    (tmp_path / "sentence_transformers/__init__.py").write_text("__version__ = '7.0.0'")
    code = "import sys; assert 'torch' not in sys.modules; import sentence_transformers as s; print(s.__version__)"
    for warnings in ("default", "error"):
        done = run(installed.python, "-c", code, cwd=tmp_path, PYTHONWARNINGS=warnings)
        assert done.stdout.split() == ["7.0.0"]
        assert done.stderr.count("needs sentence-transformers 6.x, but found 7.0.0") == 1
