"""Shapes, parameters, MACs and receptive fields, by layer and by block."""

from collections.abc import Iterator
from typing import NamedTuple

from ..ir import Layer, Merge, Network, Step, layers_of, steps_of
from ..ops import op_of
from .receptive_field import Reach, ReceptiveField, advance

BYTES_PER_VALUE = 4


class Row(NamedTuple):
    """A layer, or a block with its layers added up. Figures are for one sample."""

    path: str
    op: str
    output: tuple[int, ...]
    parameters: int  # 0 where the weights were counted at an earlier use
    macs: int
    receptive_field: ReceptiveField | None
    output_bytes: int  # in float32; for a block, the outputs of all its layers

    def to_json(self) -> dict[str, object]:
        field = self.receptive_field and self.receptive_field.to_json()
        return {**self._asdict(), "output": [*self.output], "receptive_field": field}


class Report:
    def __init__(self, network: Network, rows: dict[int, Row], fields: list[ReceptiveField | None]) -> None:
        self.network, self._rows, self._fields = network, rows, fields
        self.name = network.name
        self.input, self.output = network.input_shape.dims, network.output_shape.dims
        self.layers = list(rows.values())
        total = self.row(network.body)
        self.parameters, self.macs, self.output_bytes = total.parameters, total.macs, total.output_bytes

    def row(self, step: Step) -> Row:
        if isinstance(step, Layer):
            return self._rows[step.output]
        inner = [self._rows[layer.output] for layer in layers_of(step)]
        return Row(
            path=step.name,
            op=step.layer.op if isinstance(step, Merge) else getattr(step, "block", None) or "group",
            output=self.network.shapes[step.output].dims,
            parameters=sum(row.parameters for row in inner),
            macs=sum(row.macs for row in inner),
            receptive_field=self._fields[step.output],
            output_bytes=sum(row.output_bytes for row in inner),
        )

    def rows(self, depth: int | None = None) -> list[Row]:
        """The layers, with whatever lies more than `depth` levels down added up."""

        def visit(step: Step, level: int) -> Iterator[Row]:
            if isinstance(step, Layer) or level == depth:
                yield self.row(step)
            else:
                for inner in steps_of(step):
                    yield from visit(inner, level + 1)

        return list(visit(self.network.body, 0))

    def to_json(self, depth: int | None = None) -> dict[str, object]:
        return {
            "name": self.name,
            "input": [*self.input],
            "output": [*self.output],
            "parameters": self.parameters,
            "macs": self.macs,
            "layers": [row.to_json() for row in self.rows(depth)],
        }

    def __repr__(self) -> str:
        return f"<Report of {self.name}: {self.parameters:,} parameters, {self.macs:,} MACs, {len(self.layers)} layers>"


def analyze(network: Network) -> Report:
    image = network.input_shape
    reaches = [Reach.of_input(image)] * len(network.shapes)
    fields = [reaches[0].field(image, image)] * len(network.shapes)
    rows = {}
    for layer in layers_of(network.body):
        op = op_of(layer, network)
        reach = reaches[layer.output] = advance(op, [(reaches[i], network.shapes[i]) for i in layer.inputs])
        field = fields[layer.output] = reach.field(op.shape, image)
        parameters = 0 if layer.reused else op.parameters
        memory = op.shape.values * BYTES_PER_VALUE
        rows[layer.output] = Row(layer.name, layer.op, op.shape.dims, parameters, op.macs, field, memory)
    return Report(network, rows, fields)
