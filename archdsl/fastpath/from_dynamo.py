"""The front end for any module: TorchDynamo's graph, made safe for tensors to be lazy and channels-last."""

import inspect
import operator
from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef

from . import composites
from .cpu.values import lies_in, order_of
from .graph import PINNED, SHAPE, argument, copied, followed_by, name_of

EXAMPLE = "example_value"  # in a node's `meta`: Dynamo's stand-in for its tensor
ARITHMETIC = {
    **dict.fromkeys((operator.iadd, "add_"), operator.add),
    **dict.fromkeys((operator.isub, "sub_"), operator.sub),
    **dict.fromkeys((operator.imul, "mul_"), operator.mul),
    **dict.fromkeys((operator.itruediv, "div_"), operator.truediv),
}
WITH_A_PURE_TWIN = ("relu_", "sigmoid_", "tanh_", "clamp_", "exp_", "neg_", "abs_", "sqrt_", "masked_fill_")
ASSIGNING = ("setitem", "ipow", "imod", "ifloordiv", "iand", "ior", "ixor", "imatmul", "ilshift", "irshift")
# What these give depends on the order in memory. So may anything that isn't PyTorch's own.
SEEING_THE_ORDER = ("view_as", "view_as_complex", "rand_like", "randn_like", "bernoulli", "rrelu", "gumbel_softmax")
SEEING_THE_MEMORY = (
    "as_strided",
    "as_strided_",
    "as_strided_scatter",
    "set_",
    "resize_",
    "data_ptr",
    "stride",
    "storage_offset",
)


def _example(node: Any) -> Tensor | None:
    example = node.meta.get(EXAMPLE) if isinstance(node, fx.Node) else None
    return example if isinstance(example, Tensor) and example.layout is torch.strided else None


def _inplace_position(node: fx.Node) -> int | None:
    if not inspect.isfunction(node.target):
        return None
    names = list(inspect.signature(node.target).parameters)
    return names.index("inplace") if "inplace" in names else None


def _is_foreign(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return True
    home = getattr(node.target, "__module__", None) or "torch"
    return node.op == "call_function" and home.partition(".")[0] not in ("torch", "_operator", "math", "builtins")


def _changed_by(node: fx.Node, module: fx.GraphModule) -> list[fx.Node]:
    """The operands that a node may change in place."""
    if node.op not in ("call_function", "call_method"):
        return []
    name, position = name_of(node).removeprefix("__").removesuffix("__"), _inplace_position(node)
    if _is_foreign(node) or name.startswith("_foreach"):
        inner = [getattr(module, str(each.target)) for each in node.all_input_nodes if each.op == "get_attr"]
        graphs = [each for each in inner if isinstance(each, fx.GraphModule)]
        schemas = getattr(node.target, "_schemas", {}).values() or [getattr(node.target, "_schema", None)]
        is_pure = graphs or all(schema and not schema.is_mutable for schema in schemas)
        return (
            []
            if is_pure and not any(_changed_by(each, own) for own in graphs for each in own.graph.nodes)
            else node.all_input_nodes
        )
    if node.kwargs.get("out") is not None:
        return node.all_input_nodes
    is_in_place = name.endswith("_") and getattr(node.target, "__module__", None) != "_operator"
    if (
        is_in_place
        or node.target in ARITHMETIC
        or name in ASSIGNING
        or (position and argument(node, position, "inplace"))
    ):
        return node.all_input_nodes[:1]
    return []


def _pure_form(node: fx.Node) -> tuple[Any, Any, Any] | None:
    """The target and arguments that give what a node leaves in its first operand, without changing that."""
    if _is_foreign(node) or not node.args or _example(node) is None:
        return None
    if node.target in ARITHMETIC and len(node.args) == 2 and not node.kwargs:
        return composites.keeping_type, (ARITHMETIC[node.target], *node.args), {}
    if name_of(node) in WITH_A_PURE_TWIN:
        return getattr(torch, name_of(node)[:-1]), node.args, node.kwargs
    position = _inplace_position(node)
    if position and len(node.args) <= position + 1:
        return node.target, node.args[:position], {name: x for name, x in node.kwargs.items() if name != "inplace"}
    return None


class _Aliases:
    """The nodes whose tensors share one memory, and those of them that change it."""

    def __init__(self) -> None:
        self.nodes: list[fx.Node] = []
        self.changes: list[fx.Node] = []

    def can_be_pure(self, position: dict[fx.Node, int], untracked: set[fx.Node]) -> bool:
        """Whether each change is seen only through the very tensor that it was made on."""
        if (
            self.nodes[0].op in ("placeholder", "get_attr")
            or not all(map(_pure_form, self.changes))
            or untracked & {*self.changes}
        ):
            return False
        same: set[Any] = {self.nodes[0]}
        for change in self.changes:
            same = {change, change.args[0], *(same if change.args[0] in same else ())}
            others = (node for node in self.nodes if position[node] < position[change] and node not in same)
            if any(position[user] > position[change] for node in others for user in node.users):
                return False
        return True

    def make_pure(self, position: dict[fx.Node, int]) -> None:
        for change in self.changes:
            changed = change.args[0]
            assert isinstance(changed, fx.Node)
            changed.replace_all_uses_with(change, lambda user: position[user] > position[change])  # noqa: B023
            change.op = "call_function"
            change.target, change.args, change.kwargs = _pure_form(change)  # type: ignore[misc]

    def pin(self, position: dict[fx.Node, int]) -> None:
        """All runs as it stands up to the last change, on memory of its own that is laid out as the model expects."""
        first, last = self.nodes[0], position[self.changes[-1]]
        if first.op not in ("placeholder", "get_attr"):
            own = followed_by(first, composites.copy_in_order, _order(first) or tuple(range(first.meta[EXAMPLE].ndim)))
            position[own], self.nodes[0] = position[first], own
        for node in self.nodes:
            for each in (node, *node.users):
                if position.get(each, last) <= last:
                    each.meta[PINNED] = True


def _order(node: fx.Node) -> tuple[int, ...] | None:
    """Of the axes in the model's own run, if its tensor is dense there."""
    if (example := _example(node)) is None:
        return None
    shape, strides = (
        [n if isinstance(n, int) else n.node.hint for n in numbers] for numbers in (example.shape, example.stride())
    )
    return order_of(strides) if lies_in(shape, strides, order_of(strides)) else None


def _remove_changes_in_place(graph: fx.Graph, module: fx.GraphModule) -> None:
    position = {node: index for index, node in enumerate(graph.nodes)}
    groups: dict[StorageWeakRef, _Aliases] = defaultdict(_Aliases)
    untracked, has_switched = set(), False  # where autograd is off, a change keeps its tensor's history
    for node in graph.nodes:
        has_switched |= name_of(node) in ("_set_grad_enabled", "_enter_inference_mode")
        if has_switched:
            untracked.add(node)
        for changed in _changed_by(node, module):
            if (example := _example(changed)) is not None:
                groups[StorageWeakRef(example.untyped_storage())].changes.append(node)
        if (example := _example(node)) is not None:
            groups[StorageWeakRef(example.untyped_storage())].nodes.append(node)
    changed_groups = [group for group in groups.values() if group.changes]
    pure = [group for group in changed_groups if group.can_be_pure(position, untracked)]
    for group in pure:
        group.make_pure(position)
    for group in changed_groups:
        if group not in pure:
            group.pin(position)


def _sees_the_order(node: fx.Node) -> bool:
    if (
        node.op not in ("call_function", "call_method")
        or getattr(node.target, "__module__", None) == composites.__name__
    ):
        return False
    if "dropout" in name_of(node):
        return argument(node, 1, "p") != 0 and bool(argument(node, 2, "training", True))
    is_retyping = node.target == "view" and isinstance(argument(node, 1, "dtype"), torch.dtype)
    return name_of(node) in SEEING_THE_ORDER or is_retyping or _is_foreign(node)


def _restore_orders(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        order = None if node.op in ("placeholder", "get_attr") or node.meta.get(PINNED) else _order(node)
        if order is None or len(order) < 2:
            continue
        if graph.output_node() in node.users:
            followed_by(node, composites.in_order, order)  # for all its readers, so that its gradient is the whole one
            continue
        for user in [user for user in node.users if _sees_the_order(user)]:
            with graph.inserting_before(user):
                user.replace_input_with(node, graph.call_function(composites.in_order, (node, order)))


def flat_graph(module: fx.GraphModule) -> fx.Graph | None:
    """None if the graph can't be rewritten safely, or has nothing that would gain."""
    nodes = module.graph.nodes
    if any(
        node.op == "call_module" or (node.op != "placeholder" and name_of(node) in SEEING_THE_MEMORY) for node in nodes
    ):
        return None
    examples = [node.meta.get(EXAMPLE) for node in nodes]
    if any(free_unbacked_symbols(x) for x in examples if isinstance(x, Tensor | torch.SymInt)):
        return None  # sizes that depend on the data
    if not any(
        node.target in (F.conv1d, F.conv2d, F.conv_transpose2d, F.linear, F.batch_norm, F.multi_head_attention_forward)
        for node in nodes
    ):
        return None
    graph = copied(module.graph)
    _remove_changes_in_place(graph, module)
    _restore_orders(graph)
    for node in graph.find_nodes(op="get_attr"):
        node.op, node.target = "call_function", partial(operator.attrgetter(node.target), module)
    for node in graph.nodes:  # Dynamo's examples hold on to its whole tracing state
        example = _example(node)
        node.meta = {PINNED: node.meta.get(PINNED)}
        if example is not None:
            node.meta[SHAPE] = tuple(length if isinstance(length, int) else None for length in example.shape)
    return copied(graph)  # which indexes the nodes by what they now are
