"""The tokenizer that goes with an exported graph. It must turn a bare text into the tokens that `encode` reads."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterator
from typing import Any

from sentence_transformers import SentenceTransformer
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..modeling.probe import SAMPLE
from ..modeling.tokenizing.batch import has_unmodified_preprocessing
from ..modeling.tokenizing.preprocessing import UNLIMITED, tokenizer_lock
from ..utils.compat.upstream import padded_inputs, resolve_prompt

# A template's tokens can merge with a text's first or last characters, so these begin and end in many ways.
PROBES = [*SAMPLE, "", " Why? ", "\n\nA title\n", "\t(1, 2)", "'s ok", "7", "Ünïcode 漢字", "lower case", "  x  "]
Tokens = dict[str, list[list[int]]]  # the rows of each of a network's inputs
_CALL_OPTIONS = ("padding", "max_length", "padding_side", "pad_to_multiple_of")
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_LONGEST_PROBE = 1 << 15  # tokens
_WAY_OUT = "Pass tokenizer=False to export the graph alone, and feed it what model.preprocess returns."


def tokenizer_for_export(model: SentenceTransformer) -> PreTrainedTokenizerBase:
    """Return a tokenizer that also applies the model's chat template and default prompt. Refuse if none can."""
    if not has_unmodified_preprocessing(model):
        raise ValueError(f"An exported tokenizer cannot hold the model's own preprocess. {_WAY_OUT}")
    options = _call_options(model)
    prompt = resolve_prompt(model, None, None)
    tokenizer = _find_matching_tokenizer(model, prompt, options)
    _check_named_prompts(model, tokenizer, prompt, options)
    if options["max_length"] is not None:
        tokenizer.model_max_length = options["max_length"]
    return tokenizer


def _find_matching_tokenizer(
    model: SentenceTransformer, prompt: str | None, options: dict[str, Any]
) -> PreTrainedTokenizerBase:
    too_long = "a b " * min(options["max_length"] or 0, _LONGEST_PROBE)
    texts = [*PROBES, too_long]
    expected = _model_tokens(model, texts, prompt)
    for candidate in _candidates(model, prompt):
        if _gives_tokens(candidate, texts, options, expected):
            return candidate
    raise ValueError(
        f"An exported tokenizer cannot give the tokens of {_describe_extra_step(model, prompt)}. {_WAY_OUT}"
    )


def _gives_tokens(
    tokenizer: PreTrainedTokenizerBase, texts: list[str], options: dict[str, object], expected: Tokens
) -> bool:
    """Whether the tokenizer gives these tokens, also once it is saved and loaded, which may undo `do_lower_case`."""
    if _tokenize(tokenizer, texts, options) != expected:
        return False
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        reloaded = type(tokenizer).from_pretrained(folder)
        return _tokenize(reloaded, texts, options) == expected


def _tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str], options: dict[str, object]) -> Tokens:
    """Tokenise texts. The call leaves its padding and truncation in tokenizer.json, for use without transformers."""
    found = tokenizer(texts, truncation=True, **options)
    return {name: found[name] for name in _INPUTS if name in found}


def _call_options(model: SentenceTransformer) -> dict[str, object]:
    """Return the padding and length options with which the model calls its tokenizer."""
    limit = model.max_seq_length if model.max_seq_length < UNLIMITED else None
    text_kwargs = model[0].processing_kwargs.get("text") or {}
    overrides = {name: text_kwargs[name] for name in _CALL_OPTIONS if name in text_kwargs}
    return {"padding": True, "max_length": limit, **overrides}


def _model_tokens(model: SentenceTransformer, texts: list[str], prompt: str | None, **extra: object) -> Tokens:
    with padded_inputs(model):
        features = model.preprocess(texts, prompt=prompt, **extra)
    return {name: features[name].tolist() for name in _INPUTS if name in features}


def _describe_extra_step(model: SentenceTransformer, prompt: str | None) -> str:
    if "message" in model[0].modality_config:
        return "the model's chat template for every text"
    if prompt:
        return "the model's default prompt for every text (with default_prompt_name=None, the caller adds the prompt)"
    return "the model's processor and processing_kwargs"


def _candidates(model: SentenceTransformer, prompt: str | None) -> Iterator[PreTrainedTokenizerBase]:
    """Yield the model's tokenizer, and then copies that put the model's other tokens around each text."""
    with tokenizer_lock(model.tokenizer):
        unmodified = copy.deepcopy(model.tokenizer)
    yield unmodified
    if not hasattr(unmodified, "backend_tokenizer"):
        return
    tokens = _model_tokens(model, ["a"], prompt)
    wrapped = [token for token, real in zip(tokens["input_ids"][0], tokens["attention_mask"][0]) if real]
    bare = unmodified("a", add_special_tokens=False)["input_ids"]
    for start in range(len(wrapped) - len(bare) + 1):
        end = start + len(bare)
        if wrapped[start:end] == bare:
            yield _with_template(unmodified, wrapped[:start], wrapped[end:], input_names=list(tokens))


def _with_template(
    tokenizer: PreTrainedTokenizerFast, before: list[int], after: list[int], input_names: list[str]
) -> PreTrainedTokenizerFast:
    """Return a copy that puts these tokens around each text.

    The copy has the generic class, since loading a model's own class may build the post-processor anew.
    """
    template = ["$A"]
    special_tokens = []
    if before:
        template.insert(0, "before")
        special_tokens.append({"id": "before", "ids": before, "tokens": tokenizer.convert_ids_to_tokens(before)})
    if after:
        template.append("after")
        special_tokens.append({"id": "after", "ids": after, "tokens": tokenizer.convert_ids_to_tokens(after)})
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.post_processor = TemplateProcessing(single=template, special_tokens=special_tokens)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=input_names,
        model_max_length=tokenizer.model_max_length,
        padding_side=tokenizer.padding_side,
        truncation_side=tokenizer.truncation_side,
        chat_template=tokenizer.chat_template,
        **tokenizer.special_tokens_map,
    )


def _check_named_prompts(
    model: SentenceTransformer, tokenizer: PreTrainedTokenizerBase, default: str | None, options: dict[str, object]
) -> None:
    """Refuse unless the caller gets the tokens of another prompt, or of a task, by putting that prompt first."""
    for name, prompt in model.prompts.items():
        if default and prompt in (default, "", None):
            continue
        task = {"task": name, "max_length": options["max_length"]} if name in ("query", "document") else {}
        texts = [(prompt or "") + text for text in SAMPLE]
        if _tokenize(tokenizer, texts, options) != _model_tokens(model, SAMPLE, prompt, **task):
            cause = "has a default prompt too (set default_prompt_name=None)" if default else "does more than that"
            raise ValueError(
                f"With an exported tokenizer, the caller puts a prompt before the text. For {name!r} that would give "
                f"wrong tokens, since the model {cause}. {_WAY_OUT}"
            )
