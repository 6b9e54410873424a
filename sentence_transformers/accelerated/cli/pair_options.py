"""The flags that `mine` and `train` share."""

from typing import Annotated

from .options import option

Corpus = Annotated[list[str] | None, option(help="Further passages to search: a file, folder, glob or URL.")]
CorpusColumns = Annotated[list[str] | None, option("--text", help="A text column of --corpus. Default: text.")]
QueryColumn = Annotated[str | None, option("--query", help="The queries' column. Default: query, anchor or question.")]
PositiveColumn = Annotated[str | None, option("--positive", help="Their positives'. Default: positive, answer or pos.")]
