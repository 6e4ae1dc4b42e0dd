"""A network as a Graphviz diagram."""

from collections import Counter
from collections.abc import Iterator
from html import escape
from itertools import count, pairwise
from typing import Any, NamedTuple

from graphviz import Digraph

from ..diagnostics import error, suggest
from ..ir import Group, Layer, Merge, Network, Output, Step, layers_of, walk
from ..ops import op_of

FONT = "Helvetica"
# Each family has its own lightness, so the fills stay apart in greyscale.
FILLS = {
    "convolution": "#8fb8e6",
    "linear": "#d9a0c8",
    "pool": "#f9c784",
    "norm": "#cfe8c4",
    "merge": "#fff3b0",
    "activation": "#f1f1f1",
    "noise": "#ffffff",
    "shape": "#ffffff",
}
DIRECTIONS = {"down": "TB", "up": "BT", "right": "LR", "left": "RL"}
LONGEST_REPEAT = 8
# Laying out more would take minutes, and nobody could read the result.
MOST_BOXES = 1500
# Short panels are stacked, to the height of the first or to this many boxes.
LEAST_COLUMN = 11


class Run(NamedTuple):
    """Steps that stand for `times` copies of themselves, ending in the tensor `output`."""

    boxes: list[list[Step]]
    times: int
    copies: list[Step]


def root_of(network: Network, block: str | None) -> Group:
    """The first call of `block`, or the whole network."""
    calls = [step for step in walk(network.body) if isinstance(step, Group) and step.block]
    first = {call.block: call for call in reversed(calls)}
    if block and block not in first:
        names = [str(name) for name in first]
        raise error("unknown-name", f"{network.name} uses no block {block!r}", hint=suggest(block, names))
    return first[block] if block else network.body


def dot_source(network: Network, depth: int | None = None, block: str | None = None, direction: str = "down") -> str:
    """With no `depth`, a block that is used more than once gets a panel of its own."""
    return _Diagram(network, root_of(network, block), depth, direction).graph.source


def _html(text: str, **font: str) -> str:
    # Graphviz reads \N and the like even in HTML labels, and "]]>" or an entity as markup.
    escaped = escape(text).replace("\\", "\\\\").replace("]", "&#93;")
    attributes = "".join(f' {name.replace("_", "-")}="{value}"' for name, value in font.items())
    return f"<font{attributes}>{escaped}</font>" if font else escaped


class _Diagram:
    def __init__(self, network: Network, root: Group, depth: int | None, direction: str) -> None:
        self.network, self.depth = network, depth
        self.uses = Counter(step.block for step in walk(root) if isinstance(step, Group))
        self.readers = Counter(tensor for layer in layers_of(root) for tensor in layer.operands)
        self.ids = (f"n{number}" for number in count())
        self.forms: dict[Any, int] = {}
        self.form_of: dict[int, int] = {}
        self.graph = Digraph(
            graph_attr={"fontname": FONT, "fontsize": "11", "ranksep": "0.14", "nodesep": "0.25", "pad": "0.15"},
            node_attr={"fontname": FONT, "fontsize": "11", "shape": "box", "height": "0.28", "margin": "0.12,0.04"},
            edge_attr={"fontname": FONT, "fontsize": "9", "fontcolor": "#555555", "arrowsize": "0.55"},
        )
        self.graph.attr(rankdir=DIRECTIONS[direction])
        self.ranks: dict[str, int] = {}  # of each box, from the top of its panel
        self.panels = [root]
        ends = [self._panel(panel) for panel in self.panels]  # drawing one may add more
        column = filled = max(LEAST_COLUMN, self.ranks[ends[0][1]] + 2)
        for (_, above), (start, end) in pairwise(ends):
            height = self.ranks[end] + 2
            if filled + height <= column:
                self.graph.edge(above, start, style="invis")
            filled = filled + height if filled + height <= column else height

    def _panel(self, group: Group) -> tuple[str, str]:
        """Returns the first and the last node."""
        # A panel shows one call of its block, so it says which.
        numbers = ", ".join(f"{name} = {value:g}" for name, value in group.arguments.items() if group.path)
        title = f"<<b>{_html(str(group.block))}</b>" + f"<br/>{_html(numbers, point_size='9')}" * bool(numbers) + ">"
        names = {tensor: name for name, tensor in self.network.inputs.items() if len(group.inputs) > 1}
        with self.graph.subgraph(name=f"cluster_{next(self.ids)}") as panel:
            panel.attr(label=title, fontsize="13", color="#888888", style="rounded", labeljust="c")
            self.nodes = {tensor: self._terminal(panel, tensor, names.get(tensor)) for tensor in group.inputs}
            self.shown = set(group.inputs)
            self._steps(panel, group.steps, 1)
            return self.nodes[group.inputs[0]], self._exit(panel, group.output)

    def _terminal(self, graph: Digraph, tensor: int, title: str | None) -> str:
        name = next(self.ids)
        label = f"{_html(title)}: " if title else ""
        graph.node(name, f"<{label}<i>{self._shape(tensor)}</i>>", shape="plaintext", height="0.2")
        self.ranks[name] = 0
        return name

    def _exit(self, graph: Digraph, tensor: int, title: str | None = None) -> str:
        self.shown.add(tensor)
        self._edge(tensor, name := self._terminal(graph, tensor, title))
        return name

    def _shape(self, tensor: int) -> str:
        return str(self.network.shapes[tensor]).replace("x", "×")

    def _edge(self, tensor: int, target: str) -> None:
        label = "" if tensor in self.shown else f"  {self._shape(tensor)}"
        self.shown.add(tensor)
        self.graph.edge(self.nodes[tensor], target, label=label or None)
        self.ranks[target] = max(self.ranks.get(target, 0), self.ranks[self.nodes[tensor]] + 1)
        if len(self.ranks) > MOST_BOXES:
            message = f"this diagram would have more than the limit of {MOST_BOXES:,} boxes"
            raise error("limit", message, hint="use --depth or --block, or write a .html file")

    def _steps(self, graph: Digraph, steps: tuple[Step, ...], level: int) -> None:
        for run in self._runs(self._boxes(steps)):
            if run.times > 1 and (len(run.boxes) > 1 or self._opens(run.boxes[0][0], level)):
                with graph.subgraph(name=f"cluster_{next(self.ids)}") as frame:
                    frame.attr(label=f"<<b>×{run.times}</b>>", style="dashed,rounded", labeljust="r", fontsize="11")
                    for box in run.boxes:
                        self._box(frame, box, 1, level)
            else:
                for box in run.boxes:
                    self._box(graph, box, run.times, level)
            end = self.nodes[run.boxes[-1][-1].output]
            self.nodes.update(
                (inner.output, end) for step in run.copies for inner in walk(step) if inner.output not in self.nodes
            )

    def _boxes(self, steps: tuple[Step, ...]) -> list[list[Step]]:
        """A norm or an activation shares the box of the layer before it."""
        boxes: list[list[Step]] = []
        for step in steps:
            last = boxes[-1][-1] if boxes else None
            follows = isinstance(last, Layer) and step.inputs == (last.output,) and self.readers[last.output] == 1
            if follows and len(boxes[-1]) < 3 and self._family(step) in ("norm", "activation"):
                boxes[-1].append(step)
            else:
                boxes.append([step])
        return boxes

    def _family(self, step: Step) -> str | None:
        return op_of(step, self.network).family if isinstance(step, Layer) else None

    def _form(self, step: Step) -> int:
        """A number that is equal for steps that would be drawn alike, whatever their input width."""
        if id(step) not in self.form_of:
            layers = list(layers_of(step))
            made = {layer.output: index for index, layer in enumerate(layers)} | {step.inputs[0]: -1}
            parts = [(self._caption(layer), *(made.get(t, ("outer", t)) for t in layer.operands)) for layer in layers]
            self.form_of[id(step)] = self.forms.setdefault(
                (getattr(step, "block", None), type(step) is Output and id(step), *parts), len(self.forms)
            )
        return self.form_of[id(step)]

    def _runs(self, boxes: list[list[Step]]) -> Iterator[Run]:
        forms = [(self.network.shapes[box[-1].output].size, *map(self._form, box)) for box in boxes]

        def repeats(start: int, period: int) -> int:
            end = start + period
            while forms[end : end + period] == forms[start : start + period] and all(
                boxes[i][0].inputs == (boxes[i - 1][-1].output,) for i in range(end, end + period)
            ):
                end += period
            return (end - start) // period

        start = 0
        while start < len(boxes):
            options = (
                (period, repeats(start, period)) for period in range(1, min(LONGEST_REPEAT, len(boxes) - start) + 1)
            )
            period, times = max(options, key=lambda option: option[0] * (option[1] - 1))
            copies = [step for box in boxes[start + period : start + period * times] for step in box]
            yield Run(boxes[start : start + period], times, copies)
            start += period * times

    def _opens(self, step: Step, level: int) -> bool:
        if not isinstance(step, Group):
            return not isinstance(step, Layer)
        if not (step.block or step.labelled):
            return True
        return level < self.depth if self.depth else not step.block or self.uses[step.block] == 1

    def _box(self, graph: Digraph, box: list[Step], times: int, level: int) -> None:
        step = box[0]
        if isinstance(step, Output):
            self._box(graph, [step.step], 1, level)
            self._exit(graph, step.step.output, "in training" if step.only_in_training else step.key)
        elif isinstance(step, Merge):
            for branch in step.branches:
                self._steps(graph, (branch,), level)
            self._node(graph, [step.layer], times)
        elif isinstance(step, Layer) and step.op == "identity":
            self.nodes[step.output] = self.nodes[step.inputs[0]]
            self.shown.add(step.output)
            if len(box) > 1:
                self._node(graph, box[1:], times)
        elif not isinstance(step, Group) or not self._opens(step, level):
            self._node(graph, box, times)
        elif step.block or step.labelled:
            with graph.subgraph(name=f"cluster_{next(self.ids)}") as cluster:
                title = step.path[-1] if step.labelled else str(step.block)
                cluster.attr(label=f"<{_html(title)}>", labeljust="l", fontsize="10", style="rounded", color="#bbbbbb")
                self._steps(cluster, step.steps, level + 1)
        else:
            self._steps(graph, step.steps, level)

    def _node(self, graph: Digraph, box: list[Step], times: int) -> None:
        step, name = box[0], next(self.ids)
        label = _html(" → ".join(map(self._caption, box))) + (f"  <b>×{times}</b>" if times > 1 else "")
        names = [each.path[-1] for each in box if each.labelled and not (isinstance(each, Group) and not each.block)]
        if names:
            note = ", ".join(names) + " (shared)" * step.reused + ", ..." * (times > 1)
            label = f"{_html(note, point_size='9', color='#444444')}<br/>{label}"
        if isinstance(step, Group):
            graph.node(name, f"<{label}>", style="filled", fillcolor="#ffffff", penwidth="1.8")
            if step.block and not self.depth and all(panel.block != step.block for panel in self.panels):
                self.panels.append(step)
        else:
            family = str(self._family(step))
            shape = {"shape": "ellipse", "margin": "0.03,0.02"} if family == "merge" else {}
            graph.node(
                name,
                f"<{label}>",
                style="filled,rounded",
                fillcolor=FILLS.get(family, "#ffffff"),
                penwidth="0.7",
                **shape,
            )
        made = {layer.output for each in box for layer in layers_of(each)}
        outside = [
            *step.inputs,
            *(tensor for layer in layers_of(step) for tensor in layer.operands if tensor not in made),
        ]
        self.ranks[name] = 0
        is_source = isinstance(step, Layer) and not op_of(step, self.network).reads_input
        for tensor in () if is_source else step.operands if isinstance(step, Layer) else dict.fromkeys(outside):
            self._edge(tensor, name)
        self.nodes.update(dict.fromkeys({*made, box[-1].output}, name))
        if self.network.shapes[box[-1].output] == self.network.shapes[step.inputs[0]]:
            self.shown.add(box[-1].output)

    def _caption(self, step: Step) -> str:
        if isinstance(step, Layer):
            return op_of(step, self.network).caption()
        assert isinstance(step, Group)
        if not step.block:
            return step.path[-1]
        numbers = ", ".join(f"{value:g}" for value in step.arguments.values())
        return f"{step.block}({numbers})" if numbers else step.block


def render(source: str, image_format: str) -> bytes:
    """Lay a diagram out as svg, png or pdf."""
    from pygraphviz import AGraph

    graph = AGraph(string=source)
    if image_format == "png":
        graph.graph_attr["dpi"] = "144"
    return graph.draw(format=image_format, prog="dot")
