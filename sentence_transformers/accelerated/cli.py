"""The `st-accelerated` command."""

import os
import signal
import sys
from enum import Enum
from typing import Annotated, Any

import transformers
import typer

from . import __version__
from .distributed import launcher

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Dtype = Enum("Dtype", {name: name for name in ("float32", "float16", "int8", "uint8", "binary", "ubinary")})  # type: ignore[misc]
Format = Enum("Format", {name: name for name in ("lines", "csv", "tsv", "jsonl", "parquet")})  # type: ignore[misc]
OnError = Enum("OnError", {name: name for name in ("raise", "skip")})  # type: ignore[misc]


def _option(*names: str, help: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, case_sensitive=False, **more)


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model's name or folder.")]
Trust = Annotated[bool, _option("--trust-remote-code", help="Let the model run its own code.")]
Devices = Annotated[
    list[str] | None, _option("--device", help="Repeat it for each worker. By default every GPU, or every core.")
]
FileFormat = Annotated[Format | None, _option(help="By default each file's name decides.")]
Encoding = Annotated[str | None, _option(help="Of text files. By default UTF-8, or what a byte order mark says.")]
Quoted = Annotated[bool | None, _option("--quoted/--no-quoted", help="Whether quotes enclose the fields of a table.")]
Quiet = Annotated[bool, _option("--quiet", help="Show no progress bar.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _commands(
    version: Annotated[
        bool, _option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Embed corpora with sentence-transformers, on any number of processes. Running a command again resumes it."""


_ENCODE_EXAMPLES = """\b
Examples:
  st-accelerated encode sentence-transformers/all-MiniLM-L6-v2 corpus/ vectors/ --id id --text title --text body
  st-accelerated encode MODEL 'shards/*.jsonl.gz' vectors/ --id id --dtype int8 --changes changes.csv
  st-accelerated encode MODEL s3://bucket/corpus s3://bucket/vectors --id id --task $SLURM_ARRAY_TASK_ID/20
  accelerate launch -m sentence_transformers.accelerated encode MODEL corpus/ vectors/ --id id
"""


@app.command(epilog=_ENCODE_EXAMPLES)
def encode(
    model: Model,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders, globs or URLs.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder or URL.")],
    id_column: Annotated[str | None, _option("--id", help="The id column. Without one, ids are file:row.")] = None,
    text: Annotated[
        list[str] | None, _option(help="A text column; several are joined by a space. Default: text.")
    ] = None,
    keep: Annotated[list[str] | None, _option(help="A column to carry along. It may be repeated.")] = None,
    prompt: Annotated[str | None, _option(help="By default the model's document prompt. '' means none.")] = None,
    prompt_name: Annotated[str | None, _option(help="One of the model's prompts.")] = None,
    dtype: Annotated[Dtype, _option(help="The type of the vectors' values.")] = Dtype["float32"],
    truncate_dim: Annotated[int | None, _option(help="Keep only so many dimensions.")] = None,
    normalize: Annotated[bool, _option("--normalize", help="Scale the vectors to length 1.")] = False,
    changes: Annotated[str | None, _option(help="A .parquet, .csv or .jsonl file for changed and removed ids.")] = None,
    overwrite: Annotated[bool, _option("--overwrite", help="Replace an output of another model or options.")] = False,
    on_error: Annotated[OnError, _option(help="With skip, bad rows go to _rejected.jsonl.")] = OnError["raise"],
    task: Annotated[str | None, _option(help="Such as 3/20, to run one of 20 independent jobs.")] = None,
    runtime: Annotated[str, _option(help="torch, onnx, onnx-int8, or an .onnx file.")] = "torch",
    device: Devices = None,
    batch_size: Annotated[int | None, _option(help="The most texts in one pass through the model.")] = None,
    format: FileFormat = None,
    encoding: Encoding = None,
    quoted: Quoted = None,
    trust_remote_code: Trust = False,
    quiet: Quiet = False,
) -> None:
    """Embed documents into a folder of Parquet files with ids.

    The input is Parquet, JSON Lines, CSV, TSV or lines, compressed or not. Run it again to resume, or to update the
    folder: only new and changed texts are embedded, and removed ids leave.
    """
    from .corpus import encode_corpus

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
        overwrite=overwrite,
        on_error=on_error.value,
        task=task,
        runtime=runtime,
        devices=device or None,
        batch_size=batch_size,
        format=format and format.value,
        encoding=encoding,
        quoted=quoted,
        trust_remote_code=trust_remote_code,
        show_progress_bar=not quiet,
    )
    _say(f"{output}: {report}")


def _say(message: str) -> None:
    if launcher.rank() == 0:
        print(message, flush=True)


def main() -> None:
    """Run the command. An error is one line, unless SENTENCE_TRANSFORMERS_ACCELERATED_TRACEBACK is set."""
    transformers.logging.disable_progress_bar()
    owner = os.getpid()

    def stop(number: int, _: Any) -> None:
        """Keep finished work when a scheduler ends the job. Forked workers inherit this handler."""
        if os.getpid() != owner:
            os._exit(128 + number)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, stop)
    try:
        app(prog_name="st-accelerated")
    except Exception as error:
        if launcher.is_set("SENTENCE_TRANSFORMERS_ACCELERATED_TRACEBACK"):
            raise
        is_ours = isinstance(error, ValueError | OSError | ImportError | RuntimeError)
        sys.exit(" ".join(f"error: {error if is_ours else repr(error)}".split()))
