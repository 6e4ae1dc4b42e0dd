"""Which layers a diagram shows, and what each of them reads."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...diagnostics import error, suggest
from ...ir import Group, Layer, Network, Step, dims_text, layers_of, walk
from ...ops import op_of

# Each family has its own lightness, so the fills stay apart in greyscale.
FILLS = {
    "convolution": "#8fb8e6",
    "linear": "#d9a0c8",
    "pool": "#f9c784",
    "norm": "#cfe8c4",
    "merge": "#fff3b0",
    "activation": "#f1f1f1",
}
WHITE = "#ffffff"


class Read(NamedTuple):
    tensor: int
    only_size: bool = False


def root_of(network: Network, block: str | None) -> Group:
    """The first call of `block`, or the whole network."""
    calls = [step for step in walk(network.body) if isinstance(step, Group) and step.block]
    first = {call.block: call for call in reversed(calls)}
    if block and block not in first:
        names = [str(name) for name in first]
        raise error("unknown-name", f"{network.name} uses no block {block!r}", hint=suggest(block, names))
    return first[block] if block else network.body


class Wiring:
    """A layer that it `hides` must pass its input on: its readers then read that input."""

    def __init__(self, network: Network, hides: Callable[[Layer], bool]) -> None:
        self.network = network
        self.ops = {layer.output: op_of(layer, network) for layer in layers_of(network.body)}
        self.reads: dict[int, list[Read]] = {}  # of each layer that is shown, by its output
        self._passed: dict[int, int] = {}
        for layer in layers_of(network.body):
            if hides(layer):
                self._passed[layer.output] = self.source(layer.inputs[0])
                continue
            values = [self.source(tensor) for tensor in layer.operands] if self.ops[layer.output].reads_input else []
            sizes = dict.fromkeys(map(self.source, self._measured(layer)))
            self.reads[layer.output] = [*map(Read, values), *(Read(x, True) for x in sizes if x not in values)]
        self.readers = Counter(read.tensor for reads in self.reads.values() for read in reads)
        self.readers.update(map(self.source, network.outputs.values()))

    def _measured(self, layer: Layer) -> tuple[int, ...]:
        """A free parameter stands where some tensor is current, and has nothing to do with it."""
        return layer.inputs[1:] if layer.op in ("param", "constant", "loaded") else layer.inputs

    def source(self, tensor: int) -> int:
        return self._passed.get(tensor, tensor)

    def layers(self, step: Step) -> list[Layer]:
        return [layer for layer in layers_of(step) if layer.output in self.reads]

    def entering(self, layers: Sequence[Layer]) -> list[Read]:
        """What these layers read from others, each tensor once."""
        made = {layer.output for layer in layers}
        reads = dict.fromkeys(read for layer in layers for read in self.reads[layer.output] if read.tensor not in made)
        return [read for read in reads if not (read.only_size and Read(read.tensor) in reads)]

    def leaving(self, layers: Sequence[Layer]) -> list[int]:
        """The outputs of these layers that others read."""
        inside = Counter(read.tensor for layer in layers for read in self.reads[layer.output])
        return [layer.output for layer in layers if self.readers[layer.output] > inside[layer.output]]

    def pattern(self, layers: Sequence[Layer]) -> tuple[tuple[Read, ...], ...]:
        """Equal for runs of layers that are connected alike."""
        places = {read.tensor: -1 - index for index, read in enumerate(self.entering(layers))}
        places |= {layer.output: index for index, layer in enumerate(layers)}
        return tuple(
            tuple(Read(places[read.tensor], read.only_size) for read in self.reads[layer.output]) for layer in layers
        )

    def inputs(self, root: Group) -> dict[int, str]:
        """The tensors that come into `root`, with the names of those that are the network's."""
        names = {tensor: name for name, tensor in self.network.inputs.items()}
        tensors = [*map(self.source, root.inputs), *(read.tensor for read in self.entering(self.layers(root)))]
        return {tensor: names.get(tensor, "") for tensor in tensors}

    def shape_text(self, tensor: int) -> str:
        return dims_text(self.network.shapes[tensor].dims, "×")
