"""A PyTorch model to a spec.

`tracing` runs torch.export, and `converting` turns its ops into the language's with the `converters`. `classes` and
`sizes` find the arguments that follow others. `nesting` restores the hierarchy, `branching` the merges, and `lines` and
`writing` fold them into blocks and loops. `checking` holds the result against the model.
"""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import nn

from ...diagnostics import ArchError
from .checking import Comparison, network_of
from .classes import with_classes
from .converting import convert
from .flow import Flow
from .models import named_model, network_name
from .running import Rehearsal, Shapes, rehearse, require_python_modules
from .simplifying import simplify
from .sizes import following_sizes, other_sizes, regroups_positions, with_one_size
from .tracing import trace
from .writing import Spec, write

__all__ = ["from_module", "named_model", "network_name"]


@contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _flow(model: nn.Module, shapes: Shapes, rehearsal: Rehearsal) -> Flow:
    return simplify(convert(trace(model, shapes, rehearsal), shapes))


def _takes_classes(spec: Spec, flow: Flow) -> bool:
    """Whether the spec still holds with one class more."""
    try:
        count = (flow.classes or 0) + 1
        return count in network_of(spec.text, classes=count).output_shape.dims
    except ArchError:
        return False


@_quietly()
@torch.inference_mode(False)
def from_module(model: nn.Module, input: Sequence[int] | Mapping[str, Sequence[int]], name: str | None = None) -> str:
    shapes = {key: tuple(size) for key, size in (input if isinstance(input, Mapping) else {"x": input}).items()}
    require_python_modules(model)
    rehearsal = rehearse(model, shapes)

    def written(flow: Flow) -> Spec:
        return write(flow, rehearsal, name or type(model).__name__)

    def compared(spec: Spec) -> Comparison:
        return Comparison(spec.text, model, spec.sides, flow.keeps_high)

    plain = _flow(model, shapes, rehearsal)
    spec = written(flow := with_classes(plain))
    if flow.classes and not _takes_classes(spec, flow):
        spec = written(flow := plain)
    comparison = compared(spec)
    comparison.require_equal(shapes)

    # A trace holds sizes as numbers. Where the model takes other sizes and the spec doesn't follow, trace it again.
    others = other_sizes(model, shapes)
    differences = [comparison.difference_at(other) for other in others]
    if second := next((other for other, difference in zip(others, differences, strict=True) if difference), None):
        with suppress(ArchError):
            following = following_sizes(flow, _flow(model, second, rehearsal))
            if (better := written(following)) != spec:
                # Two sizes may fit a formula by chance, so the formulas count only if they hold at every size.
                comparison = compared(better)
                if not any(map(comparison.difference_at, [*others, shapes])):
                    return better.text
    if any(differences) or (not others and regroups_positions(flow)):
        spec = written(with_one_size(flow))
        compared(spec)
    return spec.text
