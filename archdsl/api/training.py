"""Training a network, and using the run."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..diagnostics import error
from .networks import Location

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ..training.predictor import Predictor
    from ..training.request import Request
    from ..training.run import Run

SHORTCUTS = {"epochs": "train.epochs", "batch": "train.batch", "lr": "train.optimizer.lr"}


def request_for(spec: Any, data: Any, overrides: Mapping[str, Any] | None, options: dict[str, Any]) -> "Request":
    from ..training.request import Request

    recipe = {name: value for short, name in SHORTCUTS.items() if (value := options.get(short)) is not None}
    others = {name: value for name, value in options.items() if name not in SHORTCUTS}
    if unknown := others.keys() - {*Request.__dataclass_fields__} | others.keys() & {"overrides"}:
        name = min(unknown)
        raise error("argument", f"there is no option {name!r}", hint=f"for a parameter, write set={{{name!r}: ...}}")
    return Request(spec, data, {**(overrides or {}), **recipe}, **others)


def train(spec: "Location | nn.Module", /, data: Any, *, set: Mapping[str, Any] | None = None, **options: Any) -> "Run":
    """Train as `archdsl train` does, and return the run, which `load` and `predictor` accept.

    `spec` may be a plain nn.Module, which is trained in place. `data` is a name, a folder, a CSV, a torch Dataset, or
    (train, test), (train, val, test) or a dict of them. `set` holds what `--set` would. The options are epochs, batch,
    lr, network, data_dir, out, seed, device, precision, optimize, pretrained, reset, tensorboard and quiet;
    `loss(outputs, targets)`, which gives a batch's mean loss; and `on_epoch(metrics)`.
    """
    from ..training.launch import start

    return start(request_for(spec, data, set, options))


def resume(
    run: Location,
    /,
    data: Any = None,
    *,
    data_dir: Any = None,
    device: str | None = None,
    quiet: bool = False,
    model: "nn.Module | None" = None,
    loss: "Callable[[Any, Any], Tensor] | None" = None,
    on_epoch: Callable[[dict[str, float]], object] | None = None,
) -> "Run":
    """Carry on exactly where a run stopped. `data` says where its data set is now, if that has moved.

    Datasets, a plain `model` and a `loss` function aren't stored, so they must be given again.
    """
    from ..training import launch

    return launch.resume(run, data, data_dir, device, quiet, model, loss, on_epoch)


def predictor(
    run: Location, /, *, best: bool = False, device: str | None = None, model: "nn.Module | None" = None
) -> "Predictor":
    """A function from a path, a PIL image or a list of them to what `predict --json` gives.

    It has `classes`, `transform` and `model`. The run of a plain module needs one like it as `model`.
    """
    from ..training.predictor import Predictor
    from ..training.run import opened

    return Predictor(opened(run, model), best, device)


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
    """Images as a run's network takes them, with their labels or masks. By default, all of its own test split."""
    from ..training import inference
    from ..training.run import opened

    found = opened(run)
    how, samples = inference.preprocessing_of(found), inference.split_of(found, data, data_dir, split)[1]
    return inference.prepared(samples.some(images), how, batch)
