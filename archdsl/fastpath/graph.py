"""The flat graph: `torch.fx` nodes that call PyTorch's own functions, with every weight among the inputs.

Both front ends make one, and no pass needs to know more. A node that no rule knows is opaque: it is simply called.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, fx
from torch.fx.node import map_arg

# Keys in a node's `meta`.
SHAPE = "shape"  # where it is known, with None for each length that may change
PINNED = "pinned"  # it touches memory that the graph changes in place, so it must run as it stands

Values = Mapping[fx.Node, Any]


def arguments_of(node: fx.Node, values: Values) -> tuple[Any, Any]:
    return map_arg(node.args, values.__getitem__), map_arg(node.kwargs, values.__getitem__) if node.kwargs else {}


def call(node: fx.Node, arguments: Any, named: Any) -> Any:
    if node.target == "view" and isinstance(arguments[0], Tensor) and not node.meta.get(PINNED):
        try:
            return arguments[0].view(*arguments[1:], **named)
        except RuntimeError:  # the model counted on its own order in memory, and we keep maps channels-last
            return arguments[0].contiguous().view(*arguments[1:], **named)
    if isinstance(node.target, str):
        return getattr(arguments[0], node.target)(*arguments[1:], **named)
    return node.target(*arguments, **named)


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", type(node.target).__name__)


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def only_reader(node: fx.Node | None, *targets: Any) -> fx.Node | None:
    """The node that alone reads this one, as its first argument, if it calls one of `targets`."""
    if node is None or len(node.users) != 1:
        return None
    (reader,) = node.users
    is_free = not (node.meta.get(PINNED) or reader.meta.get(PINNED))
    return reader if reader.target in targets and reader.args[:1] == (node,) and is_free else None


def replace_by(node: fx.Node, function: Callable[..., Any], *arguments: Any) -> None:
    """Put the nodes that `function` makes of these arguments in the place of `node`."""
    tracer = fx.proxy.GraphAppendingTracer(node.graph)
    with node.graph.inserting_before(node):
        proxy: Any = partial(fx.Proxy, tracer=tracer)
        result = tracer.create_arg(function(*map_arg(arguments, proxy)))
    assert isinstance(result, fx.Node)
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def copied(graph: fx.Graph) -> fx.Graph:
    twin = fx.Graph()
    twin.output(twin.graph_copy(graph, {}))
    return twin


def retarget(node: fx.Node, function: Callable[..., Any], *arguments: Any, **named: Any) -> fx.Node:
    """Put one call in the place of `node`."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(function, arguments, named)
    node.replace_all_uses_with(new, propagate_meta=True)
    node.graph.erase_node(node)
    return new


def followed_by(node: fx.Node, function: Callable[..., Any], *arguments: Any) -> fx.Node:
    """Have every reader of `node` read `function(node, *arguments)` instead."""
    last = node.graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
    with node.graph.inserting_after(last):
        new = node.graph.call_function(function, (node, *arguments))
    node.replace_all_uses_with(new, lambda user: user is not new, propagate_meta=True)
    return new
