"""`CrossEncoder.predict`: plain, on a pool, on ranks, and into a file."""

from __future__ import annotations

from functools import wraps
from typing import Any

from sentence_transformers import CrossEncoder

from ..utils.compat import stock_predict
from .api import encoded, uses_our_pool
from .batching import is_single
from .call import Call
from .in_process import run_plain
from .own_methods import converted, refuse_file_from_within, scoring_of
from .stock_arguments import BUDGET_HELP, inputs_and_options, named_arguments, with_added_help


@wraps(stock_predict)
def predict(self: CrossEncoder, *args: Any, **kwargs: Any) -> Any:
    added = {name: value for name in ("accelerator", "output_path") if (value := kwargs.pop(name, None)) is not None}
    if not (added or uses_our_pool(self, named_arguments(stock_predict, args, kwargs))):
        return run_plain(stock_predict, self, args, kwargs)
    pairs, given = inputs_and_options(stock_predict, args, kwargs)
    as_tensor, as_array = given.pop("convert_to_tensor", False), given.pop("convert_to_numpy", True)
    given.pop("num_workers", None)  # this one and `activation_fct` are deprecated, and stock still takes them
    scoring = scoring_of(self, given)
    single, output_path = is_single(self, pairs), added.pop("output_path", None)
    if output_path is not None:
        refuse_file_from_within(self)
    call = Call.checked(self, scoring=scoring, **given, **added)
    scores = encoded(call, [pairs] if single else pairs, output_path)
    scores = converted(scores, self, as_tensor, as_array, on_device=call.stands_for_plain_call)
    return scores[0] if single else scores


predict.__doc__ = with_added_help(
    stock_predict,
    "accelerator: Its ranks divide the pairs, and each gets all scores.",
    "output_path: Write to this `.npy` file and return it memory-mapped. The same call resumes it.",
    BUDGET_HELP,
)
