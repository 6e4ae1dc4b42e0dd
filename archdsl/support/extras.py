"""Importing the optional dependencies."""

import importlib
import re
import shlex
import sys
from typing import Any

from ..diagnostics import error


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as problem:
        from importlib.metadata import requires

        wanted = [
            line.partition(";")[0] for line in requires("archdsl") or () if re.search(rf"extra == .{extra}.$", line)
        ]
        hint = f"install the {extra} extra: {shlex.join([sys.executable, '-m', 'pip', 'install', *wanted])}"
        raise error("extra", f"{purpose} needs {problem.name}, which is not installed", hint=hint) from None
