"""The steps that run a flat graph on inputs of one signature."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import fx
from torch.fx.node import map_arg

from .graph import arguments_of, call


class Step(NamedTuple):
    run: Callable[[dict[fx.Node, Any]], None]  # adds its results to the values so far
    reads: Iterable[fx.Node]
    dead: list[fx.Node]  # what no later step reads


def step_for(node: fx.Node) -> Step:
    def run(values: dict[fx.Node, Any]) -> None:
        values[node] = call(node, *arguments_of(node, values))

    return Step(run, node.all_input_nodes, [])


class Plan:
    def __init__(self, graph: fx.Graph) -> None:
        self.placeholders, self.output = graph.find_nodes(op="placeholder"), graph.output_node()
        self.steps: list[Step] = []
        self.constants: dict[fx.Node, Any] = {}  # sizes and the like
        # For `explain`: nodes by name, and passes of convolutions by algorithm.
        self.fused, self.opaque, self.algorithms = Counter[str](), Counter[str](), Counter[str]()
        self.regions = 0
        self.is_surely_faster = False

    @classmethod
    def node_by_node(cls, graph: fx.Graph) -> "Plan":
        plan = cls(graph)
        plan.steps = [step_for(node) for node in graph.nodes if node.op not in ("placeholder", "output")]
        return plan.finished()

    def finished(self) -> "Plan":
        """Dropping values as they die keeps inference's memory to what is live."""
        needed = {*self.output.all_input_nodes, *self.placeholders}
        for step in reversed(self.steps):
            step.dead.extend(node for node in step.reads if node not in needed)
            needed.update(step.reads)
        return self

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.run(dict(zip(self.placeholders, inputs, strict=True)))

    def run(self, values: dict[fx.Node, Any]) -> Any:
        """`values` gives each placeholder's, and is used up."""
        values.update(self.constants)
        for run, _, dead in self.steps:
            run(values)
            for node in dead:
                del values[node]
        return map_arg(self.output.args[0], values.__getitem__)
