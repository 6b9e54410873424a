"""Running a command, and reporting its error in one line."""

import os
import signal
import sys
from typing import Annotated, Any

import transformers
import typer

from .. import __version__
from ..distributed import launcher
from . import encode, mine, train
from .options import option

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(epilog=encode.EXAMPLES)(encode.encode)
app.command(epilog=mine.EXAMPLES)(mine.mine)
app.command(epilog=train.EXAMPLES)(train.train)


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _commands(
    version: Annotated[
        bool, option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Embed, mine and fine-tune with sentence-transformers, on any number of processes. A command resumes."""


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
