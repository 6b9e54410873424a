"""Sending a run's metrics to Accelerate's trackers, such as TensorBoard or Weights & Biases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers, get_available_trackers

from ..utils.checks import install_hint
from ..utils.io import files_under

_PROJECT = "st-accelerated"


def check_trackers(names: str | Sequence[str]) -> list[str]:
    """Return the trackers' names. Refuse one that is unknown or not installed, which Accelerate would pass over."""
    given = [names] if isinstance(names, str) else names
    wanted = [name.strip().lower() for entry in given for name in entry.split(",")]
    wanted = [name for name in dict.fromkeys(wanted) if name not in ("", "none")]
    installed = [str(tracker) for tracker in get_available_trackers()]
    for name in wanted:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise ValueError(f"`report_to` takes {', '.join(LOGGER_TYPE_TO_CLASS)}, got {name!r}.")
        if name not in installed:
            hint = install_hint(name) if name == "tensorboard" else f"Run: pip install {name}"
            raise ImportError(f"`report_to` names {name}, which is not installed. {hint}")
    return wanted


@contextmanager
def tracking(
    accelerator: Accelerator, names: Sequence[str], folder: Path, settings: dict[str, object]
) -> Iterator[None]:
    """Give the run's own Accelerator these trackers. Those that write files put them into `folder`."""
    if not names:
        yield
        return
    accelerator.project_configuration.set_directories(str(folder))
    accelerator.log_with = filter_trackers(list(names), str(folder))
    plain_settings = {name: value for name, value in settings.items() if isinstance(value, int | float | str)}
    accelerator.init_trackers(_PROJECT, plain_settings)
    try:
        yield
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()


def list_log_files(folder: Path, output: Path) -> list[str]:
    """Return the names within `output` of the files that the trackers have written into `folder`."""
    logs = folder / _PROJECT
    return [(logs / name).relative_to(output).as_posix() for name in files_under(logs)]
