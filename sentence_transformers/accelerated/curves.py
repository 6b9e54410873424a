"""Draw a run's curves: python -m sentence_transformers.accelerated.curves OUTPUT_PATH [curves.png]"""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from collections import defaultdict
from pathlib import Path

from .training.fit.metrics import METRICS
from .utils.checks import require

Curve = dict[int, float]
_COLUMNS = 3


def read_curves(output_path: str | os.PathLike[str]) -> dict[str, Curve]:
    """Return each metric's values by step. The path is `fit`'s `output_path`, or the metrics file in it."""
    path = Path(output_path, METRICS) if Path(output_path).is_dir() else Path(output_path)
    curves: dict[str, Curve] = defaultdict(dict)
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line) if line.strip() else {}
                for name in record.keys() - {"step", "epoch"}:
                    curves[name][int(record["step"])] = math.nan if record[name] is None else float(record[name])
            except (ValueError, KeyError, TypeError, AttributeError):
                if line.endswith("\n"):  # otherwise the run is writing it now, or was killed
                    raise ValueError(f"Line {number} of {str(path)!r} is not a record of metrics.") from None
    if not curves:
        raise ValueError(f"{str(path)!r} holds no metrics yet.")
    return dict(sorted(curves.items()))


def draw_curves(output_path: str | os.PathLike[str], image: str | os.PathLike[str]) -> None:
    """Plot a panel for each objective or group, with its training and validation losses, and for each other metric."""
    require("plots", "matplotlib")
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, Curve]] = defaultdict(dict)
    for name, curve in read_curves(output_path).items():
        split, *owner, term = name.split("/") if "/" in name else ("", name)
        panels["/".join(owner) + " losses" if owner else term][f"{split} {term}"] = curve
    rows = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(4.5 * _COLUMNS, 3 * rows), layout="constrained")
    for place, title in enumerate(sorted(panels, key=lambda title: ("loss" not in title or "scale" in title, title))):
        axes = figure.add_subplot(rows, _COLUMNS, place + 1, xlabel="step")
        axes.set_title(title, parse_math=False)
        for label, curve in panels[title].items():
            axes.plot(list(curve), list(curve.values()), ".-" if label.startswith("train") else "o--", label=label)
        for text in axes.legend(fontsize="small").get_texts():
            text.set_parse_math(False)
    figure.savefig(image)


def main() -> None:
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
