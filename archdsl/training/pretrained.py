"""Starting from other weights."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.downloads import timing_out
from ..diagnostics import error
from ..interop.hubs import torchvision_weights
from ..ir.recipe import CenterCrop, Preprocessing
from ..support.extras import require
from .optimizer import is_under, require_labels
from .run import Run, load_tensors

SHOWN_MISMATCHES = 8


class Pretrained(NamedTuple):
    weights: dict[str, Tensor]
    preprocessing: Preprocessing | None = None  # what the weights were trained with, where the source says


def fetch(source: str) -> Pretrained:
    """`source` is a file, a run, `torchvision:NAME` or `timm:NAME`."""
    hub, _, name = source.partition(":")
    if hub in ("torchvision", "timm"):
        try:
            with timing_out():
                return _torchvision(name) if hub == "torchvision" else _timm(name)
        except (OSError, RuntimeError) as problem:
            hint = "check the name and the network, or pass a downloaded file"
            raise error("download", f"can't get {source}: {str(problem).strip().splitlines()[0]}", hint=hint) from None
    path = Path(source).expanduser()
    if path.is_dir():
        run = Run.open(path)
        return Pretrained(run.weights(), run.record.preprocessing)
    if not path.is_file():
        raise error("weights", f"there is no file or run {source!r}", hint="or write torchvision:NAME or timm:NAME")
    return Pretrained(load_tensors(path)[0] if path.suffix == ".safetensors" else _torch_file(path))


def _torchvision(name: str) -> Pretrained:
    from torchvision import models

    weights = torchvision_weights(name, "weights")
    own = weights.transforms()
    fit = CenterCrop(fraction=own.crop_size[0] / own.resize_size[0], interpolation=own.interpolation.value)
    preprocessing = Preprocessing(input=(3, own.crop_size[0], own.crop_size[0]), fit=fit, mean=own.mean, std=own.std)
    # Through the model, which brings the keys of old files up to date.
    return Pretrained(models.get_model(name, weights=weights).state_dict(), preprocessing)


def _timm(name: str) -> Pretrained:
    timm = require("timm", "timm", "a timm model")
    model = timm.create_model(name, pretrained=True)
    own = timm.data.resolve_model_data_config(model)
    fit = CenterCrop(fraction=min(1.0, own["crop_pct"]), interpolation=own["interpolation"])
    return Pretrained(
        model.state_dict(), Preprocessing(input=own["input_size"], fit=fit, mean=own["mean"], std=own["std"])
    )


def _torch_file(path: Path) -> dict[str, Tensor]:
    hint = "save the weights alone, with torch.save(model.state_dict(), FILE)"
    try:
        found: Any = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError):
        raise error(
            "weights", f"{path} is damaged, or holds more than tensors and so isn't safe to load", hint=hint
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):
        found = found[key] if isinstance(found, dict) and isinstance(found.get(key), dict) else found
    if not (isinstance(found, dict) and found and all(isinstance(value, Tensor) for value in found.values())):
        raise error("weights", f"{path} doesn't hold a state_dict", hint=hint)
    for wrapper in ("module.", "_orig_mod."):  # DistributedDataParallel and torch.compile
        if all(key.startswith(wrapper) for key in found):
            found = {key.removeprefix(wrapper): value for key, value in found.items()}
    return found


def load_into(model: nn.Module, weights: dict[str, Tensor], reset: Iterable[str]) -> list[str]:
    """Load all but the keys under `reset`, and return those. Any other difference is an error."""
    own = model.state_dict()
    require_labels((label for label in reset if not any(is_under(key, label) for key in weights)), model, "--reset")
    skipped = [key for key in {**own, **weights} if any(is_under(key, label) for label in reset)]
    problems = {}
    for key in {**own, **weights}:
        if key in skipped or (key not in weights and key.endswith("num_batches_tracked")):
            continue
        if key not in weights or key not in own:
            problems[key] = "is not in the network" if key in weights else "is not in the weights"
        elif own[key].shape != weights[key].shape:
            problems[key] = f"is {tuple(weights[key].shape)} in the weights and {tuple(own[key].shape)} in the network"
    if problems:
        lines = [f"\n  {key} {problem}" for key, problem in list(problems.items())[:SHOWN_MISMATCHES]]
        layers = dict.fromkeys(key.rpartition(".")[0] or key for key in problems)
        hint = f"to start those layers afresh, add --reset {' --reset '.join(layers)}" if len(layers) <= 4 else None
        raise error("weights", f"{len(problems)} keys of the weights don't fit the network:{''.join(lines)}", hint=hint)
    model.load_state_dict({key: value for key, value in weights.items() if key not in skipped}, strict=False)
    return skipped
