"""`st-accelerated encode`."""

from enum import Enum
from typing import Annotated

import typer

from .options import Devices, Encoding, FileFormat, Header, Model, Quiet, Quoted, Runtime, Trust, option, say

Dtype = Enum("Dtype", {name: name for name in ("float32", "float16", "int8", "uint8", "binary", "ubinary")})  # type: ignore[misc]
OnError = Enum("OnError", {name: name for name in ("raise", "skip")})  # type: ignore[misc]

EXAMPLES = """\b
Examples:
  st-accelerated encode sentence-transformers/all-MiniLM-L6-v2 corpus/ vectors/ --id id --text title --text body
  st-accelerated encode MODEL 'shards/*.jsonl.gz' vectors/ --id id --dtype int8 --changes changes.csv
  st-accelerated encode MODEL collection.tsv vectors/ --no-header
  st-accelerated encode MODEL s3://bucket/corpus s3://bucket/vectors --id id --task $SLURM_ARRAY_TASK_ID/20
  accelerate launch -m sentence_transformers.accelerated encode MODEL corpus/ vectors/ --id id
"""


def encode(
    model: Model,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders, globs or URLs.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder or URL.")],
    id_column: Annotated[str | None, option("--id", help="The id column. Without one, ids are file:row.")] = None,
    text: Annotated[
        list[str] | None, option(help="A text column; several are joined by a space. Default: text.")
    ] = None,
    keep: Annotated[list[str] | None, option(help="A column to carry along. It may be repeated.")] = None,
    prompt: Annotated[str | None, option(help="By default the model's document prompt. '' means none.")] = None,
    prompt_name: Annotated[str | None, option(help="One of the model's prompts.")] = None,
    dtype: Annotated[Dtype, option(help="The type of the vectors' values.")] = Dtype["float32"],
    truncate_dim: Annotated[int | None, option(help="Keep only so many dimensions.")] = None,
    normalize: Annotated[bool, option("--normalize", help="Scale the vectors to length 1.")] = False,
    changes: Annotated[str | None, option(help="A .parquet, .csv or .jsonl file for changed and removed ids.")] = None,
    changes_since: Annotated[
        int | None, option(metavar="REVISION", help="List the changes since this revision, not since the last run.")
    ] = None,
    allow_removal: Annotated[
        bool, option("--allow-removal", help="Confirm a run that removes over a fifth of the output's documents.")
    ] = False,
    overwrite: Annotated[bool, option("--overwrite", help="Replace an output of another model or options.")] = False,
    on_error: Annotated[OnError, option(help="With skip, bad rows go to _rejected.jsonl.")] = OnError["raise"],
    task: Annotated[str | None, option(help="Such as 3/20, to run one of 20 independent jobs.")] = None,
    runtime: Runtime = "torch",
    device: Devices = None,
    batch_size: Annotated[int | None, option(help="The most texts in one pass through the model.")] = None,
    format: FileFormat = None,
    encoding: Encoding = None,
    quoted: Quoted = None,
    header: Header = True,
    trust_remote_code: Trust = False,
    quiet: Quiet = False,
) -> None:
    """Embed documents into a folder of Parquet files with ids.

    The input is Parquet, JSON, JSON Lines, CSV, TSV or lines, compressed or not. Run it again to resume, or to update
    the folder: only new and changed texts are embedded, and removed ids leave.
    """
    from ..corpus import encode_corpus

    report = encode_corpus(
        model,
        inputs,
        output,
        id_column,
        text,
        prompt,
        dtype.value,
        keep_columns=keep,
        prompt_name=prompt_name,
        truncate_dim=truncate_dim,
        normalize_embeddings=normalize,
        changes=changes,
        changes_since=changes_since,
        overwrite=overwrite,
        allow_removal=allow_removal,
        on_error=on_error.value,
        task=task,
        runtime=runtime,
        devices=device or None,
        batch_size=batch_size,
        format=format and format.value,
        encoding=encoding,
        quoted=quoted,
        header=header,
        trust_remote_code=trust_remote_code,
        show_progress_bar=not quiet,
    )
    say(f"{output}: {report}\n{report.details()}")
