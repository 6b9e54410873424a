"""Learning rates and freezing by parameter name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase

from torch import nn


def pattern_for(name: str, rates: Mapping[str, float]) -> str | None:
    """The first pattern that occurs in the name, as `model.named_parameters()` gives it."""
    return next((pattern for pattern in rates if fnmatchcase(name.removeprefix("model."), f"*{pattern}*")), None)


@contextmanager
def frozen_by_pattern(root: nn.Module, rates: Mapping[str, float]) -> Iterator[None]:
    """Parameters with the rate 0 get no gradient in this block."""
    parameters = dict(root.named_parameters())
    patterns = {name: pattern_for(name, rates) for name in parameters}
    if unused := [pattern for pattern in rates if pattern not in patterns.values()]:
        raise ValueError(
            f"The pattern {unused[0]!r} in learning_rates matches no parameter that an earlier pattern has left. "
            f"Names look like {next(reversed(parameters)).removeprefix('model.')!r}."
        )
    frozen = [p for name, p in parameters.items() if p.requires_grad and rates.get(patterns[name] or "") == 0]
    for parameter in frozen:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(True)
