"""Finding the model that the command line names."""

import runpy
import sys
from pathlib import Path

from torch import nn

from ...diagnostics import error, suggest
from ..hubs import FORMS, hub_model, is_hub_name


def named_model(source: str) -> tuple[nn.Module, tuple[int, ...] | None]:
    """The model, without pretrained weights, and its usual input if it has one."""
    if is_hub_name(source):
        model, preprocessing = hub_model(source)
        return model, preprocessing.input
    place, _, name = source.rpartition(":")
    if not place.endswith(".py"):
        raise error("import", f"{source!r} names no model", hint=f"write {FORMS} or FILE.py:CLASS")
    return _from_file(Path(place), name), None


def _from_file(path: Path, name: str) -> nn.Module:
    if not path.is_file():
        raise error("file", f"there is no file {path}")
    sys.path.insert(0, str(path.resolve().parent))  # as Python does for a script, so that its own imports work
    try:
        names = runpy.run_path(str(path), run_name=path.stem)
        found = names.get(name)
        model = found() if callable(found) and not isinstance(found, nn.Module) else found
    except Exception as problem:
        hint = "the class must build with no arguments; if it can't, name a function that builds it"
        raise error("import", f"{path}:{name} raised {type(problem).__name__}: {problem}", hint=hint) from None
    if name not in names:
        raise error(
            "import", f"{path} defines no {name!r}", hint=suggest(name, (key for key in names if key[0] != "_"))
        )
    if not isinstance(model, nn.Module):
        raise error("import", f"{path}:{name} gives a {type(model).__name__}, not an nn.Module")
    return model
