"""From a spec to a module or a report, and from a module to a spec."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from .. import analysis
from ..diagnostics import error
from ..elaborate import Program
from ..runs import is_run, program_of

if TYPE_CHECKING:
    from torch import nn

Location = str | PathLike[str]
NOTEBOOK_ROWS = 60


def several(given: Any) -> list[Any]:
    """An argument that takes one name or path, or many."""
    is_one = isinstance(given, str | PathLike) or hasattr(given, "state_dict")  # a module, for its taker to refuse
    return [given] if is_one else list(given)


def program_and_model(
    spec: Location, parameters: Mapping[str, Any], network: str | None, best: bool = False
) -> "tuple[Program, nn.Module]":
    program = program_of(spec, parameters, network)
    if is_run(spec):
        from ..training.run import Run

        run = Run.open(spec)
        return program, run.in_own_units(run.trained(program.network, best), program.network)
    if best:
        raise error("argument", f"only a run has best weights, and {spec} is a spec")
    from ..runtime import build

    return program, build(program.network)


def load(
    spec: Location,
    /,
    *,
    optimize: bool = False,
    network: str | None = None,
    best: bool = False,
    pretrained: Location | Sequence[Location] | Mapping[str, Location] | None = None,
    reset: str | Sequence[str] = (),
    **parameters: Any,
) -> "nn.Module":
    """Build a spec's network, or a run's with its last or `best` weights and in eval mode.

    `spec` is a path, the name of a bundled spec, or a run folder. Other keywords set the network's parameters.
    `pretrained` is a source of weights, or a dict of them by label, and `reset` names layers to leave out of it.
    With `optimize`, the module computes the same function with the same `state_dict`, faster.
    """
    program, model = program_and_model(spec, parameters, network, best)
    if pretrained or reset:
        from ..training.pretrained import by_label, fetch_all, load_all

        fresh = several(reset)
        load_all(model, program.network, fetch_all(by_label(pretrained), fresh), fresh)
    if optimize:
        from ..fastpath import optimized

        model = optimized(model, program.network)
    return model


def optimize(model: "nn.Module", /, *, inference: bool = False, precision: str = "float32") -> "nn.Module":
    """Make any module faster, in place: it stays the same object, with the same class, keys and outputs.

    With `inference`, return a separate, frozen snapshot instead, which computes in `precision`: "float32" or "bf16".
    """
    from torch import nn

    from ..fastpath import any_module, fast_path_of
    from ..fastpath.snapshot import Snapshot

    if not isinstance(model, nn.Module):
        raise error(
            "argument",
            f"optimize takes an nn.Module, not a {type(model).__name__}",
            hint="for a spec, use archdsl.load",
        )
    if precision not in ("float32", "bf16"):
        raise error("argument", f"there is no precision {precision!r}", hint="use 'float32' or 'bf16'")
    if inference:
        return Snapshot(model._model if isinstance(model, Snapshot) else model, precision)
    if precision != "float32":
        raise error("argument", "precision is for a snapshot", hint="add inference=True, or train under torch.autocast")
    if not (isinstance(model, Snapshot) or fast_path_of(model) or any_module.captured_call_of(model)):
        any_module.CapturedCall(model)
    return model


def explain(model: "nn.Module", /) -> str:
    """What has been rewritten in an optimised module's calls so far, and what has been left to PyTorch."""
    from ..fastpath.explanation import explanation

    return explanation(model)


class Report(analysis.Report):
    """In a notebook, it shows itself as a diagram and a table."""

    def _repr_html_(self) -> str:
        from base64 import b64encode

        from ..emit.diagrams import diagram
        from ..emit.report import report_html

        depth = next(depth for depth in (None, 3, 2, 1) if depth == 1 or len(self.rows(depth)) <= NOTEBOOK_ROWS)
        picture = b64encode(diagram(self.network, "svg")).decode()
        return f'<img alt="diagram" src="data:image/svg+xml;base64,{picture}">{report_html(self, depth)}'


def analyze(spec: Location, /, *, network: str | None = None, **parameters: Any) -> Report:
    """Shapes, parameters, MACs and receptive fields, without importing torch."""
    return Report(program_of(spec, parameters, network).network)


def features(
    spec: Location, names: str | Sequence[str], /, *, network: str | None = None, **parameters: Any
) -> "nn.Module":
    """As `load`, but the module returns a dict of the outputs of these steps, by path, and runs only what they need.

    A name is a path, such as "stage2.3", or else stands for every step with that label, block or op.
    """
    from ..probes.features import find_steps, tapped

    program, model = program_and_model(spec, parameters, network)
    return tapped(model, program.network, find_steps(program.network, several(names)))


def from_module(model: "nn.Module", input: Sequence[int] | Mapping[str, Sequence[int]], name: str | None = None) -> str:
    """A spec with the same function and `state_dict` keys as `model`, checked against it.

    `input` is a shape without the batch axis, or a dict of them in the order of `forward`'s arguments.
    """
    from ..interop import importer

    return importer.from_module(model, input, name)
