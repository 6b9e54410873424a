"""`st-accelerated train`."""

from dataclasses import fields
from typing import Annotated

import typer

from .options import Encoding, FileFormat, Header, Model, Quiet, Quoted, Trust, option, say
from .pair_options import (
    Corpus,
    CorpusColumns,
    LabelColumn,
    NegativeColumns,
    PositiveColumn,
    QueryColumn,
    errors_in_flags,
)

EXAMPLES = """\b
Examples:
  st-accelerated train sentence-transformers/all-MiniLM-L6-v2 pairs.jsonl my-model/
  st-accelerated train MODEL 'pairs/*.parquet' my-model/ --eval beir/scifact --max-seq-length 256 --epochs 1
  accelerate launch -m sentence_transformers.accelerated train MODEL pairs.csv my-model/
"""


@errors_in_flags()
def train(
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Pairs: a file, folder, glob or URL.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder for the model.")],
    evaluation: Annotated[str | None, option("--eval", help="A BEIR folder. By default, held-out queries.")] = None,
    max_seq_length: Annotated[int | None, option(help="In tokens. By default the model's.")] = None,
    epochs: Annotated[float | None, option(help="Default: 1.")] = None,
    batch_size: Annotated[int | None, option(help="Of all processes together. Default: 32.")] = None,
    learning_rate: Annotated[float | None, option(help="Default: 5e-5.")] = None,
    embedding_learning_rate: Annotated[
        float | None, option(help="Of a transformer's token embeddings; 0 freezes them. Default: up to 20 times that.")
    ] = None,
    temperature: Annotated[float | None, option(help="Of the loss. Default: 0.05.")] = None,
    mini_batch_size: Annotated[int | None, option(help="Saves memory, by gradient caching.")] = None,
    num_negatives: Annotated[int | None, option(help="Mined for each query; 0 mines none. Default: 1.")] = None,
    negatives_per_row: Annotated[int | None, option(help="Drawn at each use of a row. Default: 1.")] = None,
    relative_margin: Annotated[float | None, option(help="For mining without a teacher. Default: 0.05.")] = None,
    false_negative_margin: Annotated[float | None, option(help="For the loss. Default: off.")] = None,
    teacher: Annotated[str | None, option(help="A cross-encoder, whose scores are learnt too.")] = None,
    teacher_weight: Annotated[float | None, option(help="Default: 1.")] = None,
    teacher_temperature: Annotated[float | None, option(help="Divides its logits. Default: 1.")] = None,
    seed: Annotated[int | None, option(help="For the order of the rows. Default: 0.")] = None,
    corpus: Corpus = None,
    query: QueryColumn = None,
    positive: PositiveColumn = None,
    negative: NegativeColumns = None,
    label: LabelColumn = None,
    text: CorpusColumns = None,
    overwrite: Annotated[bool, option("--overwrite", help="Replace a run with other settings.")] = False,
    format: FileFormat = None,
    encoding: Encoding = None,
    quoted: Quoted = None,
    header: Header = True,
    trust_remote_code: Trust = False,
    quiet: Quiet = False,
) -> None:
    """Fine-tune a model on pairs of a query and a positive, and print nDCG@10 before and after.

    It mines and filters hard negatives, adds any that DATA has, and trains with checkpoints. Run it again to resume.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    from ..finetuning import Recipe, fine_tune
    from ..readers.options import ReadOptions
    from ..readers.pairs.columns import NamedColumns
    from ..readers.pairs.reading import Files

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
        columns=NamedColumns(query, positive, negative or None, label),
        reading=ReadOptions(format and format.value, encoding, quoted, header),
        overwrite=overwrite,
        trust_remote_code=trust_remote_code,
        show_progress_bar=not quiet,
        say=say,
    )
    say(f"{output}: {outcome}")
