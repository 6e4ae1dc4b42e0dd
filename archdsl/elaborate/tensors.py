"""The tensors of a network as its layers make them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..diagnostics import Diagnostic, Span
from ..ir import Layer, Shape, Step, layers_of
from ..ir.lengths import Classes, is_measured
from ..ops import OPS, Op
from .budget import MAX_VALUES, over_limit
from .findings import Findings
from .lengths import Lengths, bound
from .values import AlreadyReportedError, Tensor

# The number of the current tensor after a step has failed.
LOST = -1


class Tensors:
    def __init__(self, inputs: Sequence[Shape], findings: Findings) -> None:
        self.shapes, self.lengths, self.findings = list(inputs), Lengths(inputs), findings

    def __getitem__(self, tensor: int) -> Tensor:
        if tensor == LOST:
            raise AlreadyReportedError
        return Tensor(self.shapes[tensor], self.lengths.of(tensor, self.shapes[tensor]))

    def apply(
        self,
        kind: type[Op],
        inputs: tuple[int, ...],
        arguments: dict[str, Any],
        given: Mapping[str, Any],
        span: Span,
        **place: Any,
    ) -> Layer:
        """A new layer and its output. `arguments` are checked and plain, and those `given` know their origin."""
        if LOST in inputs:
            raise AlreadyReportedError
        op, sources = self._op(kind, inputs, arguments), list(inputs)
        # A tensor with a fixed number of values can't be reshaped to follow anything.
        may_follow = () if op.regroups and inputs[0] in self.lengths.fixed else kind.follows_sizes
        followed = {name: bound(given[name], sources) for name in may_follow if is_measured(given.get(name))}
        if max(op.shape.values, op.parameters, op.buffers) > MAX_VALUES:
            raise over_limit(f"this {kind.name} would hold more than the limit of {MAX_VALUES:,} values")
        # After a reshape, which axes are spatial is only a guess.
        if op.warning and (kind.name != "linear" or self.lengths.loose_channels.isdisjoint(inputs)):
            self.findings.add(Diagnostic(kind.name, op.warning, span, severity="warning"))
        output = len(self.shapes)
        self.shapes.append(op.shape)
        self.lengths.add(output, op, sources, self.shapes[inputs[0]])
        return Layer(
            **place,
            inputs=tuple(sources),
            output=output,
            span=span,
            op=kind.name,
            arguments=arguments | followed,
            follows_sizes=bool(followed),
            takes_classes=tuple(name for name, value in given.items() if isinstance(value, Classes)),
        )

    def modules_of(self, step: Step) -> list[Any]:
        """Equal for two steps that can be the same module."""
        numbers: dict[int, int] = {}

        def key(layer: Layer) -> Any:
            wiring = [numbers.setdefault(tensor, len(numbers)) for tensor in (*layer.inputs, layer.output)]
            op = self._op(OPS[layer.op], layer.inputs, layer.arguments)
            return layer.path, wiring, op.expression(*map(str, wiring)) if layer.follows_sizes else op.module().key()

        return list(map(key, layers_of(step)))

    def _op(self, kind: type[Op], inputs: tuple[int, ...], arguments: dict[str, Any]) -> Op:
        return kind.on([self.shapes[tensor] for tensor in inputs], arguments)
