"""`st-accelerated train`."""

import time
from typing import Annotated, Literal

import psutil
import typer

from . import options
from .messages import say, show
from .options import option, python_arguments

# The imports count towards --max-minutes. A process may be far older than they are, as after a shell's `exec`.
_LONGEST_START_SECONDS = 30

EXAMPLES = """\b
Examples:
  st-accelerated train sentence-transformers/all-MiniLM-L6-v2 pairs.jsonl my-model/
  st-accelerated train intfloat/e5-small-v2 pairs.csv my-model/ --query-prompt 'query: ' --document-prompt 'passage: '
  st-accelerated train MODEL beir/scifact my-model/ --matryoshka 384,128 --lora 16 --max-minutes 30
  st-accelerated train cross-encoder/ms-marco-MiniLM-L6-v2 'pairs/*.parquet' my-reranker/
"""


def train(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A dense model or a reranker: its name or folder.")],
    data: Annotated[str, typer.Argument(metavar="DATA", help="Pairs: a file, folder, glob or URL, or a BEIR folder.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder for the model.")],
    evaluation: Annotated[str | None, option("--eval", help="A BEIR folder. By default, held-out queries.")] = None,
    select: Annotated[
        Literal["best", "last"] | None, option(help="last validates nothing, and keeps any result. Default: best.")
    ] = None,
    max_minutes: Annotated[float | None, option(help="For the whole command, mining and scoring included.")] = None,
    query_prompt: Annotated[str | None, option(help="Saved with the model. By default its own; '' means none.")] = None,
    document_prompt: Annotated[str | None, option(help="The same for passages.")] = None,
    matryoshka: Annotated[
        str | None, option(help="Also train and score these numbers of dimensions, such as 384,128.", metavar="SIZES")
    ] = None,
    lora: Annotated[
        int | None, option(help="Train adapters of this rank, and save them merged.", metavar="RANK")
    ] = None,
    max_seq_length: Annotated[int | None, option(help="In tokens. By default the model's.")] = None,
    epochs: Annotated[float | None, option(help="At most so many. By default validation decides.")] = None,
    batch_size: Annotated[int | None, option(help="Of all processes together. Default: 32.")] = None,
    learning_rate: Annotated[float | None, option(help="By default it follows the model's width.")] = None,
    embedding_learning_rate: Annotated[
        float | None, option(help="Of a transformer's token embeddings; 0 freezes them. Default: up to 20 times that.")
    ] = None,
    temperature: Annotated[float | None, option(help="Of the loss. By default it follows the model's scores.")] = None,
    mini_batch_size: Annotated[int | None, option(help="Saves memory, by gradient caching.")] = None,
    mini_batch_num_tokens: Annotated[int | None, option(help="Likewise, with a limit on tokens.")] = None,
    num_negatives: Annotated[
        int | None, option(help="Mined into each row; 0 mines none. By default it depends on the data.")
    ] = None,
    negatives_per_row: Annotated[
        int | None, option(help="Drawn at each use of a row. Default: 1, or 3 with a teacher.")
    ] = None,
    relative_margin: Annotated[float | None, option(help="For mining without a teacher. Default: 0.05.")] = None,
    false_negative_margin: Annotated[float | None, option(help="For the loss. Default: off.")] = None,
    teacher: Annotated[str | None, option(help="A cross-encoder, whose scores are learnt too.")] = None,
    teacher_weight: Annotated[float | None, option(help="Default: 1.")] = None,
    teacher_temperature: Annotated[float | None, option(help="Divides its scores. By default by their range.")] = None,
    retriever: Annotated[str | None, option(help="Finds a reranker's candidates. Default: all-MiniLM-L6-v2.")] = None,
    mixed_precision: Annotated[
        Literal["auto", "no", "bf16", "fp16"] | None, option(help="Default: auto, which is on for a GPU.")
    ] = None,
    devices: Annotated[
        list[str] | None, option("--device", help="Repeat it for each process. By default every GPU.")
    ] = None,
    report_to: Annotated[
        list[str] | None, option(help="A tracker of Accelerate's, such as tensorboard or wandb.")
    ] = None,
    seed: Annotated[int | None, option(help="For the order of the rows. Default: 0.")] = None,
    corpus: options.Corpus = None,
    query_column: options.QueryColumn = None,
    positive_column: options.PositiveColumn = None,
    negative_columns: options.NegativeColumns = None,
    label_column: options.LabelColumn = None,
    score_column: Annotated[
        str | None, option("--score", help="A column that grades each pair; '' means no scores. Default: score.")
    ] = None,
    corpus_columns: options.CorpusColumns = None,
    overwrite: Annotated[bool, option("--overwrite", help="Replace a run with other settings.")] = False,
    format: options.FileFormat = None,
    encoding: options.Encoding = None,
    quoted: options.Quoted = None,
    header: options.Header = True,
    trust_remote_code: options.TrustRemoteCode = False,
    quiet: options.Quiet = False,
) -> None:
    """Fine-tune a model on pairs, and keep the best one that validation finds.

    Where the data shows no real gain, the output is the starting model. Run the command again to resume.
    """
    arguments = python_arguments(locals())
    arguments["matryoshka"] = _parse_sizes(matryoshka or "")
    from ..finetuning import Recipe, fine_tune  # which needs an extra, unlike --help
    from ..jobs.options import options_from
    from ..readers.options import ReadOptions
    from ..readers.pairs.columns import NamedColumns
    from ..readers.pairs.input_shards import FilePaths

    result = fine_tune(
        model,
        data,
        output,
        options_from(Recipe, arguments),
        evaluation=evaluation,
        corpus=FilePaths(corpus) if corpus else None,
        corpus_columns=corpus_columns,
        teacher=teacher,
        retriever=retriever,
        max_seq_length=max_seq_length,
        columns=NamedColumns(query_column, positive_column, negative_columns, label_column, score_column),
        reading=options_from(ReadOptions, arguments),
        overwrite=overwrite,
        devices=devices or None,
        report_to=report_to or (),
        trust_remote_code=trust_remote_code,
        show_progress_bar=not quiet,
        say=say,
        started_at=max(psutil.Process().create_time(), time.time() - _LONGEST_START_SECONDS),
    )
    show(result.format_table())
    if result.choice is not None and not result.kept_start:
        say(str(result.choice))
    say(f"{output}: {result}")


def _parse_sizes(text: str) -> list[int]:
    try:
        return [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise ValueError(f"matryoshka must be numbers of dimensions, such as 384,128, got {text!r}.") from None
