"""Finding the model that the command line names."""

import runpy
import sys
from pathlib import Path

from torch import nn

from ...diagnostics import error, suggest
from ...support.extras import require
from ..hubs import torchvision_weights


def named_model(source: str) -> tuple[nn.Module, tuple[int, ...] | None]:
    """The model, without pretrained weights, and its usual input if it has one."""
    place, _, name = source.rpartition(":")
    if place == "torchvision":
        from torchvision import models

        side = torchvision_weights(name, "import").transforms().crop_size[0]
        # These two warn about their slow initialisation unless told what to do. A ViT is built for 224 pixels.
        options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        model = models.get_model(name, **options)
        return model, (3, *[getattr(model, "image_size", side)] * 2)
    if place == "timm":
        timm = require("timm", "timm", "a timm model")
        try:
            model = timm.create_model(name)
        except RuntimeError as problem:
            raise error(
                "import", f"timm can't make {name!r}: {problem}", hint=suggest(name, timm.list_models())
            ) from None
        return model, tuple(model.pretrained_cfg["input_size"])
    if not place.endswith(".py"):
        raise error("import", f"{source!r} names no model", hint="write torchvision:NAME, timm:NAME or FILE.py:CLASS")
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
