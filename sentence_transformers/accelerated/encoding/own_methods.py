"""`output_path=` on a subclass with its own `encode`, `encode_query`, `encode_document` or `predict`.

The file must hold what that method returns, and the inherited method never sees that. So each such method gets a thin
wrapper when its class is made. The wrapper takes `output_path` and calls the method for each window of the input. It
passes any other call on unchanged.

dill pickles a wrapper together with this module's globals, so each of them must be picklable.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from types import FunctionType
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.model import BaseModel

from ..utils.compat import overrides, stock_class
from ..utils.patching import override
from .batching import is_single
from .call import Call, implied_by
from .encoder import in_models_dtype
from .engines.subclasses import handing_path_to, is_running, method_with_path
from .npy.writer import encode_to_file

_METHODS = ("encode", "encode_query", "encode_document", "predict")
_WRAPPED = "wrapped_for_output_path"
_FROM_MIXIN = "stands_for_a_mixins_method"
# The file's writer takes these options for itself. It also notes the others, but leaves them to the method.
_TAKEN = ("pool", "accelerator", "ranges", "precision", "device", "chunk_size", "show_progress_bar")
_NOTED = ("prompt", "prompt_name", "batch_size", "normalize_embeddings", "truncate_dim", "max_batch_tokens")
_CONVERSIONS = ("convert_to_tensor", "convert_to_numpy")


@contextmanager
def wrapping_subclasses(*bases: type[BaseModel]) -> Iterator[None]:
    """Wrap the methods of these classes' present and future subclasses, for the length of a block."""

    def hook_for(base: type[BaseModel]) -> Any:
        def init_subclass(kind: type[BaseModel], **options: Any) -> None:
            super(base, kind).__init_subclass__(**options)
            _wrap_methods(kind, base)

        return classmethod(init_subclass)

    with ExitStack() as stack:
        for base in bases:
            stack.enter_context(override(base, "__init_subclass__", hook_for(base)))
            stack.callback(_unwrap_subclasses, base)
            for kind in _subclasses(base):
                _wrap_methods(kind, base)
        yield


def _subclasses(base: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


def _wrap_methods(kind: type[BaseModel], base: type[BaseModel]) -> None:
    for name in _METHODS:
        owner = next((each for each in kind.__mro__ if name in vars(each)), None)
        if owner is None or owner.__module__.startswith("sentence_transformers."):
            continue
        function = vars(owner)[name]
        if hasattr(base, name) and _is_ordinary(function) and not _is_wrapper(function):
            setattr(kind, name, _wrapped(name, function if owner is kind else _from_mixin(kind, name, function)))


def _unwrap_subclasses(base: type[BaseModel]) -> None:
    for kind in _subclasses(base):
        for name in _METHODS:
            method: Any = vars(kind).get(name)
            if not _is_wrapper(method):
                continue
            if getattr(method, _FROM_MIXIN, None) is method.__wrapped__:
                delattr(kind, name)
            else:
                setattr(kind, name, method.__wrapped__)


def _is_ordinary(function: Any) -> bool:
    is_lazy = inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function)
    return isinstance(function, FunctionType) and not is_lazy


def _from_mixin(kind: type[BaseModel], name: str, function: FunctionType) -> Callable[..., Any]:
    @wraps(function)
    def inherited(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(kind, self), name)(*args, **kwargs)

    setattr(inherited, _FROM_MIXIN, inherited)
    return inherited


def _wrapped(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("output_path") is None:
            return function(self, *args, **kwargs)
        return call_with_output_path(self, name, function, args, kwargs)

    setattr(method, _WRAPPED, method)
    vars(method)["__signature__"] = inspect.signature(function)  # `getfullargspec` does not look beneath wrappers
    return method


def _is_wrapper(function: Any) -> bool:
    """`functools.wraps` copies the mark to a user's decorator around the wrapper, which is not the wrapper."""
    return function is not None and getattr(function, _WRAPPED, None) is function


def call_with_output_path(
    model: BaseModel, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if _mentions_output_path(function) or not _takes_any_keyword(function):  # it may use the path itself
        with handing_path_to(model, name):
            return function(model, *args, **kwargs)
    refuse_file_from_within(model)
    first = [*list(inspect.signature(function).parameters)[1:2], "inputs", "sentences"]
    if args:
        inputs, args = args[0], args[1:]
    elif keyword := next((each for each in first if each in kwargs), None):
        inputs = kwargs.pop(keyword)
    else:
        raise TypeError(f"{name}() needs its inputs.")
    path = kwargs.pop("output_path")
    conversions = {option: kwargs[option] for option in _CONVERSIONS if option in kwargs}
    taken = {option: kwargs[option] for option in _TAKEN if option in kwargs}
    passed_on = options_for_method(kwargs)

    def method(texts: list[Any], **engine: Any) -> Any:
        return function(model, texts, *args, **passed_on, **engine)

    single = is_single(model, inputs)
    call = replace(_call_for(model, name, taken, passed_on), method=method)
    result = converted(encode_to_file(call, [inputs] if single else inputs, path), model, **conversions)
    return result[0] if single else result


def options_for_method(options: dict[str, Any]) -> dict[str, Any]:
    """Return the caller's options that a model's own method gets for each window. Quantising comes after it."""
    passed_on = {option: value for option, value in options.items() if option not in _TAKEN}
    if "precision" in options:  # the method's default may be another
        passed_on["precision"] = "float32"
    return passed_on


def _mentions_output_path(function: Callable[..., Any]) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is None or "output_path" in (*code.co_varnames, *code.co_consts)


def _takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())


def _call_for(model: BaseModel, name: str, taken: dict[str, Any], passed_on: dict[str, Any]) -> Call:
    """Describe the call for the file's record. Options that only the subclass knows show in the record's probe."""
    known = (*_NOTED, "output_value", "task", "processing_kwargs", *model.get_model_kwargs())
    noted = {option: value for option, value in passed_on.items() if option in known}
    if isinstance(model, CrossEncoder):
        noted["scoring"] = scoring_of(model, dict(passed_on))
    elif name != "encode":
        noted.pop("task", None)
        noted |= implied_by(model, name.removeprefix("encode_"), noted)
    if noted.get("prompt_name") not in model.prompts:
        noted.pop("prompt_name", None)
    return Call.checked(model, **taken, **{option: value for option, value in noted.items() if value is not None})


def scoring_of(model: CrossEncoder, given: dict[str, Any]) -> dict[str, Any]:
    """Take `predict`'s options for turning logits into scores out of `given`."""
    activations = given.pop("activation_fn", None), given.pop("activation_fct", None), model.activation_fn
    return {
        "activation_fn": next((each for each in activations if each is not None), None),
        "apply_softmax": bool(given.pop("apply_softmax", False)),
    }


def refuse_file_from_within(model: BaseModel) -> None:
    """Refuse an `output_path` that has come through a method of the user's, which may still change the result."""
    handed = method_with_path(model)
    names = [] if handed is None else [handed]
    for name in _METHODS:
        method = getattr(model, name, None)
        is_own = hasattr(stock_class(model), name) and overrides(model, name)
        is_wrapped = _is_wrapper(getattr(method, "__func__", None))
        if is_own and not is_wrapped and is_running(method):
            names.append(name)
    if names:
        raise ValueError(
            f"output_path cannot go through this {type(model).__name__}'s own {names[0]}: the file would lack what "
            f"{names[0]} does to the result afterwards. Define {names[0]} in a subclass, and let it pass **kwargs on "
            "without naming output_path."
        )


def converted(
    result: Any,
    model: BaseModel,
    convert_to_tensor: bool = False,
    convert_to_numpy: bool = True,
    on_device: bool = False,
) -> Any:
    """Give an array the type that stock returns under these options."""
    if not isinstance(result, np.ndarray) or (convert_to_numpy and not convert_to_tensor):
        return result
    tensor = in_models_dtype(torch.from_numpy(np.array(result) if isinstance(result, np.memmap) else result), model)
    if on_device:
        tensor = tensor.to(model.device)
    return tensor if convert_to_tensor else list(tensor)
