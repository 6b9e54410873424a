"""The flags that `mine` and `train` share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from .options import option

Corpus = Annotated[list[str] | None, option(help="Further passages to search: a file, folder, glob or URL.")]
CorpusColumns = Annotated[list[str] | None, option("--text", help="A text column of --corpus. Default: text.")]
QueryColumn = Annotated[str | None, option("--query", help="The queries' column. Default: query, anchor or question.")]
NegativeColumns = Annotated[
    list[str] | None,
    option(
        "--negative", help="A column of negatives; it may be repeated, and '' means none. Default: the usual names."
    ),
]
LabelColumn = Annotated[
    str | None,
    option("--label", help="A column where 0 marks a wrong answer; '' means none. Default: label or its like."),
]
PositiveColumn = Annotated[str | None, option("--positive", help="Their positives'. Default: positive, answer or pos.")]


@contextmanager
def errors_in_flags() -> Iterator[None]:
    """Reword an error such as "range_max must be ..." to name the flag."""
    try:
        yield
    except ValueError as error:
        match = re.match(r"[a-z_]+(?= must be )", str(error))
        if match is None:
            raise
        raise ValueError(f"--{match[0].replace('_', '-')}{str(error)[match.end() :]}") from None
