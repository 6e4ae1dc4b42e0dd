"""The Python interface."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import analysis
from .diagnostics import error
from .elaborate import Program, elaborate

if TYPE_CHECKING:
    from torch import nn

    from .training.run import Run

Location = str | PathLike[str]
NOTEBOOK_ROWS = 60


def is_run(spec: Location) -> bool:
    return Path(spec, "run.json").is_file()


def program_and_model(
    spec: Location, parameters: Mapping[str, Any], network: str | None
) -> "tuple[Program, nn.Module]":
    if is_run(spec):
        from .training.run import Run

        if network:
            raise error("argument", "a run holds one network, so none can be chosen")
        return Run.open(spec).trained(parameters)
    program = elaborate(spec, parameters, network)
    from .runtime import build

    return program, build(program.network)


def load(spec: Location, /, *, optimize: bool = False, network: str | None = None, **parameters: Any) -> "nn.Module":
    """Build a spec's network, or a run's with its trained weights and in eval mode.

    `spec` is a path, the name of a bundled spec, or a run folder. Other keywords set the network's parameters.
    With `optimize`, the module computes the same function with the same `state_dict`, faster.
    """
    program, model = program_and_model(spec, parameters, network)
    if optimize:
        from .optimize import optimized

        return optimized(model, program.network)
    return model


class Report(analysis.Report):
    """In a notebook, it shows itself as a diagram and a table."""

    def _repr_html_(self) -> str:
        from base64 import b64encode

        from .emit.dot import dot_source, render
        from .emit.table import html_table

        depth = next(depth for depth in (None, 3, 2, 1) if depth == 1 or len(self.rows(depth)) <= NOTEBOOK_ROWS)
        picture = b64encode(render(dot_source(self.network), "svg")).decode()
        return f'<img alt="diagram" src="data:image/svg+xml;base64,{picture}">{html_table(self, depth, 1)}'


def analyze(spec: Location, /, *, network: str | None = None, **parameters: Any) -> Report:
    """Shapes, parameters, MACs and receptive fields, without importing torch."""
    return Report(elaborate(spec, parameters, network).network)


def train(
    spec: Location,
    /,
    data: Any,
    *,
    set: Mapping[str, Any] | None = None,
    network: str | None = None,
    epochs: int | None = None,
    batch: int | None = None,
    lr: float | None = None,
    reset: str | Sequence[str] = (),
    **options: Any,
) -> "Run":
    """Train a classifier as `archdsl train` does, and return its run, which `load` accepts.

    `data` is a name, a folder, a torch Dataset, or (train, test), (train, val, test) or a dict of them.
    `set` holds what `--set` would. The options are data_dir, out, seed, device, precision, optimize, pretrained,
    tensorboard and quiet.
    """
    from .training.fitting import Request
    from .training.launch import start

    if options.get("pretrained"):
        options["pretrained"] = fspath(options["pretrained"])
    recipe = {"train.epochs": epochs, "train.batch": batch, "train.optimizer.lr": lr}
    overrides = {**(set or {}), **{name: value for name, value in recipe.items() if value is not None}}
    return start(Request(spec, data, overrides, network, reset=[reset] if isinstance(reset, str) else reset, **options))


def resume(run: Location, /, data: Any = None, **options: Any) -> "Run":
    """Carry on exactly where a run stopped. The options are data_dir, device and quiet."""
    from .training import launch

    return launch.resume(run, data, **options)


def from_module(model: "nn.Module", input: Sequence[int] | Mapping[str, Sequence[int]], name: str | None = None) -> str:
    """A spec with the same function and `state_dict` keys as `model`, checked against it.

    `input` is a shape without the batch axis, or a dict of them in the order of `forward`'s arguments.
    """
    from . import importer

    return importer.from_module(model, input, name)
