import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

from ..support import corpora, models, reference
from ..support.ranks import ROOT, environment, free_port, launch_command

pytestmark = pytest.mark.slow
SCRIPT = """
import os, sys
import numpy as np, pytest, torch
from accelerate import Accelerator, notebook_launcher
from accelerate.state import AcceleratorState
from pathlib import Path
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss
from tests.support import models, reference
from torch.utils.data import DataLoader

def main():
    model, rank = models.load(Path(sys.argv[1])), os.environ["RANK"]
    objectives = [(DataLoader(models.examples(13), batch_size=4), CosineSimilarityLoss(model))]
    if rank == "1":  # before any process group exists
        os.environ["SENTENCE_TRANSFORMERS_ACCELERATED_WAIT"] = "1"
        np.testing.assert_allclose(model.encode_multi_process(["bap"]), model.encode(["bap"]), atol=1e-5)
    if sys.argv[3] == "torchrun":
        with pytest.raises(RuntimeError, match="started 2 processes.*cpu=True"):
            model.fit(objectives, accelerator=Accelerator())
        AcceleratorState._reset_state(reset_partial_state=True)
    model.fit(objectives, **reference.SGD)
    torch.save(reference.weights(model), f"{sys.argv[2]}/{rank}.pt")

if sys.argv[3] == "torchrun":
    main()
else:
    notebook_launcher(main, num_processes=2, use_port=sys.argv[4])
"""


@pytest.mark.parametrize("launcher", ["torchrun", "notebook"])
def test_fit_makes_the_right_accelerator_without_any_setting(zoo, model, tmp_path, launcher):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    port = str(free_port())
    prefix = []
    if launcher == "torchrun":
        prefix = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_port", port]
    variables = environment(PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path]), CUDA_VISIBLE_DEVICES="")
    del variables["ACCELERATE_USE_CPU"]
    subprocess.run([sys.executable, *prefix, script, zoo, tmp_path, launcher, port], env=variables, check=True)
    expected = reference.train(model, CosineSimilarityLoss(model), reference.batches(models.examples(13), 8))
    reference.assert_same_training([torch.load(tmp_path / f"{rank}.pt") for rank in "01"], expected)


def test_the_demo_reports_scores_and_encodes_the_corpus(zoo, tmp_path):
    command = launch_command(2, ROOT / "examples/demo.py", "--model", zoo / "bert", "--output", tmp_path, "--rows", 64)
    shown = subprocess.run(command, env=environment(), check=True, stdout=subprocess.PIPE, text=True).stdout
    assert shown.count("nDCG@10 before") == shown.count("nDCG@10 after") == 1
    rows = [json.loads(line) for path in tmp_path.glob("corpus/*") for line in path.read_text().splitlines()]
    found = corpora.vectors(tmp_path / "vectors")
    assert len(found) == len(rows) > 1000
    expected = models.load(tmp_path, "model").encode([row["text"] for row in rows[::50]], normalize_embeddings=True)
    np.testing.assert_allclose([found[row["id"]] for row in rows[::50]], expected, atol=1e-5)
