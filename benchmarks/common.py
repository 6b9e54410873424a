"""Running contenders in processes of their own, in turns."""

import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Result = dict[str, float]


def measure(script: str, arguments: Sequence[object], stock: bool = False, processes: int = 1) -> Result:
    """Run the script with `--measure`, and return what it passed to `report`."""
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local_addr=127.0.0.1",
        f"--nproc_per_node={processes}",
    ]
    variables = {**os.environ, "SENTENCE_TRANSFORMERS_ACCELERATED": "0" if stock else "1", "ACCELERATE_USE_CPU": "true"}
    if processes == 1:
        launcher = []
    command = [sys.executable, *launcher, os.path.abspath(script), "--measure", *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(done.stdout.split("RESULT ")[1].splitlines()[0])


def report(**result: float) -> None:
    if os.environ.get("RANK", "0") == "0":
        print("RESULT", json.dumps(result), flush=True)


def peak_memory() -> float:
    """This process's highest resident memory so far, in MB. `getrusage` would begin at the parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def show(name: str, results: Sequence[Result]) -> Result:
    """Print each figure's median and range, and return the medians."""
    figures = {key: [result[key] for result in results] for key in results[0]}
    medians = {key: statistics.median(values) for key, values in figures.items()}
    shown = []
    for key, values in figures.items():
        spread = "" if min(values) == max(values) else f" ({min(values):.4g} to {max(values):.4g})"
        shown.append(f"{key} {medians[key]:.4g}{spread}")
    print(f"{name:28}", ", ".join(shown), flush=True)
    return medians


def in_turns(contenders: dict[str, Callable[[], Result]], rounds: int) -> dict[str, Result]:
    runs = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: show(name, [run[name] for run in runs]) for name in contenders}
