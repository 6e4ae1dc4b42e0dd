"""Moves the steps that only one input of a merge needs into that merge, as its branch."""

from collections import Counter
from dataclasses import dataclass, field

from ...ops import OPS, MergeOp
from .flow import Flow, Item
from .nesting import Entry, Scope, ends_of, name_in

DEEPEST = 3  # merges within merges; beyond that, labels read better


@dataclass(eq=False)
class Node:
    entry: Entry
    name: str | None
    inputs: Counter[int]  # with those of its branches
    outputs: list[int]
    is_movable: bool
    place: int
    branches: "list[list[Node]]" = field(default_factory=list)  # of a merge: one for each input, perhaps empty
    depth: int = 0

    def has_state(self) -> bool:
        return bool(self.name) or any(node.has_state() for branch in self.branches for node in branch)


def _branch(tensor: int, makers: dict[int, Node], reads: Counter[int]) -> list[Node]:
    """The nodes that only one read of `tensor` depends on."""
    counted, pending, nodes = Counter([tensor]), [tensor], {}
    while pending:
        node = makers.get(pending.pop())
        if node and node not in nodes and node.is_movable and all(counted[y] == reads[y] for y in node.outputs):
            nodes[node] = node.place
            counted.update(node.inputs)
            pending += node.inputs
    return sorted(nodes, key=nodes.__getitem__)


def with_branches(scope: Scope, flow: Flow, reads: Counter[int]) -> list[Node]:
    names = [name_in(scope.path, entry) for entry in scope.entries]
    counts = Counter(names)
    # Among steps that are named by position, a merge may need a label, and that would rename the steps inside it.
    is_numbered = any(name and name[0].isdigit() for name in names)
    nodes: dict[Node, None] = {}
    makers: dict[int, Node] = {}
    for place, (entry, name) in enumerate(zip(scope.entries, names, strict=True)):
        is_movable = not name or (counts[name] == 1 and not is_numbered)
        node = Node(entry, name, *ends_of([entry], reads), is_movable, place)
        if isinstance(entry, Item) and issubclass(OPS[entry.op], MergeOp):
            # Beside weights alone, the one other input is the main flow and no branch.
            is_fork = sum(x not in flow.fixed for x in entry.inputs) != 1
            for x in entry.inputs:
                branch = _branch(x, makers, reads) if is_fork or x in flow.fixed else []
                node.branches.append(branch if all(each.depth < DEEPEST for each in branch) else [])
            inner = [each for branch in node.branches for each in branch]
            for each in inner:
                del nodes[each]
                node.inputs.update(each.inputs)
            for tensor in (y for each in inner for y in each.outputs):
                del node.inputs[tensor]
            node.depth = 0 if entry.output in flow.fixed else 1 + max((each.depth for each in inner), default=0)
        nodes[node] = None
        makers.update(dict.fromkeys(node.outputs, node))
    return list(nodes)
