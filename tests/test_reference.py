"""The public names: they are as the manual gives them, and those that were released still import."""

import ast
import inspect
import pydoc
import re

import pytest
import torch
from sentence_transformers import SentenceTransformer

from .support.ranks import ROOT

RELEASED = {
    "": ["install", "uninstall", "is_installed"],
    ".readers": ["read_records", "read_texts"],
    ".labelled": ["rows_from_labels"],
    ".performer": ["use_performer_attention", "PerformerTransformer"],
    ".curves": ["read_curves", "draw_curves", "main"],
    ".compression": ["shrink", "fake_quantize", "export_onnx"],
    ".compression.pruned": ["PrunedTransformer"],
    ".encoding": ["load_ranges"],
    ".finetuning": ["fine_tune", "Recipe"],
    ".digests": ["digest_tensors"],
    ".losses": ["HardNegativesLoss", "GatheredInBatchNegativesLoss", "InBatchPlusHardNegativesLoss"],
}


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_still_import(module):
    found = pydoc.locate(f"sentence_transformers.accelerated{module}")
    assert [name for name in RELEASED[module] if not callable(getattr(found, name, None))] == []


def documented_signatures():
    """Yield each function of the reference page, with its signature there as the source of a lambda."""
    page = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    for block in re.finditer(r"```python\n(.*?)```", page, re.DOTALL):
        owner = pydoc.locate(re.findall(r"^(?:In|Methods of) `(.+?)`", page[: block.start()], re.MULTILINE)[-1])
        for name, arguments in re.findall(r"^(\w+)\((.*?)\)$", block[1], re.MULTILINE | re.DOTALL):
            yield getattr(owner, name), ast.unparse(ast.parse(f"lambda {' '.join(arguments.split())}: 0"))


def test_the_reference_page_has_the_codes_signatures():
    def parameters_of(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters if each.name != "self"]

    pairs = []
    for function, source in documented_signatures():
        written = eval(source, {"torch": torch})
        pairs.append((parameters_of(function), parameters_of(written)))
    assert len(pairs) > 20
    assert [(real, written) for real, written in pairs if real != written] == []


@pytest.mark.parametrize("name", ["fit", "encode"])
def test_help_shows_our_arguments(name):
    shown = pydoc.render_doc(getattr(SentenceTransformer, name), renderer=pydoc.plaintext)
    assert "accelerator: " in shown
    assert "output_path: " in shown
