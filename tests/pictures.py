"""What the tests of both kinds of diagram share: the networks, and their edges as the IR has them."""

from functools import cache

from archdsl.elaborate import bundled_specs, elaborate
from archdsl.ir import layers_of

BUNDLED = [name for name in bundled_specs() if name != "blocks"]
FORK = "a: conv(4, 1)\nb: conv(4, 1)\n@a -> c: conv(4, 1)\nadd [@b, @c]"


@cache
def bundled(name):
    return elaborate(name).network


def wired(network, is_left_out):
    """Each other layer, with the tensors whose values it reads and those that only give it a size. Then the outputs."""
    passed, layers = {}, []
    for layer in layers_of(network.body):
        inputs = [passed.get(tensor, tensor) for tensor in layer.inputs]
        if is_left_out(layer):
            passed[layer.output] = inputs[0]
        elif layer.op in ("param", "constant", "loaded"):
            layers.append((layer, [], []))
        else:
            values = [] if layer.op == "window_mask" else inputs[: len(layer.operands)]
            layers.append((layer, values, sorted(set(inputs) - set(values))))
    return layers, [passed.get(tensor, tensor) for tensor in network.outputs.values()]
