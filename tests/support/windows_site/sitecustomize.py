"""Imitates Windows in every interpreter that has this folder on its PYTHONPATH, before it imports this package."""

import gc
import sys
from pathlib import Path

if not any("resource_tracker" in argument or argument.endswith("cpuinfo.py") for argument in sys.orig_argv):
    sys.path.append(str(Path(__file__).parents[3]))
    gc.disable()
    from tests.support import windows

    windows.install()
    gc.freeze()
    gc.enable()
    print("A start-up script may print.", flush=True)
