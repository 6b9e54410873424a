"""A reader who types the manual's examples, in a folder that has the models and files that they name."""

import importlib
import json
import os
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

from accelerate.commands.launch import launch_command_parser
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from ..support import models
from ..support.ranks import ROOT
from .markdown import read_blocks

ROWS = 60
DENSE_NAMES = ("MODEL", "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
RERANKER_NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"


def build_hub(zoo, folder):
    """Save tiny models, and return their folders by the names in the manual. The dense one is large enough to prune."""
    backbone = models.save_architecture(zoo, folder / "backbone", "bert", num_hidden_layers=3, intermediate_size=1024)
    input_names = ["input_ids", "token_type_ids", "attention_mask"]
    first = modules.Transformer(backbone, processor_kwargs={"model_input_names": input_names})
    dense = SentenceTransformer(modules=[first, modules.Pooling(models.WIDTH), modules.Normalize()], device="cpu")
    dense.save(str(folder / "dense"), create_model_card=False)
    models.cross_encoder(zoo, folder / "reranker")
    return {RERANKER_NAME: folder / "reranker", **dict.fromkeys(DENSE_NAMES, folder / "dense")}


def write_jsonl(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def furnish_folder(folder, hub):
    """Write the files that the manual takes for granted. A local folder goes before a model of the same name."""
    for name, target in {**hub, "examples": ROOT / "examples"}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(target)
    readme_script = next(block for block in read_blocks("README.md") if block.text.startswith("# train.py"))
    for name in ("train.py", "script.py"):
        (folder / name).write_text(readme_script.text)

    texts = models.texts(ROWS, seed=1)
    pairs = [{"query": query, "positive": text} for query, text in zip(models.texts(ROWS, seed=2), texts)]
    write_jsonl(folder / "pairs.jsonl", pairs)
    Dataset.from_list(pairs).to_parquet(folder / "pairs.parquet")
    (folder / "corpus.csv").write_text("\n".join(["text", *texts]))
    documents = [{"id": number, "title": "bap", "body": text, "text": text} for number, text in enumerate(texts)]
    write_jsonl(folder / "corpus/0.jsonl", documents)

    passages = [{"docid": str(number), "title": "bap", "text": text} for number, text in enumerate(texts)]
    write_jsonl(folder / "train.jsonl", [{"positive_passages": passages[:1], "negative_passages": passages[1:]}])

    queries = models.texts(5, seed=3)
    write_jsonl(folder / "beir/corpus.jsonl", [{"_id": f"d{row}", "text": text} for row, text in enumerate(texts)])
    write_jsonl(folder / "beir/queries.jsonl", [{"_id": f"q{row}", "text": text} for row, text in enumerate(queries)])
    judgements = [f"q{row}\td{row}\t1" for row in range(len(queries))]
    (folder / "beir/qrels.tsv").write_text("\n".join(["query-id\tcorpus-id\tscore", *judgements]))


class Reader:
    """Follows one page's blocks in order, all in this process. The page's Python blocks share their variables."""

    def __init__(self, command, capsys, not_run):
        self._command = command
        self._capsys = capsys
        self._not_run = not_run
        self._variables = {"__name__": "manual"}
        self._scripts_run = []

    def follow(self, block):
        """Run a block, and return what it printed."""
        if block.language == "json":
            for line in block.text.splitlines():
                json.loads(line)
        elif block.language == "python":
            code = compile(block.text, "<manual>", "exec")
            if self._may_run(block.text):
                exec(code, self._variables)
        else:
            assert block.language == "sh"
            for line in block.text.replace("\\\n", " ").splitlines():
                words = shlex.split(line.replace("$RANK", "0"), comments=True)
                if words and self._may_run(line):
                    self._run_command(words)
        return self._capsys.readouterr().out

    def _may_run(self, text):
        return not any(exception in text for exception in self._not_run)

    def _run_command(self, words):
        match words:
            case [assignment, *rest] if "=" in assignment:
                name, value = assignment.split("=")
                with mock.patch.dict(os.environ, {name: value}):
                    self._run_command(rest)
            case ["accelerate", "launch", *arguments]:
                # The flags are checked, and the script runs as one process. The launchers have tests of their own.
                launch = launch_command_parser().parse_args(arguments)
                assert launch.config_file is None or Path(launch.config_file).exists()
                module_flag = ["-m"] if launch.module else []
                self._run_command(["python", *module_flag, launch.training_script, *launch.training_script_args])
            case ["st-accelerated", *arguments] | ["python", "-m", "sentence_transformers.accelerated", *arguments]:
                self._run_st_accelerated(arguments)
            case ["python", "-m", module, *arguments]:
                with mock.patch.object(sys, "argv", [module, *arguments]):
                    importlib.import_module(module).main()
            case ["python", script, *arguments]:
                self._run_script(script, arguments)
            case ["cd", folder]:
                self._enter(Path(folder))
            case ["echo", text, ">>", path]:
                with open(path, "a") as file:
                    print(text, file=file)
            case _:
                assert words[0] in ("pip", "make"), f"The manual's test does not know how to run {words}."

    def _run_st_accelerated(self, arguments):
        earlier = self._capsys.readouterr().out
        code, printed, _ = self._command(*arguments)
        assert not code
        print(earlier + printed, end="")

    def _run_script(self, script, arguments):
        if (script, arguments) in self._scripts_run:  # a page may show several ways to launch one script
            return
        self._scripts_run.append((script, arguments))
        with mock.patch.multiple(sys, argv=[script, *arguments], path=[str(ROOT / "examples"), *sys.path]):
            runpy.run_path(script, run_name="__main__")
        if script == "examples/sample_data.py":
            for path in Path(arguments[0]).glob("*.jsonl"):
                path.write_text("".join(path.read_text().splitlines(keepends=True)[:ROWS]))

    def _enter(self, folder):
        """Change the folder, and keep the models' names valid."""
        (folder / "sentence-transformers").symlink_to(Path("sentence-transformers").absolute())
        os.chdir(folder)
