"""Accelerate keeps one state for the process, which would carry a test's settings into the next."""

from contextlib import contextmanager

from accelerate.state import AcceleratorState


@contextmanager
def fresh_state(device_too=False):
    AcceleratorState._reset_state(reset_partial_state=device_too)
    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=device_too)
