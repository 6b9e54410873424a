"""The scripts in examples/, run on tiny models and files."""

import contextlib
import copy
import io
import json
import re
import runpy
import sys
from unittest import mock

import numpy as np
import pytest
from sentence_transformers.accelerated.curves import read_curves
from sentence_transformers.accelerated.distributed.launcher import join_process_group
from sentence_transformers.accelerated.losses import HardNegativesLoss

from .support import models
from .support.ranks import ROOT
from .support.reference import SGD, weights
from .support.trainers import dataset_of

ROWS = [row.texts for row in models.examples(24, 3)]
FILES = {
    "train_similarity": ["Split;Sentence1;Sentence2;Score"]
    + [f"{'dev' if n % 3 else 'train'};{a};{b};{n % 5},5" for n, (a, b, _) in enumerate(ROWS)],
    "train_nli": ["sentence1,sentence2,label"]
    + [line for a, b, c in ROWS for line in (f"{a},{b},entailment", f"{a},{c},contradiction")],
    "train_retrieval": ["query,positive,negative", *(",".join(row) for row in ROWS), "bap,dap,"],
}


def example(name, *arguments):
    """Return a function that runs the script and returns what it printed, here or on the ranks."""

    def run():
        folder = ROOT / "examples"
        with mock.patch.multiple(sys, argv=[name, *map(str, arguments)], path=[str(folder), *sys.path]):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")
            return printed.getvalue()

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
    config.update(batch_size=4, validation_rows=4)
    config["fit"]["max_steps"] = 9
    (tmp_path / "recipe.json").write_text(json.dumps(config))
    two.run(example("train_recipe", tmp_path / "recipe.json", tmp_path, tmp_path / "model", "--model", zoo / kind))
    assert (weights(models.load(tmp_path, "model")) != weights(models.load(zoo, kind))).any()
    assert {f"train/{name}/loss" for name in config["objectives"]} <= read_curves(tmp_path / "model").keys()


@pytest.mark.parametrize("cell", ["", "  "])
@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("train_nli", "sentence1,sentence2,label\na,b,{}", "label"),
        ("train_nli", "sentence1,sentence2,label\n{},b,entailment", "sentence1"),
        ("train_similarity", "sentence1,sentence2,score\na,b,{}", "score"),
        ("train_retrieval", "query,positive\na,{}", "positive"),
    ],
)
def test_the_training_examples_refuse_an_empty_cell(tmp_path, name, content, column, cell):
    (tmp_path / "data.csv").write_text(content.format(cell))
    with pytest.raises(SystemExit, match=f"'{column}' is empty in"):
        example(name, tmp_path / "data.csv", tmp_path / "model")()


def test_the_recipe_example_reads_files_as_its_config_says(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    read_rows = runpy.run_path(str(ROOT / "examples" / "train_recipe.py"))["read_rows"]

    def rows(kind, content, **reading):
        (tmp_path / "a.txt").write_text(content)
        return [row.texts for row in read_rows(tmp_path, kind, "a.txt", format="tsv", **reading)]

    assert rows("retrieval", 'query\tpositive\tnegative\na\t"b, c"\t \n', quoted=True) == [["a", "b, c"]]
    nli = "split\tsentence1\tsentence2\tlabel\nTrain\ta\tb\tentailment\n \tc\td\tentailment\ndev\te\tf\tentailment\n"
    assert rows("nli", nli) == [["a", "b"], ["c", "d"]]
    with pytest.raises(ValueError, match="'label' is empty in"):
        rows("classes", "text\tlabel\na\t1\nb\t1\nc\t\nd\t\n")


def compression(zoo, folder, *options, judged="0\t0\t1\n1\t1\t1"):
    records = [{"_id": number, "text": a, "query": a, "positive": b} for number, (a, b, _) in enumerate(ROWS)]
    for name in ("corpus", "queries"):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "qrels.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}\n")
    paths = [folder / "corpus.jsonl", folder, folder / "out"]
    return example("compress", *paths, "--model", zoo / "bert", "--int8-steps", 3, *options)


@pytest.mark.parametrize(
    "options",
    [
        ["--layers", 1, "--refit"],
        pytest.param(["--pairs", "--hidden-size", 16, "--swapped", 0.2, "--score-weight", 1], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_compression_example_exports_a_model(two, zoo, tmp_path, options):
    printed, _ = two.run(compression(zoo, tmp_path, *options))
    assert printed.count("nDCG@10 1.0000") == 5  # each query is its own passage
    assert (tmp_path / "out" / "onnx" / "model.onnx").exists()


@pytest.mark.slow
def test_the_compression_example_resumes_a_stage_only_on_the_weights_it_began_with(two, zoo, tmp_path):
    def stages(epochs):
        two.run(compression(zoo, tmp_path, "--layers", 1, "--lr", 1e-2, "--resume", "--epochs", epochs))
        return [weights(models.load(tmp_path / "out", stage)) for stage in ("distilled", "quantized")]

    first = stages(1)
    longer = stages(4)
    again = stages(4)
    assert (longer[1] - longer[0]).norm() < 0.5 * (longer[1] - first[0]).norm()
    assert again[1].equal(longer[1])
    assert len(list(tmp_path.glob("out/quantized/checkpoints*"))) == 2


@pytest.mark.parametrize(
    ("judged", "message"), [("x\t0\t1", "query 'x'"), ("0\tx\t1", "no pass"), ("0\t0\t0", "no pass")]
)
def test_the_compression_example_refuses_judgements_that_fit_no_text(zoo, tmp_path, judged, message):
    with pytest.raises(SystemExit, match=message):
        compression(zoo, tmp_path, judged=judged)()


def test_the_dual_encoder_example_learns_to_translate(two, tmp_path):
    (tmp_path / "pairs.tsv").write_text("\n".join(f"{text}\t{text[::-1]}" for text in models.texts(64, longest=4)))
    paths = [tmp_path / "pairs.tsv"] * 2 + [tmp_path / "out"]
    options = ["--width", 32, "--batch-size", 8, "--epochs", 10, "--lr", 1e-2]
    two.run(join_process_group)  # as an Accelerator of the user's would have
    printed, _ = two.run(example("train_dual_encoder", *paths, *options))
    before, after = (float(re.search(rf"{when}: +([\d.]+)%", printed)[1]) for when in ("before", "after"))
    assert before < 20 and after > 60
    assert float(re.search(r"differ by (\S+)", printed)[1]) < 1e-5


@pytest.mark.parametrize("group", ["one", "two"])
def test_the_corpus_example(request, zoo, model, tmp_path, group):
    texts = models.texts(300)
    (tmp_path / "corpus.txt").write_text("\n".join(texts))
    request.getfixturevalue(group).run(
        example("encode_corpus", tmp_path / "corpus.txt", tmp_path / "x.npy", "--model", zoo / "bert")
    )
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), model.encode(texts), atol=1e-5)


def test_the_corpus_example_loads_and_prompts_a_model_as_the_commands_do(zoo, model, tmp_path):
    texts = models.texts(5)
    (tmp_path / "corpus.txt").write_text("\n".join(texts))
    model.prompts |= {"query": "bap ", "passage": "dip dir "}
    model.save(str(tmp_path / "dense"), create_model_card=False)
    example("encode_corpus", tmp_path / "corpus.txt", tmp_path / "x.npy", "--model", tmp_path / "dense")()
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), model.encode(texts, prompt="dip dir "), atol=1e-5)
    models.cross_encoder(zoo, tmp_path / "cross")
    with pytest.raises(SystemExit, match="is a cross-encoder"):
        example("encode_corpus", tmp_path / "corpus.txt", tmp_path / "y.npy", "--model", tmp_path / "cross")()


def test_the_lora_example_merges_its_adapter_which_can_be_trained_further(two, zoo, model, tmp_path):
    rows = dataset_of(models.examples(24, 3), labelled=False)
    rows.to_parquet(tmp_path / "pairs.parquet")
    two.run(example("train_lora", tmp_path / "pairs.parquet", tmp_path, "--model", zoo / "bert", "--batch-size", 2))
    adapter = models.load(tmp_path, "adapter")
    merged = models.load(tmp_path, "merged")
    texts = models.texts(5)
    assert weights(merged).shape == weights(model).shape
    np.testing.assert_allclose(merged.encode(texts), adapter.encode(texts), atol=1e-5)
    assert np.abs(merged.encode(texts) - model.encode(texts)).max() > 1e-3

    objectives = [(rows, HardNegativesLoss(adapter))]
    before = copy.deepcopy(adapter.state_dict())
    with pytest.raises(ValueError, match="Nothing to train") as refusal:
        adapter.fit(objectives, **SGD)
    exec(str(refusal.value).split("first: ")[1], {"model": adapter})
    adapter.fit(objectives, **SGD)
    changed = [name for name, weight in adapter.state_dict().items() if not weight.equal(before[name])]
    assert changed and all("lora_" in name for name in changed)
