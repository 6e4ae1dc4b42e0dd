"""Importing the optional dependencies."""

import importlib
from typing import Any

from .diagnostics import error


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as problem:
        hint = f"in archdsl's folder, run: pip install '.[{extra}]'  (or: pip install {problem.name})"
        raise error("extra", f"{purpose} needs {problem.name}, which is not installed", hint=hint) from None
