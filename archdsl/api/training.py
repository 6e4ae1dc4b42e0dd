"""Training a network, and reading a run's images."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..diagnostics import error
from .networks import Location

if TYPE_CHECKING:
    from torch import Tensor

    from ..training.fitting import Request
    from ..training.run import Run

SHORTCUTS = {"epochs": "train.epochs", "batch": "train.batch", "lr": "train.optimizer.lr"}


def request_for(spec: Location, data: Any, overrides: Mapping[str, Any] | None, options: dict[str, Any]) -> "Request":
    from ..training.fitting import Request

    recipe = {name: value for short, name in SHORTCUTS.items() if (value := options.get(short)) is not None}
    others = {name: value for name, value in options.items() if name not in SHORTCUTS}
    if unknown := others.keys() - {*Request.__dataclass_fields__} | others.keys() & {"overrides"}:
        name = min(unknown)
        raise error("argument", f"there is no option {name!r}", hint=f"for a parameter, write set={{{name!r}: ...}}")
    return Request(spec, data, {**(overrides or {}), **recipe}, **others)


def train(spec: Location, /, data: Any, *, set: Mapping[str, Any] | None = None, **options: Any) -> "Run":
    """Train a classifier as `archdsl train` does, and return its run, which `load` accepts.

    `data` is a name, a folder, a torch Dataset, or (train, test), (train, val, test) or a dict of them.
    `set` holds what `--set` would. The options are epochs, batch, lr, network, data_dir, out, seed, device, precision,
    optimize, pretrained, reset, tensorboard and quiet.
    """
    from ..training.launch import start

    return start(request_for(spec, data, set, options))


def resume(
    run: Location, /, data: Any = None, *, data_dir: Any = None, device: str | None = None, quiet: bool = False
) -> "Run":
    """Carry on exactly where a run stopped. `data` says where its data set is now, if that has moved."""
    from ..training import launch

    return launch.resume(run, data, data_dir, device, quiet)


def batches(
    run: Location,
    /,
    data: Any = None,
    *,
    data_dir: Any = None,
    split: str | None = None,
    images: int | None = None,
    batch: int = 64,
) -> "Iterator[tuple[Tensor, Tensor]]":
    """Images as a run's network takes them, with their class numbers. By default, all of its own test split."""
    from ..training import inference
    from ..training.run import Run

    opened = Run.open(run)
    samples = inference.split_of(opened, data, data_dir, split)[1]
    return inference.prepared(samples.some(images), opened.record.preprocessing, batch)
