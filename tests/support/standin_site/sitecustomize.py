"""Installs the stand-in GPU in every interpreter that has this folder on its PYTHONPATH: pytest, ranks and workers."""

import gc
import sys
from pathlib import Path

_HELPERS = ("accelerate.commands.launch", "cpuinfo.py")  # they compute nothing, and would only start slowly

if not any(argument.endswith(_HELPERS) for argument in sys.orig_argv):
    sys.path.append(str(Path(__file__).parents[3]))
    gc.disable()  # collecting among the libraries' objects takes seconds, and finds nothing
    from tests.support import flash_stub, standin

    standin.install()
    flash_stub.install()  # a worker fetches its kernels itself
    gc.freeze()
    gc.enable()
