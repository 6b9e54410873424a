"""A fixture for conftest files: a faster path that fails must fail its test, and not hide behind stock's."""

import pytest
from sentence_transformers.accelerated.modeling import fallback

note_failure = fallback.note_failure


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    def fail(model, name, problem, may_last):
        raise AssertionError(f"{name} failed: {problem}")

    monkeypatch.setattr(fallback, "note_failure", fail)


@pytest.fixture
def falling_back(monkeypatch, no_fallback):
    monkeypatch.setattr(fallback, "note_failure", note_failure)
