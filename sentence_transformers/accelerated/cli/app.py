"""Running a command, and reporting its error in one line."""

import os
import re
import signal
import sys
from typing import Annotated, Any

import transformers
import typer

from .. import __version__
from ..distributed import launcher
from . import encode, mine, train
from .options import option

_OPTION = re.compile(r"`(format|encoding|quoted|changes|changes_since|task|batch_size|truncate_dim)`")
_FLAGS = {"quoted": "--quoted or --no-quoted"}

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


def _in_flags(message: str) -> str:
    """Reword an error for the shell: `quoted` becomes --quoted, and "--overwrite (overwrite=True)" just the flag."""
    message = re.sub(r"(--[\w-]+(?: \w+)?) \(\w+=[^()]*\)", r"\1", message)
    return _OPTION.sub(lambda match: _FLAGS.get(match[1], f"--{match[1].replace('_', '-')}"), message)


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
        sys.exit(" ".join(f"error: {_in_flags(str(error)) if is_ours else repr(error)}".split()))
