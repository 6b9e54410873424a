"""The `st-accelerated` command."""

import os
import signal
import sys
from dataclasses import fields
from enum import Enum
from typing import Annotated, Any

import transformers
import typer

from . import __version__
from .distributed import launcher

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Dtype = Enum("Dtype", {name: name for name in ("float32", "float16", "int8", "uint8", "binary", "ubinary")})  # type: ignore[misc]
Format = Enum("Format", {name: name for name in ("lines", "csv", "tsv", "jsonl", "parquet")})  # type: ignore[misc]
Sampling = Enum("Sampling", {name: name for name in ("top", "random")})  # type: ignore[misc]
Layout = Enum("Layout", {name: name for name in ("list", "n-tuple", "triplet")})  # type: ignore[misc]
OnError = Enum("OnError", {name: name for name in ("raise", "skip")})  # type: ignore[misc]


def _option(*names: str, help: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, case_sensitive=False, **more)


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model's name or folder.")]
Trust = Annotated[bool, _option("--trust-remote-code", help="Let the model run its own code.")]
Devices = Annotated[
    list[str] | None, _option("--device", help="Repeat it for each worker. By default every GPU, or every core.")
]
Runtime = Annotated[str, _option(help="torch, onnx, onnx-int8, or an .onnx file.")]
FileFormat = Annotated[Format | None, _option(help="By default each file's name decides.")]
Encoding = Annotated[str | None, _option(help="Of text files. By default UTF-8, or what a byte order mark says.")]
Quoted = Annotated[bool | None, _option("--quoted/--no-quoted", help="Whether quotes enclose the fields of a table.")]
Corpus = Annotated[list[str] | None, _option(help="Further passages to search: a file, folder, glob or URL.")]
CorpusColumns = Annotated[list[str] | None, _option("--text", help="A text column of --corpus. Default: text.")]
QueryColumn = Annotated[str | None, _option("--query", help="The queries' column. Default: query, anchor or question.")]
PositiveColumn = Annotated[
    str | None, _option("--positive", help="Their positives'. Default: positive, answer or pos.")
]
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
    """Embed, mine and fine-tune with sentence-transformers, on any number of processes. A command resumes."""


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
    runtime: Runtime = "torch",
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


_MINE_EXAMPLES = """\b
Examples:
  st-accelerated mine sentence-transformers/all-MiniLM-L6-v2 pairs.jsonl mined/ --relative-margin 0.05
  st-accelerated mine MODEL pairs.csv mined.parquet --corpus corpus/ --teacher cross-encoder/ms-marco-MiniLM-L6-v2
  accelerate launch -m sentence_transformers.accelerated mine MODEL pairs/ mined/ --faiss-index HNSW32
"""


@app.command(epilog=_MINE_EXAMPLES)
def mine(
    model: Model,
    pairs: Annotated[str, typer.Argument(metavar="PAIRS", help="A file, folder, glob or URL.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder or a .parquet file.")],
    corpus: Corpus = None,
    teacher: Annotated[str | None, _option(help="A cross-encoder, whose scores rank and filter.")] = None,
    num_negatives: Annotated[int, _option(help="For each query.")] = 7,
    range_min: Annotated[int, _option(help="Skip so many of the best candidates.")] = 0,
    range_max: Annotated[int | None, _option(help="Look no further than this rank.")] = None,
    absolute_margin: Annotated[float | None, _option(help="A negative scores so much below the positive.")] = None,
    relative_margin: Annotated[float | None, _option(help="The same, as a share of the positive's score.")] = None,
    max_score: Annotated[float | None, _option(help="A negative scores at most this.")] = None,
    min_score: Annotated[float | None, _option(help="A negative scores at least this.")] = None,
    sampling_strategy: Annotated[Sampling, _option(help="Among the candidates that remain.")] = Sampling["top"],
    seed: Annotated[int, _option(help="For random sampling.")] = 0,
    keep_negatives: Annotated[bool, _option("--keep-negatives", help="Keep those that PAIRS has.")] = False,
    output_format: Annotated[Layout, _option(help="Upstream's own Trainer needs n-tuple or triplet.")] = Layout["list"],
    query: QueryColumn = None,
    positive: PositiveColumn = None,
    text: CorpusColumns = None,
    query_prompt: Annotated[str | None, _option(help="By default the model's. '' means none.")] = None,
    corpus_prompt: Annotated[str | None, _option(help="By default the model's document prompt.")] = None,
    faiss_index: Annotated[str | None, _option(help="Such as HNSW32, for an approximate search.")] = None,
    faiss_parameters: Annotated[str, _option(help="Such as efSearch=128.")] = "",
    overwrite: Annotated[bool, _option("--overwrite", help="Replace the vectors of another model.")] = False,
    runtime: Runtime = "torch",
    device: Devices = None,
    batch_size: Annotated[int | None, _option(help="The most texts in one pass through a model.")] = None,
    format: FileFormat = None,
    encoding: Encoding = None,
    quoted: Quoted = None,
    trust_remote_code: Trust = False,
    quiet: Quiet = False,
) -> None:
    """Find hard negatives for pairs of a query and a positive.

    The output is Parquet that fit and the Trainer read, with the scores. Run it again to resume, or to try other rules
    on the same candidates.
    """
    from .mining import mine_negatives
    from .mining.inputs import Files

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
        trust_remote_code=trust_remote_code,
        show_progress_bar=not quiet,
    )
    _say(f"{output}: {rows.report}")


_TRAIN_EXAMPLES = """\b
Examples:
  st-accelerated train sentence-transformers/all-MiniLM-L6-v2 pairs.jsonl my-model/
  st-accelerated train MODEL 'pairs/*.parquet' my-model/ --eval beir/scifact --max-seq-length 256 --epochs 1
  accelerate launch -m sentence_transformers.accelerated train MODEL pairs.csv my-model/
"""


@app.command(epilog=_TRAIN_EXAMPLES)
def train(
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Pairs: a file, folder, glob or URL.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder for the model.")],
    evaluation: Annotated[str | None, _option("--eval", help="A BEIR folder. By default, held-out queries.")] = None,
    max_seq_length: Annotated[int | None, _option(help="In tokens. By default the model's.")] = None,
    epochs: Annotated[float | None, _option(help="Default: 1.")] = None,
    batch_size: Annotated[int | None, _option(help="Of all processes together. Default: 32.")] = None,
    learning_rate: Annotated[float | None, _option(help="Default: 5e-5.")] = None,
    embedding_learning_rate: Annotated[
        float | None, _option(help="Of a transformer's token embeddings; 0 freezes them. Default: up to 20 times that.")
    ] = None,
    temperature: Annotated[float | None, _option(help="Of the loss. Default: 0.05.")] = None,
    mini_batch_size: Annotated[int | None, _option(help="Saves memory, by gradient caching.")] = None,
    num_negatives: Annotated[int | None, _option(help="Mined for each query; 0 mines none. Default: 1.")] = None,
    negatives_per_row: Annotated[int | None, _option(help="Drawn at each use of a row. Default: 1.")] = None,
    relative_margin: Annotated[float | None, _option(help="For mining without a teacher. Default: 0.05.")] = None,
    false_negative_margin: Annotated[float | None, _option(help="For the loss. Default: off.")] = None,
    teacher: Annotated[str | None, _option(help="A cross-encoder, whose scores are learnt too.")] = None,
    teacher_weight: Annotated[float | None, _option(help="Default: 1.")] = None,
    teacher_temperature: Annotated[float | None, _option(help="Divides its logits. Default: 1.")] = None,
    seed: Annotated[int | None, _option(help="For the order of the rows. Default: 0.")] = None,
    corpus: Corpus = None,
    query: QueryColumn = None,
    positive: PositiveColumn = None,
    text: CorpusColumns = None,
    overwrite: Annotated[bool, _option("--overwrite", help="Replace a run with other settings.")] = False,
    format: FileFormat = None,
    encoding: Encoding = None,
    quoted: Quoted = None,
    trust_remote_code: Trust = False,
    quiet: Quiet = False,
) -> None:
    """Fine-tune a model on pairs of a query and a positive, and print nDCG@10 before and after.

    It mines and filters hard negatives, adds any that DATA has, and trains with checkpoints. Run it again to resume.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    from .finetuning import Recipe, fine_tune
    from .mining.inputs import Files, Reading

    outcome = fine_tune(
        model,
        data,
        output,
        Recipe(**{each.name: given[each.name] for each in fields(Recipe) if each.name in given}),
        evaluation=evaluation,
        corpus=Files(corpus) if corpus else None,
        corpus_columns=text,
        teacher=teacher,
        max_seq_length=max_seq_length,
        columns=(query, positive),
        reading=Reading(format and format.value, encoding, quoted),
        overwrite=overwrite,
        trust_remote_code=trust_remote_code,
        show=not quiet,
        say=_say,
    )
    _say(f"{output}: {outcome}")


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
