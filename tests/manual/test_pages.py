"""The manual's links lead somewhere, and its examples run, with tiny models and small files in place of real ones."""

import re
import shlex

import pytest

from ..support.accelerators import fresh_state
from ..support.ranks import ROOT
from .markdown import PAGES, list_anchors, read_blocks, read_prose
from .reader import Reader, build_hub, furnish_folder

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
    pattern = re.sub(r"The model got better\.", "", pattern)
    pattern = re.sub(r"^[\w.]+ (?=\d\.\d+$)", "", pattern)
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


@pytest.mark.parametrize(("page", "name"), [("corpus", "encode"), ("train", "train"), ("mining", "mine")])
def test_a_command_has_the_flags_that_its_page_names(page, name, command):
    _, help_text, _ = command(name, "--help")
    spans = re.findall(r"`(--[^`]+)`", read_prose(f"docs/{page}.md"))
    flags = {shlex.split(span)[0] for span in spans}
    assert flags
    assert flags - set(re.findall(r"--[\w-]+", help_text)) == set()
