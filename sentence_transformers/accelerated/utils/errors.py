"""Errors that one package raises and another catches."""


class CannotResumeError(ValueError):
    """A checkpoint does not fit the run that wants to resume from it. The first sentence gives the cause."""
