"""`fine_tune`, which collects its arguments and runs the job where it belongs."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.model import BaseModel

from ..jobs.options import options_from
from ..readers.options import DEFAULT_OPTIONS, ReadOptions
from ..readers.pairs.columns import NamedColumns
from ..storage.folder import Location
from .job import run_job
from .local_ranks import choose_rank_devices, run_on_local_ranks
from .models import load_saved_weights
from .options import FineTuningOptions
from .recipe import Recipe
from .result import FineTuningResult
from .tracking import check_trackers


def fine_tune(
    model: SentenceTransformer | CrossEncoder | Location,
    data: object,
    output: Location,
    recipe: Recipe | None = None,
    *,
    evaluation: Location | None = None,
    corpus: object = None,
    corpus_columns: Sequence[str] | None = None,
    teacher: CrossEncoder | Location | None = None,
    retriever: SentenceTransformer | Location | None = None,
    max_seq_length: int | None = None,
    columns: NamedColumns | None = None,
    reading: ReadOptions | None = None,
    overwrite: bool = False,
    devices: Sequence[str] | None = None,
    report_to: str | Sequence[str] = (),
    trust_remote_code: bool = False,
    show_progress_bar: bool = False,
    say: Callable[[str], object] = print,
    started_at: float | None = None,
) -> FineTuningResult:
    """Fine-tune a model on pairs, and save the best one that validation finds in `output`. The same call resumes.

    Where the data shows no real gain, the saved model is the starting one, and the result's `kept_start` is true.

    Args:
        model: A dense model or a reranker, or its name or path. A loaded model ends with the saved weights, so load it
            anew for another call.
        data: Pairs in any form that `mine_negatives` takes, graded pairs, or a BEIR folder with training qrels.
        output: A local or mounted folder, which all ranks share.
        recipe: The settings of mining, training and selection. By default `Recipe()`.
        evaluation: A BEIR folder to report the scores on. By default a tenth of the queries is held out.
        corpus: Further passages to search for negatives.
        corpus_columns: They are joined by a space. By default "text".
        teacher: A cross-encoder, or its name or path, whose scores are learnt too.
        retriever: The dense model that finds a reranker's candidates. By default all-MiniLM-L6-v2.
        max_seq_length: In tokens. By default the model's.
        columns: The columns of `data`, if they have no usual names.
        reading: How the files of `data` and `corpus` are read.
        overwrite: Replace a run that has another model, other data or other settings.
        devices: One for each process to train on. By default every GPU, or else the CPU in this process.
        report_to: The names of Accelerate's trackers, such as "tensorboard" or "wandb".
        trust_remote_code: Let a model that is given by name run its own code.
        show_progress_bar: Show the progress of mining and training.
        say: Gets the lines that tell what is used and what is left out.
        started_at: The `time.time()` from which the recipe's `max_minutes` count. By default that of this call.
    """
    recipe = Recipe() if recipe is None else recipe
    reading = DEFAULT_OPTIONS if reading is None else reading
    started_at = time.time() if started_at is None else started_at
    report_to = check_trackers(report_to)
    options = options_from(FineTuningOptions, locals())
    rank_devices = choose_rank_devices(devices)
    if not rank_devices:
        return run_job(options)
    result = run_on_local_ranks(options, rank_devices)
    if isinstance(model, BaseModel):
        load_saved_weights(model, output, trust_remote_code)
    return result
