"""Optional dependencies."""

from __future__ import annotations

from importlib.util import find_spec


def install_hint(extra: str) -> str:
    return f'In the project\'s folder, run: pip install ".[{extra}]"'


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ImportError(f"{module} is not installed. {install_hint(extra)}")
