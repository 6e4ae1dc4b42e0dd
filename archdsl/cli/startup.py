"""Loading PyTorch for a command."""

import atexit
import gc
import importlib
import sys

from ..support.garbage import uncollected


def load_torch() -> None:
    """Its modules last until the exit, so the collector needn't walk them: not now, later, or at the exit."""
    if "torch" not in sys.modules:
        with uncollected():
            importlib.import_module("torch")
            gc.freeze()
        atexit.register(gc.freeze)
