"""Installs the stand-in GPU in every interpreter that has this folder on its PYTHONPATH: pytest, ranks and workers."""

import gc
import sys
from pathlib import Path

if "accelerate.commands.launch" not in sys.orig_argv:  # the launcher computes nothing
    sys.path.append(str(Path(__file__).parents[3]))
    gc.disable()  # collecting among the libraries' objects takes seconds, and finds nothing
    from tests.support import flash_stub, standin

    standin.install()
    flash_stub.install()  # a worker fetches its kernels itself
    gc.freeze()
    gc.enable()
