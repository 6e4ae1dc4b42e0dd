"""Finding the model that the command line names."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from torch import nn

from ...diagnostics import ArchError, error, suggest
from ..hubs import FORMS, hub_model, is_hub_name

SOURCE = re.compile(r"(?P<place>.+?\.py|\w+):(?P<name>[^(]+)(?P<arguments>\(.*\))?", re.DOTALL)
# A spec's own words for these, which a user may well type.
CONSTANTS = {"true": True, "false": False, "none": None}


def _parts(source: str) -> tuple[str, str, str | None]:
    found = SOURCE.fullmatch(source.strip())
    if not (found and (found["place"].endswith(".py") or is_hub_name(source))):
        raise error("import", f"{source!r} names no model", hint=f"write {FORMS} or FILE.py:NAME(ARGUMENTS)")
    return found["place"], found["name"].strip(), found["arguments"]


def named_model(source: str) -> tuple[nn.Module, tuple[int, ...] | None]:
    """The model, without pretrained weights, and its usual input if it has one."""
    place, name, arguments = _parts(source)
    try:
        if place.endswith(".py"):
            return _from_file(Path(place), name, arguments), None
        model, preprocessing = hub_model(f"{place}:{name}", **eval(f"dict{arguments or '()'}", dict(CONSTANTS)))
    except ArchError:
        raise
    except (Exception, SystemExit) as problem:
        lacks_arguments = isinstance(problem, TypeError) and not arguments
        hint = f"arguments go after the name: '{source}(width=64)'" if lacks_arguments else None
        raise error("import", f"{source} raised {type(problem).__name__}: {problem}", hint=hint) from None
    return model, preprocessing.input


def network_name(source: str, model: nn.Module) -> str:
    place, name, _ = _parts(source)
    name = type(model).__name__ if place == "hf" else name.partition(".")[0]
    return name.title().replace("_", "") if name.islower() else name


def _module_at(path: Path) -> ModuleType:
    """Runs the file as part of its package, or else as `python FILE` would, but not as `__main__`."""
    root, here = path.parent, Path.cwd()
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    if root == path.parent != here and here in path.parents and re.search(rb"(?m)^\s*from\s+\.", path.read_bytes()):
        root = here  # a package needs no __init__.py
    # These stay, as the model may import more when it runs.
    sys.path.insert(0, str(root))
    sys.path += [folder for folder in (str(path.parent), str(here)) if folder not in sys.path]
    if root != path.parent:
        parts = path.relative_to(root).with_suffix("").parts
        module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
        if Path(str(module.__file__)).resolve() != path:
            raise error("import", f"another package called {parts[0]!r} is loaded already, from {module.__file__}")
        return module
    spec = importlib.util.spec_from_file_location(f"archdsl_imported_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_file(path: Path, name: str, arguments: str | None) -> nn.Module:
    if not path.is_file():
        raise error("file", f"there is no file {path}")
    with patch.object(sys, "argv", [str(path)]):  # a script may read its command line as it starts
        names: dict[str, Any] = vars(_module_at(path.resolve()))
        if name not in names:
            hint = suggest(name, (key for key in names if key[0] != "_"))
            raise error("import", f"{path} defines no {name!r}", hint=hint)
        model = names[name]
        if arguments or (callable(model) and not isinstance(model, nn.Module)):
            model = eval(name + (arguments or "()"), {**CONSTANTS, **names})
    if not isinstance(model, nn.Module):
        raise error("import", f"{path}:{name} gives a {type(model).__name__}, not an nn.Module")
    return model
