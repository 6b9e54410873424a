"""`encode_corpus`: its arguments, and the parts that a run is made of."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
from accelerate import Accelerator
from sentence_transformers import SentenceTransformer

from ..digests import digest_items
from ..distributed import launcher
from ..distributed.process_group import SINGLE_PROCESS, ProcessGroup, world_group
from ..encoding.encoder import Runtime
from ..encoding.engines.pool import Pool
from ..encoding.npy.record import Record
from ..jobs.loading import default_prompt, load_model
from ..readers.documents import DocumentReader, names_of
from ..readers.listing import is_hidden, name_within, would_be_listed
from ..readers.options import ReadOptions
from ..readers.shards import Shard, find_shards, parse_task
from ..storage.folder import Folder, Location, token
from ..storage.places import Places, is_within
from ..utils.checks import checked_count
from ..utils.logging import logger
from .history import CHANGE_FORMATS
from .index import open_index
from .report import Report
from .run import Run, RunOptions
from .state import REJECTED, State, check_is_ours, latest
from .vectors import precision_of, prompted_call


def encode_corpus(
    model: SentenceTransformer | Location,
    inputs: Any,
    output: Location,
    id_column: str | None = None,
    text_columns: str | Sequence[str] | None = None,
    prompt: str | None = None,
    dtype: str = "float32",
    *,
    keep_columns: str | Sequence[str] | None = None,
    prompt_name: str | None = None,
    encode_as: Literal["query", "document"] = "document",
    truncate_dim: int | None = None,
    normalize_embeddings: bool = False,
    ranges: np.ndarray | None = None,
    changes: Location | None = None,
    changes_since: int | None = None,
    overwrite: bool = False,
    allow_removal: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    task: str | tuple[int, int] | None = None,
    runtime: Location = "torch",
    devices: Sequence[str] | None = None,
    pool: dict[str, Any] | None = None,
    accelerator: Accelerator | None = None,
    batch_size: int | None = None,
    format: str | None = None,
    encoding: str | None = None,
    quoted: bool | None = None,
    header: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    show_progress_bar: bool | None = None,
) -> Report:
    """Embed a corpus into a folder of Parquet files with ids. Calling it again resumes, or updates the folder.

    Args:
        model: A model, or its name or path.
        inputs: Files, folders, globs or fsspec URLs, or one `datasets.Dataset`.
        output: A folder or URL.
        id_column: Without one, a document's id is "file:row".
        text_columns: They are joined by a space. By default "text".
        prompt: By default that of an existing output, or else the model's document prompt. "" means none.
        dtype: float32, float16, int8, uint8, binary or ubinary.
        keep_columns: Columns that are carried along into the output.
        prompt_name: One of the model's prompts.
        encode_as: Take the prompt and route of `encode_document` or of `encode_query`.
        truncate_dim: Keep only so many dimensions.
        normalize_embeddings: Scale the vectors to length 1.
        ranges: The calibration for int8 and uint8. By default it comes from a sample of the corpus.
        changes: A .parquet, .csv or .jsonl file for the ids that are changed or removed since the last complete run.
            If there are none, an existing file keeps its list.
        changes_since: List the changes since this revision, the `revision` of an earlier report. 0 lists every id.
        overwrite: Replace an output that has another model or other options.
        allow_removal: Confirm a run that removes over a fifth of the output's documents.
        on_error: With "skip", bad rows and damaged shards are listed in `_rejected.jsonl`, and left out.
        task: Such as "3/20", to run one of 20 independent jobs. The last to end completes the output.
        runtime: As for `start_multi_process_pool`.
        devices: One for each worker. By default every GPU, or else every core; under a launcher, the ranks.
        pool: From `start_multi_process_pool`, in place of `devices` and `runtime`.
        accelerator: Its ranks divide the shards.
        batch_size: The most texts in one pass through the model.
        format: lines, csv, tsv, jsonl, json or parquet. By default each file's name decides.
        encoding: As for `read_records`.
        quoted: As for `read_records`.
        header: False for CSV and TSV files without one. Their columns are then "1", "2", ...; two are id and text.
        storage_options: For the file system of each URL.
        trust_remote_code: Let a model that is given by name run its own code.
        show_progress_bar: By default, when logging is at INFO or below.
    """
    with ExitStack() as stack:
        group, accelerator = stack.enter_context(on_ranks(accelerator))
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', got {on_error!r}.")
        if changes is not None and not os.fspath(changes).lower().endswith(CHANGE_FORMATS):
            raise ValueError(f"`changes` must name a {', '.join(CHANGE_FORMATS)} file, got {os.fspath(changes)!r}.")
        if changes_since is not None:
            changes_since = checked_count("`changes_since`", changes_since, least=0)
            if changes is None:
                raise ValueError("`changes_since` needs `changes`, the file to write the list to.")
        options: dict[str, Any] = {"precision": precision_of(dtype), "ranges": ranges, "truncate_dim": truncate_dim}
        options |= {"prompt": prompt, "prompt_name": prompt_name, "normalize_embeddings": normalize_embeddings}
        options |= {} if batch_size is None else {"batch_size": batch_size}
        columns: dict[str, Any] = {
            "id_column": next(iter(names_of("id_column", id_column)), None),
            "text_columns": names_of("text_columns", text_columns) or ["text"],
            "keep_columns": names_of("keep_columns", keep_columns),
        }
        reader = DocumentReader(**columns, options=ReadOptions(format, encoding, quoted, header))
        which, folder = parse_task(task), Folder(output, storage_options)
        changes_file = None if changes is None else Folder(changes, storage_options)
        shards = find_shards(inputs, format, storage_options, folder)
        folder.check_writable()
        check_is_ours(folder, overwrite)
        if changes_file is not None:
            _check_changes_file(changes_file, folder, shards, would_be_listed(changes_file, inputs, storage_options))
        if group.is_main and id_column and (plain := [each.name for each in shards if each.format == "lines"]):
            logger.warning(f"Files of lines have no id column, so their ids are file:row: {plain!r:.200}.")
        if len(set(group.all_gather_object(digest_items(f"{each.name} {each.size}" for each in shards)))) > 1:
            raise ValueError("The ranks find different input files. Give each machine the same ones.")

        name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        encoder = load_model(model, trust_remote_code, device="cpu")
        pool = stack.enter_context(workers(encoder, pool, devices, runtime, accelerator))
        recorded = None if overwrite else group.broadcast_object(lambda: _recorded_prompt(folder))
        call = prompted_call(encoder, pool, encode_as, options | {"accelerator": accelerator}, recorded)
        engine = stack.enter_context(call.engine(shared=False))
        record = Record.of(call, engine, iter(()))
        if not np.isfinite(record.probe).all():
            raise ValueError("The model gives vectors that are not finite.")
        name = name or getattr(getattr(encoder[0], "config", None), "name_or_path", None) or None
        settings = State(1, name, {"dtype": dtype, **columns}, record, token(), oldest=0)
        if any(group.all_gather_object(settings.vector_differences(group.broadcast_object(lambda: settings), encoder))):
            raise ValueError("The ranks have different models or options.")

        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="st-accelerated-")))
        show = logger.isEnabledFor(logging.INFO) if show_progress_bar is None else show_progress_bar
        index = stack.enter_context(open_index(scratch))
        is_given = prompt is not None or prompt_name is not None or encode_as is None
        inherited = not is_given and recorded not in (None, default_prompt(encoder, encode_as))
        skip = on_error == "skip"
        run = RunOptions(which, skip, overwrite, allow_removal, changes_file, changes_since, show, inherited)
        return Run(call, engine, group, shards, reader, folder, settings, run, scratch, index).run()


def _recorded_prompt(output: Folder) -> str | None:
    state = latest(output)
    return None if state is None else state.record.options["prompt"]


def _check_changes_file(file: Folder, output: Folder, shards: Sequence[Shard], is_in_input: bool) -> None:
    """Refuse a file of changes that would replace an input or a file of the job, or would later be read as either."""
    if is_within(file, output):
        name = "/".join(name_within(file, output.root))
        if name.lower() == REJECTED:
            raise ValueError(f"The job writes its rejected rows to {file.location}. Give the changes another name.")
        if not is_hidden(name):
            advice = f"Call it _{name}, or put it elsewhere."
            raise ValueError(f"In the output folder, {name or file.location} would be read as vectors. {advice}")
    else:
        same = Places([file])
        if is_in_input or any(same.hold(shard.system, shard.path) for shard in shards):
            raise ValueError(f"`changes` names {file.location}, which is among the input files. Put it elsewhere.")
    file.check_writable(is_file=True)


@contextmanager
def on_ranks(accelerator: Accelerator | None) -> Iterator[tuple[ProcessGroup, Accelerator | None]]:
    """Yield the launcher's ranks, which all get an error that one has, or else this process alone."""
    if accelerator is None and launcher.world_size() == 1:
        yield SINGLE_PROCESS, None
        return
    with launcher.accelerator_or_default(accelerator) as accelerator, (group := world_group()).guard():
        yield group, accelerator


@contextmanager
def workers(model: Any, pool: Any, devices: Sequence[str] | None, runtime: Location, accelerator: Any) -> Iterator[Any]:
    """Yield the pool that does a job's encoding. Under a launcher it stands for this rank."""
    if pool is not None:
        if devices is not None or runtime != "torch":
            raise ValueError("A pool has its own devices and runtime. Pass only one of them.")
        yield pool
    elif accelerator is not None:
        if devices is not None:
            raise ValueError("Under a launcher the ranks are the workers. Leave out the devices.")
        yield Pool(model, None, Runtime(runtime))
    else:
        with model.start_multi_process_pool(devices, **{} if runtime == "torch" else {"runtime": runtime}) as pool:
            yield pool
