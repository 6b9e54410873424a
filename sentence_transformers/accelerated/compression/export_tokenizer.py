"""The tokenizer that goes with an exported graph. It must turn a bare text into the tokens that `encode` reads."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Iterator
from typing import Any

from sentence_transformers import SentenceTransformer
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from ..modeling.probe import SAMPLE
from ..modeling.tokenizing.batch import has_plain_preprocessing
from ..modeling.tokenizing.preprocessing import UNLIMITED, tokenizer_lock
from ..utils.compat import padded_inputs, resolve_prompt

# A template's tokens can merge with a text's first or last characters, so these begin and end in many ways.
PROBES = [*SAMPLE, "", " Why? ", "\n\nA title\n", "\t(1, 2)", "'s ok", "7", "Ünïcode 漢字", "lower case", "  x  "]
_CALL_OPTIONS = ("padding", "max_length", "padding_side", "pad_to_multiple_of")
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_LONGEST_PROBE = 1 << 15  # tokens
_WAY_OUT = "Pass tokenizer=False to export the graph alone, and feed it what model.preprocess returns."


def tokenizer_for_export(model: SentenceTransformer) -> Any:
    """Return a tokenizer that also applies the model's chat template and default prompt. Refuse if none can."""
    if not has_plain_preprocessing(model):
        raise ValueError(f"An exported tokenizer cannot hold the model's own preprocess. {_WAY_OUT}")
    options = _call_options(model)
    prompt = resolve_prompt(model, None, None)
    texts = [*PROBES, "a b " * min(options["max_length"] or 0, _LONGEST_PROBE)]
    expected = _features(model, texts, prompt)
    found = (each for each in _candidates(model, prompt) if _gives(each, texts, options, expected))
    if (tokenizer := next(found, None)) is None:
        raise ValueError(f"An exported tokenizer cannot give the tokens of {_extra_step(model, prompt)}. {_WAY_OUT}")
    _check_named_prompts(model, tokenizer, prompt, options)
    if options["max_length"] is not None:
        tokenizer.model_max_length = options["max_length"]
    return tokenizer


def _gives(tokenizer: Any, texts: list[str], options: dict[str, Any], expected: dict[str, Any]) -> bool:
    """Whether the tokenizer gives these tokens, also once it is saved and loaded, which may undo `do_lower_case`."""
    if tokens_of(tokenizer, texts, options) != expected:
        return False
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return tokens_of(type(tokenizer).from_pretrained(folder), texts, options) == expected


def tokens_of(tokenizer: Any, texts: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """Tokenise. The call leaves its padding and truncation in tokenizer.json, for use without transformers."""
    found = tokenizer(texts, truncation=True, **options)
    return {name: found[name] for name in _INPUTS if name in found}


def _call_options(model: SentenceTransformer) -> dict[str, Any]:
    own = model[0].processing_kwargs.get("text") or {}
    limit = model.max_seq_length if model.max_seq_length < UNLIMITED else None
    return {"padding": True, "max_length": limit} | {name: own[name] for name in _CALL_OPTIONS if name in own}


def _features(model: SentenceTransformer, texts: list[str], prompt: str | None, **extra: Any) -> dict[str, Any]:
    with padded_inputs(model):
        features = model.preprocess(texts, prompt=prompt, **extra)
    return {name: features[name].tolist() for name in _INPUTS if name in features}


def _extra_step(model: SentenceTransformer, prompt: str | None) -> str:
    if "message" in model[0].modality_config:
        return "the model's chat template for every text"
    if prompt:
        return "the model's default prompt for every text (with default_prompt_name=None, the caller adds the prompt)"
    return "the model's processor and processing_kwargs"


def _candidates(model: SentenceTransformer, prompt: str | None) -> Iterator[Any]:
    """Yield the model's tokenizer, and then copies that put the model's other tokens around each text."""
    with tokenizer_lock(model.tokenizer):
        plain = copy.deepcopy(model.tokenizer)
    yield plain
    if not hasattr(plain, "backend_tokenizer"):
        return
    features = _features(model, ["a"], prompt)
    whole = [token for token, real in zip(features["input_ids"][0], features["attention_mask"][0]) if real]
    bare = plain("a", add_special_tokens=False)["input_ids"]
    for start in range(len(whole) - len(bare) + 1):
        if whole[start : start + len(bare)] == bare:
            yield _wrapping(plain, whole[:start], whole[start + len(bare) :], list(features))


def _wrapping(plain: Any, before: list[int], after: list[int], input_names: list[str]) -> Any:
    """Return a generic tokenizer, since loading a model's own class may build the post-processor anew."""
    backend = copy.deepcopy(plain.backend_tokenizer)
    parts = {name: ids for name, ids in (("before", before), ("after", after)) if ids}
    backend.post_processor = TemplateProcessing(
        single=[name for name in ("before", "$A", "after") if name == "$A" or name in parts],
        special_tokens=[
            {"id": name, "ids": ids, "tokens": plain.convert_ids_to_tokens(ids)} for name, ids in parts.items()
        ],
    )
    kept = ("model_max_length", "padding_side", "truncation_side", "chat_template")
    settings = {name: getattr(plain, name) for name in kept} | plain.special_tokens_map
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=input_names, **settings)


def _check_named_prompts(
    model: SentenceTransformer, tokenizer: Any, default: str | None, options: dict[str, Any]
) -> None:
    """Refuse unless the caller gets the tokens of another prompt, or of a task, by putting that prompt first."""
    for name, prompt in model.prompts.items():
        if default and prompt in (default, "", None):
            continue
        task = {"task": name, "max_length": options["max_length"]} if name in ("query", "document") else {}
        texts = [(prompt or "") + text for text in SAMPLE]
        if tokens_of(tokenizer, texts, options) != _features(model, SAMPLE, prompt, **task):
            cause = "has a default prompt too (set default_prompt_name=None)" if default else "does more than that"
            raise ValueError(
                f"With an exported tokenizer, the caller puts a prompt before the text. For {name!r} that would give "
                f"wrong tokens, since the model {cause}. {_WAY_OUT}"
            )
