"""What a command prints: its results, and the package's errors and warnings with flags in place of Python's names."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Mapping

from ..distributed import launcher

_FLAG_AND_ARGUMENT = re.compile(r"(--[\w-]+(?: \w+)?) \(\w+=[^()]*\)")  # --overwrite (overwrite=True)
_QUOTED_ARGUMENT = re.compile(r"`(\w+)`")
_LEADING_ARGUMENT = re.compile(r"^(\w+)(?= must be )")


def say(message: str) -> None:
    """Print a line on the main process."""
    if launcher.rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"  # which on Windows may lack a prompt's or a column's letters
        print(message.encode(encoding, "backslashreplace").decode(encoding), flush=True)


class FlagWording(logging.Filter):
    """Rewords messages for the shell. `flags` gives the running command's flag for each Python argument."""

    def __init__(self, flags: Mapping[str, str]) -> None:
        super().__init__()
        self._flags = flags

    def reword(self, message: str) -> str:
        """Replace an argument that stands in backticks, in brackets after its flag, or before "must be"."""
        message = _FLAG_AND_ARGUMENT.sub(r"\1", message)
        message = _QUOTED_ARGUMENT.sub(self._flag_for, message)
        return _LEADING_ARGUMENT.sub(self._flag_for, message)

    def _flag_for(self, argument: re.Match[str]) -> str:
        return self._flags.get(argument[1], argument[0])

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg = self.reword(record.getMessage())
        record.args = ()
        return True

    def describe_error(self, error: Exception) -> str:
        """Return an error as one line. An error that we did not raise on purpose keeps its type's name."""
        is_expected = isinstance(error, ValueError | OSError | ImportError | RuntimeError)
        message = self.reword(str(error)) if is_expected else repr(error)
        return "error: " + " ".join(message.split())
