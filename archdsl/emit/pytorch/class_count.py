"""Which settings follow the network's `classes`, so that the top class can take it as an argument."""

from collections.abc import Iterator
from typing import NamedTuple

from ...diagnostics import ArchError
from ...ir import Network, layers_of
from ...ops import OPS, op_of
from ...ops.code import Call, Setting
from .printing import Code

CLASSES = Code("classes")
CLASSES.needs_classes = True


class ClassCount(NamedTuple):
    default: int
    settings: dict[int, list[bool]]  # by a layer's output: for each setting of its module, whether it is the count

    def mark(self, output: int, call: Call) -> None:
        for setting, is_count in zip(_settings(call), self.settings.get(output, ()), strict=False):
            setting.value = CLASSES if is_count else setting.value


def _settings(call: Call) -> Iterator[Setting]:
    for part in call.parts:
        yield from _settings(part) if isinstance(part, Call) else [part]


def class_count(network: Network) -> ClassCount | None:
    """By trying one class more. None unless that changes the output, and changes nothing in the code but the count."""
    layers = list(layers_of(network.body))
    count = next((layer.arguments[name] for layer in layers for name in layer.takes_classes), None)
    if count is None or network.computes_with_classes:
        return None
    shapes, settings = list(network.shapes), {}
    for layer in layers:
        if not layer.takes_classes and all(shapes[tensor] == network.shapes[tensor] for tensor in layer.inputs):
            continue
        arguments = layer.arguments | dict.fromkeys(layer.takes_classes, count + 1)
        try:
            old, new = op_of(layer, network), OPS[layer.op].on([shapes[x] for x in layer.inputs], arguments)
        except ArchError:
            return None
        shapes[layer.output], names = new.shape, list(map(str, layer.inputs))
        before, after = ([setting.value for setting in _settings(op.module())] for op in (old, new))
        changes = {pair for pair in zip(before, after, strict=False) if pair[0] != pair[1]}
        if (
            len(before) != len(after)
            or changes - {(count, count + 1)}
            or old.expression(*names) != new.expression(*names)
        ):
            return None
        settings[layer.output] = [a != b for a, b in zip(before, after, strict=True)]
    return ClassCount(count, settings) if shapes[network.body.output] != network.output_shape else None
