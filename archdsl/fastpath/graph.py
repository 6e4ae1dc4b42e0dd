"""A network as a flat list of nodes, which the rewrites replace piece by piece."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..ir import Layer, Network, layers_of
from ..ops import op_of


@dataclass(eq=False)
class Node:
    """One op of the IR, or the call of a function in `fused`."""

    kind: str
    inputs: tuple[int, ...]
    output: int
    layer: Layer | None = None  # for an op of the IR
    op: Any = None
    # For a fused call: its keywords. A layer stands for its module.
    options: dict[str, Any] = field(default_factory=dict)


class Graph:
    def __init__(self, network: Network, training: bool) -> None:
        self.shapes = list(network.shapes)
        idle = [side for side in network.side_outputs if side.only_in_training and not training]
        skipped = {layer.output for side in idle for layer in layers_of(side)}
        self.results = {
            key: tensor for key, tensor in network.outputs.items() if key not in {side.key for side in idle}
        }
        self.readers: dict[int, list[Node]] = defaultdict(list)
        self.makers: dict[int, Node] = {}
        self._order: dict[Node, float] = {}
        for position, layer in enumerate(layers_of(network.body)):
            if layer.output not in skipped:
                self._add(Node(layer.op, layer.inputs, layer.output, layer, op_of(layer, network)), position)

    def nodes(self, kind: str | None = None) -> Iterator[Node]:
        """The nodes in execution order, less any that are replaced meanwhile."""
        chosen = sorted((node for node in self._order if kind in (None, node.kind)), key=self._order.__getitem__)
        return (node for node in chosen if node in self._order)

    def is_private(self, tensor: int, *readers: Node) -> bool:
        """Whether nothing but `readers` needs the tensor."""
        return tensor not in self.results.values() and all(reader in readers for reader in self.readers[tensor])

    def follower(self, node: Node | None, kind: str | None = None) -> Node | None:
        """The only reader of a node's output, if it is of this kind."""
        readers = self.readers[node.output] if node else []
        if node and len(readers) == 1 and kind in (None, readers[0].kind) and node.output not in self.results.values():
            return readers[0]
        return None

    def is_image(self, tensor: int) -> bool:
        return self.shapes[tensor].roles == "css"

    def replace(self, old: Sequence[Node | None], new: Node | None = None) -> None:
        """Remove the nodes in `old`, and put `new` where the first of them stood."""
        nodes = [node for node in old if node]
        position = self._order[nodes[0]]
        for node in nodes:
            del self._order[node], self.makers[node.output]
            for tensor in node.inputs:
                self.readers[tensor].remove(node)
        if new:
            self._add(new, position)

    def rewire(self, node: Node, inputs: tuple[int, ...]) -> None:
        for tensor in node.inputs:
            self.readers[tensor].remove(node)
        node.inputs = inputs
        for tensor in inputs:
            self.readers[tensor].append(node)

    def _add(self, node: Node, position: float) -> None:
        self._order[node] = position
        self.makers[node.output] = node
        for tensor in node.inputs:
            self.readers[tensor].append(node)
