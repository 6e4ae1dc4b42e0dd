"""Warnings about networks that are valid but can't be what was meant."""

from ..diagnostics import Diagnostic
from ..ir import Layer, Network, layers_of


def unused_layers(network: Network) -> list[Layer]:
    """The layers that no output depends on, in execution order."""
    needed = set(network.outputs.values())
    unused = []
    for layer in reversed(list(layers_of(network.body))):
        if layer.output in needed:
            needed.update(layer.inputs)
        else:
            unused.append(layer)
    return unused[::-1]


def lint(network: Network) -> list[Diagnostic]:
    unused = unused_layers(network)
    read = {tensor for layer in unused for tensor in layer.inputs}
    ends = {layer.span: layer for layer in unused if layer.output not in read}
    message = "the result of this {} is never used, so nothing that leads only to it can learn"
    return [Diagnostic("unused", message.format(layer.op), span, severity="warning") for span, layer in ends.items()]
