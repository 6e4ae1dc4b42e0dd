"""The Python interface."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import analysis
from .elaborate import elaborate

if TYPE_CHECKING:
    from torch import nn


def load(
    spec: str | PathLike[str], /, *, optimize: bool = False, network: str | None = None, **parameters: Any
) -> "nn.Module":
    """Build a spec's network, or a run's with its trained weights and in eval mode.

    `spec` is a path, the name of a bundled spec, or a run folder. Other keywords set the network's parameters.
    With `optimize`, the module computes the same function with the same `state_dict`, faster.
    """
    from .runtime import build

    if Path(spec, "run.json").is_file():
        from .training.run import Run

        program, model = Run.open(Path(spec)).trained(parameters, network)
    else:
        program = elaborate(spec, parameters, network)
        model = build(program.network)
    if optimize:
        from .optimize import optimized

        return optimized(model, program.network)
    return model


def analyze(spec: str | PathLike[str], /, *, network: str | None = None, **parameters: Any) -> analysis.Report:
    """Shapes, parameters, MACs and receptive fields, without importing torch."""
    return analysis.analyze(elaborate(spec, parameters, network).network)
