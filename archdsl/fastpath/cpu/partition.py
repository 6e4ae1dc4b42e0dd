"""Cuts a flat graph into regions and opaque nodes, while it runs for the first time.

So every shape is known without being predicted. A known node joins the open region. An opaque node that needs nothing
of that region runs before it, and any other closes it.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from ...kernels.cpu.memory import Pool
from ...support.garbage import uncollected
from .. import composites
from ..graph import PINNED, arguments_of, call, name_of
from ..plan import Plan, Step, step_for
from .regions import Region
from .rules import RULES
from .values import Trace, Unsupported, Value

DESCRIBING = ("size", "dim", "numel")
PROPERTIES = ("shape", "ndim", "dtype", "device")
# These use nothing of their tensor but its type and device.
MAKING = ("new_empty", "new_ones", "new_zeros", "new_full")
FACTORIES = (torch.empty, torch.ones, torch.zeros, torch.full, torch.rand, torch.randn, torch.arange, torch.tensor)
# A plan can lose only where tensors pass between regions and PyTorch. With so few of those, it isn't timed.
FEW_CROSSINGS = 0.2


def _leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, tuple | list):
        for each in x:
            yield from _leaves(each)
    else:
        yield x


def _stand_in(x: Any) -> Any:
    return torch.empty((), dtype=x.dtype, device="cpu").expand(x.shape) if isinstance(x, Value) else x


def _memory_of(x: Any) -> int:
    return x.untyped_storage().data_ptr() if isinstance(x, Tensor) and torch._C._has_storage(x) else 0


class _Partition:
    def __init__(
        self, graph: fx.Graph, inputs: Sequence[Any], pools: dict[int, Pool], constants: frozenset[int]
    ) -> None:
        self.plan, self.pools, self.constants = Plan(graph), pools, constants
        self.values = dict(zip(self.plan.placeholders, inputs, strict=True))
        self.unread = {node: len(node.users) for node in graph.nodes}
        self.results: set[fx.Node] = set()  # of earlier regions
        self.computed = self.crossed = 0
        self._open()

    def _open(self) -> None:
        self.trace = Trace(self.constants)
        self.nodes: dict[fx.Node, None] = {}
        self.owners: dict[int, tuple[fx.Node, Tensor]] = {}  # by the id of the tensor
        self.memory: set[int] = set()  # of the tensors that it reads

    def add(self, node: fx.Node) -> None:
        is_lazy = any(each in self.nodes for each in node.all_input_nodes)
        if not self._describe(node):
            problem = self._lower(node, is_lazy)
            if problem is not None and (is_lazy or not self._can_run_first(node)):
                self.close()
                if self._lower(node, is_lazy=False) is None:  # its operands are now there, in any layout
                    problem = None
            if problem is not None:
                self._run(step_for(node))
                is_ours = node.target in (composites.in_order, composites.copy_in_order)
                if not is_ours and any(isinstance(each, Tensor) and each.ndim for each in _leaves(self.values[node])):
                    self.plan.opaque[f"{name_of(node)} ({problem})" if problem else name_of(node)] += 1
        for each in node.all_input_nodes:
            self.unread[each] -= 1
            if not self.unread[each] and not self.nodes and each.op != "placeholder":
                del self.values[each]
        if node in self.nodes and self.plan.output in node.users:
            self.close()  # so that autograd sees later results depend on this one

    def _describe(self, node: fx.Node) -> bool:
        """Sizes and types are the same in every run of a plan."""
        asks = node.target in DESCRIBING or (node.target is getattr and node.args[1] in PROPERTIES)
        if not (asks or node.target in MAKING) or not isinstance(x := self.values.get(node.args[0]), Value | Tensor):
            return False
        if node.meta.get(PINNED) and asks:
            return False
        if asks:
            arguments, named = arguments_of(node, self.values)
            self.values[node] = self.plan.constants[node] = call(node, (_stand_in(x), *arguments[1:]), named)
            return True
        like = torch.empty((), dtype=x.dtype, device=getattr(x, "device", "cpu"))

        def make(values: dict[fx.Node, Any]) -> None:
            arguments, named = map_arg((node.args[1:], node.kwargs), values.__getitem__)
            values[node] = call(node, (like, *arguments), named)

        self._run(Step(make, [each for each in node.all_input_nodes if each is not node.args[0]], []))
        return True

    def _lower(self, node: fx.Node, is_lazy: bool) -> str | None:
        """None if the node has joined the open region, or else why it hasn't, where there is something to say."""
        rule = RULES.get(node.target)
        if not rule or not (is_lazy or rule.opens or not self.results.isdisjoint(node.all_input_nodes)):
            return ""
        given = [self.values[each] for each in node.all_input_nodes]
        if node.meta.get(PINNED):
            return "memory that changes in place"
        if any(isinstance(each, Tensor) for x in given if isinstance(x, tuple | list) for each in _leaves(x)):
            return "a list of tensors"
        if not self.nodes:
            self._open()  # in the modes that hold now
        for each, x in zip(node.all_input_nodes, given, strict=True):
            # Two nodes that are one tensor in this call may be two in the next.
            if isinstance(x, Tensor) and self.owners.setdefault(id(x), (each, x))[0] is not each:
                self.values[each] = x.view_as(x)
        arguments, named = arguments_of(node, self.values)
        known = len(self.trace.inputs)
        try:
            self.values[node] = rule.lower(self.trace, *arguments, **named)
        except (Unsupported, TypeError) as problem:  # the latter for a signature that the rule doesn't have
            while len(self.trace.inputs) > known:
                self.trace.inputs.popitem()
            return str(problem) if isinstance(problem, Unsupported) else "these arguments"
        self.nodes[node] = None
        self.memory.update(map(_memory_of, given))
        self.plan.fused[name_of(node)] += 1
        self.computed += math.prod(self.values[node].shape) if rule.opens else 0
        return None

    def _can_run_first(self, node: fx.Node) -> bool:
        given = [each for x in node.all_input_nodes for each in _leaves(self.values[x])]
        if tensors := [each for each in given if isinstance(each, Tensor)]:
            return self.memory.isdisjoint(filter(None, map(_memory_of, tensors)))
        # Any other node without tensors is there for its effect, such as turning autocast off.
        is_arithmetic = getattr(node.target, "__module__", None) in (operator.add.__module__, "math", "builtins")
        return is_arithmetic or node.target in FACTORIES

    def _run(self, step: Step) -> None:
        self.plan.steps.append(step)
        step.run(self.values)

    def close(self) -> None:
        if self.nodes:
            live = [node for node in self.nodes if self.unread[node]]
            pool = self.pools.setdefault(self.plan.regions, Pool())
            region = Region(self.trace, list(self.nodes), live, self.values, pool)
            self._run(Step(region, region.reads, []))
            self.plan.regions += 1
            self.results.update(live)
            self.plan.algorithms += region.algorithms
            self.crossed += sum(math.prod(layout.shape) for layout in region.outputs)
            for node in (*self.nodes, *region.reads):
                if not self.unread[node] and node.op != "placeholder":
                    del self.values[node]
        self._open()


@uncollected()
def partition(
    graph: fx.Graph, inputs: Sequence[Any], pools: dict[int, Pool], constants: frozenset[int]
) -> tuple[Plan, Any]:
    """The plan, and the outputs of this first run. `pools` lend each region its memory, whatever the plan."""
    state = _Partition(graph, inputs, pools, constants)
    for node in graph.nodes:
        if node.op not in ("placeholder", "output"):
            state.add(node)
    state.close()
    state.plan.is_surely_faster = state.crossed < FEW_CROSSINGS * state.computed
    return state.plan.finished(), map_arg(state.plan.output.args[0], state.values.__getitem__)
