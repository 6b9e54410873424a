import json
import runpy
import sys
from unittest import mock

import numpy as np
import pytest
from sentence_transformers.accelerated.curves import read_curves

from .support import models
from .support.ranks import ROOT
from .support.reference import weights

ROWS = [row.texts for row in models.examples(24, 3)]
FILES = {
    "train_similarity": ["Split;Sentence1;Sentence2;Score"]
    + [f"{'dev' if n % 3 else 'train'};{a};{b};{n % 5},5" for n, (a, b, _) in enumerate(ROWS)],
    "train_nli": ["sentence1,sentence2,label"]
    + [line for a, b, c in ROWS for line in (f"{a},{b},entailment", f"{a},{c},contradiction")],
    "train_retrieval": ["query,positive,negative", *(",".join(row) for row in ROWS), "bap,dap,"],
}


def example(name, *arguments):
    def run():
        folder = ROOT / "examples"
        with mock.patch.multiple(sys, argv=[name, *map(str, arguments)], path=[str(folder), *sys.path]):
            runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")

    return run


@pytest.mark.parametrize("name", FILES)
def test_the_training_examples_save_a_trained_model(two, zoo, model, tmp_path, name):
    (tmp_path / "data.csv").write_text("\r\n".join(FILES[name]), encoding="utf-8-sig")
    two.run(example(name, tmp_path / "data.csv", tmp_path / "model", "--model", zoo / "bert", "--batch-size", 2))
    assert (weights(models.load(tmp_path, "model")) != weights(model)).any()


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_recipe_example_with_its_own_config(two, zoo, tmp_path, kind):
    config = json.loads((ROOT / "examples" / "recipe.json").read_text())
    classes = ["text,category", *(f"{row[0]},{number % 3}" for number, row in enumerate(ROWS))]
    for source, lines in zip(config["objectives"].values(), [FILES["train_retrieval"], FILES["train_nli"], classes]):
        source["file"] = f"{source['kind']}.csv"
        (tmp_path / source["file"]).write_text("\n".join(lines))
    config |= {"batch_size": 4, "validation_rows": 4, "fit": config["fit"] | {"max_steps": 9}}
    (tmp_path / "recipe.json").write_text(json.dumps(config))
    two.run(example("train_recipe", tmp_path / "recipe.json", tmp_path, tmp_path / "model", "--model", zoo / kind))
    assert (weights(models.load(tmp_path, "model")) != weights(models.load(zoo, kind))).any()
    assert {f"train/{name}/loss" for name in config["objectives"]} <= read_curves(tmp_path / "model").keys()


@pytest.mark.parametrize("group", ["one", "two"])
def test_the_corpus_example(request, zoo, model, tmp_path, group):
    texts = models.texts(300)
    (tmp_path / "corpus.txt").write_text("\n".join(texts))
    request.getfixturevalue(group).run(
        example("encode_corpus", tmp_path / "corpus.txt", tmp_path / "x.npy", "--model", zoo / "bert")
    )
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), model.encode(texts), atol=1e-5)
