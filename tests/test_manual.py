"""The manual's links lead somewhere, and its examples run, with tiny models and small files in place of real ones."""

import importlib
import json
import os
import re
import runpy
import shlex
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from accelerate.commands.launch import launch_command_parser
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from .support import models
from .support.accelerators import fresh_state
from .support.long_texts import document
from .support.ranks import ROOT

PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str


def read_blocks(page):
    return [Block(*found) for found in _BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))]


def read_prose(page):
    """Return a page without its code blocks."""
    return _BLOCK.sub("", (ROOT / page).read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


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

    for name in ("notes", "docs"):
        (folder / name).mkdir()
        for number in range(3):
            (folder / name / f"{number}.md").write_text(document(characters=1000, seed=number))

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


# Examples that are not run here: a text that each contains, and the reason.
NOT_RUN = {
    "$SLURM_ARRAY_TASK_ID": "needs Slurm and S3",
    "ray.data.read_parquet": "needs a Ray cluster; the corpus job's tests run one",
    "examples/compress.py": "is long; test_examples.py runs it",
    "examples/train_dual_encoder.py": "is long; test_examples.py runs it",
    "examples/train_recipe.py": "needs the benchmarks' data; test_examples.py runs it",
    "benchmarks/": "is a measurement",
    "python -m venv": "installs",
    "source .venv/bin/activate": "installs",
}
SIGNATURES = "docs/reference.md"  # test_reference.py compares its blocks with the code
WITH_EXAMPLES = [page for page in PAGES if page != SIGNATURES and read_blocks(page)]


@pytest.fixture(scope="module")
def hub(zoo, tmp_path_factory):
    return build_hub(zoo, tmp_path_factory.mktemp("hub"))


@pytest.mark.parametrize("page", WITH_EXAMPLES)
@pytest.mark.quick_cases(3)
def test_the_examples_run_and_print_what_the_page_shows(page, hub, tmp_path, monkeypatch, command, capsys):
    furnish_folder(tmp_path, hub)
    monkeypatch.chdir(tmp_path)
    reader = Reader(command, capsys, NOT_RUN)
    printed = ""
    with fresh_state():
        for block in read_blocks(page):
            if block.language == "text":
                assert [line for line in block.text.splitlines() if not is_shown(line, printed)] == [], printed
            else:
                printed = reader.follow(block)


def is_shown(line, printed):
    """Tell whether a line of sample output was printed. Numbers, verdicts and hits depend on the model."""
    pattern = line.strip().removesuffix("...")
    pattern = re.sub(r"The model got better\.|^Kept .*", "", pattern)
    pattern = re.sub(r"(?<=\d\.\d{4})  [\w.]+$", "", pattern)
    return without_numbers(pattern) in without_numbers(printed)


def without_numbers(text):
    return " ".join(re.sub(r"[+-]?\d+([,.]\d+)*", "N", text).split())


def test_every_exception_is_still_needed():
    blocks = [block.text for page in WITH_EXAMPLES for block in read_blocks(page)]
    assert [text for text in NOT_RUN if not any(text in block for block in blocks)] == []


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = read_prose("README.md")
    assert [page for page in PAGES if page != "README.md" and f"({page})" not in readme] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_scripts_extras_and_targets_that_a_page_names_exist(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    paths = re.findall(r"\b(?:examples|benchmarks|tests|patches)/[\w/]+(?:\.\w+)?", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []

    setup = (ROOT / "setup.py").read_text(encoding="utf-8")
    for extras in re.findall(r'"\.\[([\w,]+)\]"', text):
        assert [extra for extra in extras.split(",") if f'"{extra}": [' not in setup] == []

    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    targets = re.findall(r"(?:^|`)make ([\w-]+)(?:`| +#)", text, re.MULTILINE)
    assert [target for target in targets if f"\n{target}:" not in makefile] == []


COMMANDS = {
    "corpus": ["encode"],
    "chunks": ["encode"],
    "search": ["search", "evaluate", "encode"],
    "train": ["train"],
    "mining": ["mine"],
}


@pytest.mark.parametrize(("page", "names"), COMMANDS.items())
def test_a_command_has_the_flags_that_its_page_names(page, names, command):
    help_text = " ".join(command(name, "--help")[1] for name in names)
    spans = re.findall(r"`(--[^`]+)`", read_prose(f"docs/{page}.md"))
    flags = {shlex.split(span)[0] for span in spans}
    assert flags
    assert flags - set(re.findall(r"--[\w-]+", help_text)) == set()
