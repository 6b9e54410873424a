"""`st-accelerated mine`."""

from enum import Enum
from typing import Annotated

import typer

from .options import Devices, Encoding, FileFormat, Header, Model, Quiet, Quoted, Runtime, Trust, option, say
from .pair_options import (
    Corpus,
    CorpusColumns,
    LabelColumn,
    NegativeColumns,
    PositiveColumn,
    QueryColumn,
    errors_in_flags,
)

Sampling = Enum("Sampling", {name: name for name in ("top", "random")})  # type: ignore[misc]
Layout = Enum("Layout", {name: name for name in ("list", "n-tuple", "triplet")})  # type: ignore[misc]

EXAMPLES = """\b
Examples:
  st-accelerated mine sentence-transformers/all-MiniLM-L6-v2 pairs.jsonl mined/ --relative-margin 0.05
  st-accelerated mine MODEL pairs.csv mined.parquet --corpus corpus/ --teacher cross-encoder/ms-marco-MiniLM-L6-v2
  accelerate launch -m sentence_transformers.accelerated mine MODEL pairs/ mined/ --faiss-index HNSW32
"""


@errors_in_flags()
def mine(
    model: Model,
    pairs: Annotated[str, typer.Argument(metavar="PAIRS", help="A file, folder, glob or URL.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder or a .parquet file.")],
    corpus: Corpus = None,
    teacher: Annotated[str | None, option(help="A cross-encoder, whose scores rank and filter.")] = None,
    num_negatives: Annotated[int, option(help="For each query.")] = 7,
    range_min: Annotated[int, option(help="Skip so many of the best candidates.")] = 0,
    range_max: Annotated[int | None, option(help="Look no further than this rank.")] = None,
    absolute_margin: Annotated[float | None, option(help="A negative scores so much below the positive.")] = None,
    relative_margin: Annotated[float | None, option(help="The same, as a share of the positive's score.")] = None,
    max_score: Annotated[float | None, option(help="A negative scores at most this.")] = None,
    min_score: Annotated[float | None, option(help="A negative scores at least this.")] = None,
    sampling_strategy: Annotated[Sampling, option(help="Among the candidates that remain.")] = Sampling["top"],
    seed: Annotated[int, option(help="For random sampling.")] = 0,
    keep_negatives: Annotated[
        bool, option("--keep-negatives", help="Keep those of PAIRS, and its wrong answers.")
    ] = False,
    output_format: Annotated[Layout, option(help="Upstream's own Trainer needs n-tuple or triplet.")] = Layout["list"],
    query: QueryColumn = None,
    positive: PositiveColumn = None,
    negative: NegativeColumns = None,
    label: LabelColumn = None,
    text: CorpusColumns = None,
    query_prompt: Annotated[str | None, option(help="By default the model's. '' means none.")] = None,
    corpus_prompt: Annotated[str | None, option(help="By default the model's document prompt.")] = None,
    faiss_index: Annotated[str | None, option(help="Such as HNSW32, for an approximate search.")] = None,
    faiss_parameters: Annotated[str, option(help="Such as efSearch=128.")] = "",
    overwrite: Annotated[bool, option("--overwrite", help="Replace the vectors of another model.")] = False,
    runtime: Runtime = "torch",
    device: Devices = None,
    batch_size: Annotated[int | None, option(help="The most texts in one pass through a model.")] = None,
    format: FileFormat = None,
    encoding: Encoding = None,
    quoted: Quoted = None,
    header: Header = True,
    trust_remote_code: Trust = False,
    quiet: Quiet = False,
) -> None:
    """Find hard negatives for pairs of a query and a positive.

    The output is Parquet that fit and the Trainer read, with the scores. Run it again to resume, or to try other rules
    on the same candidates.
    """
    from ..mining import mine_negatives
    from ..readers.pairs.reading import Files

    rows = mine_negatives(
        model,
        pairs,
        Files(corpus) if corpus else None,
        num_negatives,
        teacher,
        output=output,
        range_min=range_min,
        range_max=range_max,
        absolute_margin=absolute_margin,
        relative_margin=relative_margin,
        max_score=max_score,
        min_score=min_score,
        sampling_strategy=sampling_strategy.value,
        seed=seed,
        keep_negatives=keep_negatives,
        output_format=output_format.value,
        query_column=query,
        positive_column=positive,
        negative_columns=negative or None,
        label_column=label,
        corpus_columns=text,
        query_prompt=query_prompt,
        corpus_prompt=corpus_prompt,
        faiss_index=faiss_index,
        faiss_parameters=faiss_parameters,
        overwrite=overwrite,
        runtime=runtime,
        devices=device or None,
        batch_size=batch_size,
        format=format and format.value,
        encoding=encoding,
        quoted=quoted,
        header=header,
        trust_remote_code=trust_remote_code,
        show_progress_bar=not quiet,
        say=say,
    )
    say(f"{output}: {rows.report}")
