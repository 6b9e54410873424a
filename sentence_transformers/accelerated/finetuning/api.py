"""`fine_tune`, which collects its arguments and runs a `FineTuningJob`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sentence_transformers import CrossEncoder, SentenceTransformer

from ..jobs.context import open_job
from ..jobs.options import JobOptions, options_from
from ..readers.options import DEFAULT_OPTIONS, ReadOptions
from ..readers.pairs.columns import NamedColumns
from ..storage.folder import Location
from .job import FineTuningJob, FineTuningOptions
from .recipe import Recipe
from .result import FineTuningResult


def fine_tune(
    model: SentenceTransformer | Location,
    data: object,
    output: Location,
    recipe: Recipe,
    *,
    evaluation: Location | None = None,
    corpus: object = None,
    corpus_columns: Sequence[str] | None = None,
    teacher: CrossEncoder | Location | None = None,
    max_seq_length: int | None = None,
    columns: NamedColumns | None = None,
    reading: ReadOptions = DEFAULT_OPTIONS,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    show_progress_bar: bool = False,
    say: Callable[[str], object] = print,
) -> FineTuningResult:
    """Fine-tune a model on pairs of a query and a positive, and save it in `output`. The same call resumes.

    The model is scored, hard negatives are mined, and the model is trained and scored again. No evaluation query is
    trained on. The result holds each evaluation query's nDCG@10 before and after.

    Args:
        model: A dense model, or its name or path. A loaded model is trained in place.
        data: The pairs, in any form that `mine_negatives` takes.
        output: A local or mounted folder, which all ranks share.
        recipe: The settings of mining and training.
        evaluation: A BEIR folder. By default a tenth of the queries is held out.
        corpus: Further passages to search for negatives.
        corpus_columns: They are joined by a space. By default "text".
        teacher: A cross-encoder, or its name or path, whose scores are learnt too.
        max_seq_length: In tokens. By default the model's.
        columns: The columns of `data`, if they have no usual names.
        reading: How the files of `data` and `corpus` are read.
        overwrite: Replace a run that has another model, other data or other settings.
        trust_remote_code: Let a model that is given by name run its own code.
        show_progress_bar: Show the progress of mining and training.
        say: Gets the lines that tell what is used and what is left out.
    """
    arguments = dict(locals())
    with open_job(options_from(JobOptions, arguments)) as context:
        return FineTuningJob(context, options_from(FineTuningOptions, arguments)).run()
