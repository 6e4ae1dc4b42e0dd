"""Shapes, parameters, MACs, memory and receptive fields, by layer and by block."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..ir import Layer, Merge, Network, Output, Step, layers_of, steps_of
from ..ops import op_of
from .memory import FLOAT, Lifetimes, Memory
from .patterns import Pattern
from .receptive_field import Reach, ReceptiveField, advance

SUMS = ("parameters", "buffers", "macs", "output_bytes", "kept_bytes")


class Row(NamedTuple):
    """A layer, or a block with its layers added up. Figures are for one sample."""

    path: str
    op: str
    output: tuple[int, ...]
    receptive_field: ReceptiveField | None
    parameters: int  # this and `buffers` are 0 where the weights were counted at an earlier use
    buffers: int
    macs: int
    output_bytes: int  # in float32
    kept_bytes: int  # what training keeps for the backward pass
    field_is_unknown: bool = False  # it has one, which can't be derived

    def to_json(self) -> dict[str, object]:
        field = self.receptive_field and self.receptive_field.to_json()
        found = {**self._asdict(), "output": [*self.output], "receptive_field": field}
        return {name: value for name, value in found.items() if name != "field_is_unknown"}

    @property
    def field_text(self) -> str:
        return "unknown" if self.field_is_unknown else str(self.receptive_field or "")


class Report:
    def __init__(self, network: Network) -> None:
        self.network, self.name = network, network.name
        inputs = {name: network.shapes[tensor].dims for name, tensor in network.inputs.items()}
        self.input: Any = inputs if len(inputs) > 1 else network.input_shape.dims
        self.output = network.output_shape.dims
        layers = list(layers_of(network.body))
        self.ops = {layer.output: op_of(layer, network) for layer in layers}
        self._lifetimes = Lifetimes(network, layers, self.ops)
        self.reaches = {tensor: Reach.of_input(network.shapes[tensor]) for tensor in network.inputs.values()}
        self._rows = {}
        for layer, kept in zip(layers, self._lifetimes.kept, strict=True):
            op = self.ops[layer.output]
            self.reaches[layer.output] = advance(op, [(self.reaches[i], network.shapes[i]) for i in layer.operands])
            weights = (0, 0) if layer.reused else (op.parameters, op.buffers)
            costs = *weights, op.macs, 0 if op.is_view else FLOAT * op.shape.values, kept
            self._rows[layer.output] = self._row(layer, layer.op, *costs)
        self.layers = list(self._rows.values())
        total = self.row(network.body)
        self.parameters, self.buffers, self.macs = total.parameters, total.buffers, total.macs

    def field(self, tensor: int) -> ReceptiveField | None:
        return self.reaches[tensor].field(self.network.shapes[tensor], self.network.input_shape)

    def name_of(self, tensor: int) -> str:
        """The path of the layer that makes it."""
        return self._rows[tensor].path if tensor in self._rows else "the input"

    def last_local(self, steps: Iterable[Step]) -> Step | None:
        """The last of `steps` whose positions still read different parts of the input."""
        return next((step for step in reversed(list(steps)) if self.local(step.output)), None)

    def local(self, tensor: int) -> tuple[Pattern, ...]:
        return self.reaches[tensor].local(self.network.shapes[tensor])

    def memory(self, batch: int = 1) -> Memory:
        return self._lifetimes.peak(batch)

    def row(self, step: Step) -> Row:
        if type(step) is Layer:
            return self._rows[step.output]
        if type(step) is Output:
            return self.row(step.step)
        inner = [self._rows[layer.output] for layer in layers_of(step)]
        op = step.layer.op if type(step) is Merge else getattr(step, "block", None) or "group"
        sums = (sum(getattr(row, name) for row in inner) for name in SUMS)
        return self._row(step, op, *sums)

    def _row(self, step: Step, op: str, *costs: int) -> Row:
        dims = self.network.shapes[step.output].dims
        is_unknown = self.reaches[step.output].is_unknown and len(dims) > 1
        return Row(step.name, op, dims, self.field(step.output), *costs, field_is_unknown=is_unknown)  # type: ignore[misc, arg-type]

    def rows(self, depth: int | None = None) -> list[Row]:
        """The layers, with whatever lies more than `depth` levels down added up."""

        def visit(step: Step, level: int) -> Iterator[Row]:
            if type(step) is Layer or level == depth:
                yield self.row(step)
            else:
                for inner in steps_of(step):
                    yield from visit(inner, level + (type(step) is not Output))

        return list(visit(self.network.body, 0)) if depth else self.layers

    def to_json(self, depth: int | None = None, batch: int = 1) -> dict[str, object]:
        sides = {side.key: self.network.shapes[side.step.output].dims for side in self.network.side_outputs}
        return {
            "name": self.name,
            "input": self.input,
            "output": self.output,
            "side_outputs": sides,
            "parameters": self.parameters,
            "buffers": self.buffers,
            "macs": self.macs,
            "memory": self.memory(batch)._asdict(),
            "layers": [row.to_json() for row in self.rows(depth)],
        }

    def __repr__(self) -> str:
        return f"<Report of {self.name}: {self.parameters:,} parameters, {self.macs:,} MACs, {len(self.layers)} layers>"
