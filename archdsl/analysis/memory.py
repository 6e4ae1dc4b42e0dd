"""The memory that the plain module needs, by following each tensor's life through both passes."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from ..ir import Layer, Network
from ..ops import Op

FLOAT = 4


class Memory(NamedTuple):
    """Peak bytes in float32, with the weights. An optimiser's state comes on top."""

    batch: int
    training: int
    inference: int


class Lifetimes:
    def __init__(self, network: Network, layers: list[Layer], ops: Mapping[int, Op]) -> None:
        self.network, self.layers, self.ops = network, layers, [ops[layer.output] for layer in layers]
        self.storage = list(range(len(network.shapes)))  # a view shares its input's
        self.born = dict.fromkeys(network.inputs.values(), 0)
        self.last_read: dict[int, int] = {}
        self.first_kept: dict[int, int] = {}
        # For each layer: the bytes of one sample that the backward pass keeps on its account.
        self.kept = [op.kept_bytes for op in self.ops]
        for index, (layer, op) in enumerate(zip(layers, self.ops, strict=True)):
            if op.is_view:
                self.storage[layer.output] = self.storage[layer.inputs[0]]
            else:
                self.born[layer.output] = index
            self.last_read.update((self.storage[tensor], index) for tensor in (*layer.inputs, layer.output))
            inputs = layer.operands if op.keeps_input else ()
            for tensor in (*inputs, layer.output) if op.keeps_output else inputs:
                if self.first_kept.setdefault(self.storage[tensor], index) == index:
                    self.kept[index] += self._bytes(self.storage[tensor]) // max(1, layer.inputs.count(tensor))
        ends = (*network.inputs.values(), *network.outputs.values())
        self.last_read.update((self.storage[tensor], len(layers)) for tensor in ends)

    def _bytes(self, tensor: int) -> int:
        return FLOAT * self.network.shapes[tensor].values

    def _live(self, ends: Mapping[int, int]) -> list[int]:
        """At each layer, the bytes of the tensors that have been made and haven't passed their end."""
        changes = [0] * (len(self.layers) + 2)
        for tensor, start in self.born.items():
            changes[start] += self._bytes(tensor)
            changes[ends[tensor] + 1] -= self._bytes(tensor)
        return list(accumulate(changes))

    def peak(self, batch: int) -> Memory:
        own = [0 if layer.reused else FLOAT * op.parameters for layer, op in zip(self.layers, self.ops, strict=True)]
        buffers = sum(FLOAT * op.buffers for layer, op in zip(self.layers, self.ops, strict=True) if not layer.reused)
        # A gradient lives through the same layers as its tensor, the other way round.
        live, kept, made = self._live(self.last_read), list(accumulate(self.kept)), list(accumulate(own, initial=0))
        training, inference = 0, batch * live[0]
        for index, (layer, op) in enumerate(zip(self.layers, self.ops, strict=True)):
            work = 0
            if op.family == "convolution":  # its libraries work on copies in a layout of their own
                work = batch * max(map(self._bytes, (*layer.inputs, layer.output))) + own[index]
            inference = max(inference, batch * live[index] + work)
            training = max(training, batch * (kept[index] + live[index]) + work + made[-1] - made[index])
        return Memory(batch, made[-1] + buffers + max(training, inference), made[-1] + buffers + inference)
