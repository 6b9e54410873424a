"""Draw a run's curves: python -m sentence_transformers.accelerated.curves OUTPUT_PATH [curves.png]"""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from .training.fit.metrics import METRICS
from .utils.checks import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curve = dict[int, float]  # a metric's values by step
_COLUMNS = 3


def read_curves(output_path: str | os.PathLike[str]) -> dict[str, Curve]:
    """Return each metric's values by step. The path is `fit`'s `output_path`, or the metrics file in it."""
    path = Path(output_path, METRICS) if Path(output_path).is_dir() else Path(output_path)
    curves: dict[str, Curve] = defaultdict(dict)
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                _add_record(line, curves)
            except (ValueError, KeyError, TypeError, AttributeError):
                if line.endswith("\n"):  # otherwise the run is writing it now, or was killed
                    raise ValueError(f"Line {number} of {str(path)!r} is not a record of metrics.") from None
    if not curves:
        raise ValueError(f"{str(path)!r} holds no metrics yet.")
    return dict(sorted(curves.items()))


def _add_record(line: str, curves: dict[str, Curve]) -> None:
    if not line.strip():
        return
    record = json.loads(line)
    for name in record.keys() - {"step", "epoch"}:
        value = math.nan if record[name] is None else float(record[name])
        curves[name][int(record["step"])] = value


def draw_curves(output_path: str | os.PathLike[str], image: str | os.PathLike[str]) -> None:
    """Plot a panel for each objective or group, with its training and validation losses, and for each other metric."""
    require("plots", "matplotlib")
    from matplotlib.figure import Figure

    panels = _group_into_panels(read_curves(output_path))
    rows = math.ceil(len(panels) / _COLUMNS)
    height = 3 * rows
    figure = Figure(figsize=(4.5 * _COLUMNS, height))
    # Fixed margins take half the time of a layout engine, which draws everything twice.
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.55 / height, top=1 - 0.4 / height, wspace=0.25, hspace=0.45)
    for place, title in enumerate(sorted(panels, key=_losses_first), 1):
        _draw_panel(figure.add_subplot(rows, _COLUMNS, place, xlabel="step"), title, panels[title])
    figure.savefig(image)


def _group_into_panels(curves: dict[str, Curve]) -> dict[str, dict[str, Curve]]:
    """Return the curves by panel title and label. A name is `<split>/<objective>/<term>` or `<split>/<term>`."""
    panels: dict[str, dict[str, Curve]] = defaultdict(dict)
    for name, curve in curves.items():
        prefix, _, term = name.rpartition("/")
        split, _, objective = prefix.partition("/")
        title = f"{objective} losses" if objective else term
        panels[title][f"{split} {term}"] = curve
    return panels


def _losses_first(title: str) -> tuple[bool, str]:
    shows_losses = "loss" in title and "scale" not in title
    return not shows_losses, title


def _draw_panel(axes: Axes, title: str, curves: dict[str, Curve]) -> None:
    # A name may hold dollar signs, which matplotlib would read as a formula.
    axes.set_title(title, parse_math=False)
    for label, curve in curves.items():
        style = ".-" if label.startswith("train") else "o--"
        axes.plot(list(curve), list(curve.values()), style, label=label)
    for text in axes.legend(fontsize="small").get_texts():
        text.set_parse_math(False)


def main() -> None:
    """Draw the curves of the run that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", help="what was given to fit")
    parser.add_argument("image", nargs="?", default="curves.png")
    args = parser.parse_args()
    try:
        draw_curves(args.output_path, args.image)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
