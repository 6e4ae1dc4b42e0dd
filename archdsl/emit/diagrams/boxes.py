"""The diagram of boxes and arrows. Graphviz lays out each panel alone, and the panels are then packed."""

import json
from collections import Counter
from itertools import count, pairwise
from textwrap import wrap

from graphviz import Digraph

from .drawing import EDGE, INCH, NODE, Arrow, Drawing, Node, Point, cell, graph_of, html, text_node, text_width
from .folding import CLOSED, END, Box, Frame, Item, boxes_in
from .labels import CLEARANCE, Obstacles, along, beside
from .lanes import LANE_WIDTH, corners_in_lane, lanes_of
from .packing import packed
from .panels import Edge, Panel, skips_of
from .wiring import FILLS, WHITE

DIRECTIONS = {"down": "TB", "up": "BT", "right": "LR", "left": "RL"}
PADDING, GAP, BETWEEN_LEGS = 10, 12, 90
TITLE_SIZE = 10  # of a frame
GREY = "#444444"


def dot_source(panels: list[Panel], direction: str | None = None) -> str:
    """The panels with no positions, for editing and for other tools."""
    writer = _Writer(direction or "down", keeps_room=False)
    for panel in panels:
        with writer.graph.subgraph(name=f"cluster_{next(writer.numbers)}") as cluster:
            lines = [f"<b>{html(panel.title)}</b>", *(html(remark, 9, GREY) for remark in panel.remarks)]
            cluster.attr(label=f"<{'<br/>'.join(lines)}>", style="rounded", color="#888888")
            writer.write(cluster, panel, panel.items)
    return writer.graph.source


def boxes_drawing(panels: list[Panel], direction: str | None = None) -> Drawing:
    """With no `direction`, a network with nested skips is a U, and any other runs down."""
    numbers = count()
    names = {box: f"box{next(numbers)}" for panel in panels for box in boxes_in(panel.items)}
    parts = []
    for panel in panels:
        part = None if direction else _u_shaped(panel, names)
        parts.append(_titled(part or _laid_out(panel, panel.items, direction or "down", names), panel))
    whole, bounds = Drawing(), [part.bounds() for part in parts]
    corners = packed([(each.width + GAP, each.height + GAP) for each in bounds])
    for part, each, (x, y) in zip(parts, bounds, corners, strict=True):
        whole.add(part, Point(x - each.left, -y - each.top))
    return whole


def _box_look(box: Box) -> dict[str, str]:
    if box.family == END:
        note = f"{html(box.note)}: " if box.note else ""
        return {"label": f"<{note}<i>{box.title}</i>>", "shape": "plaintext", "height": "0.2"}
    label = html(box.title) + (f"  <b>×{box.times}</b>" if box.times > 1 else "")
    look = {"label": f"<{html(box.note, 9, GREY)}<br/>{label}>" if box.note else f"<{label}>"}
    if box.family == CLOSED:
        return look | {"style": "filled", "fillcolor": WHITE, "penwidth": "1.8"}
    look |= {"style": "filled,rounded", "fillcolor": FILLS.get(box.family, WHITE), "penwidth": "0.7"}
    return look | {"shape": "ellipse", "margin": "0.03,0.02"} if box.family == "merge" else look


def _edge_look(edge: Edge) -> dict[str, str]:
    return {"style": "dotted", "color": "#555555", "arrowhead": "empty"} if edge.only_size else {}


def _edge_label(edge: Edge, center: Point) -> Node:
    return text_node(edge.label, center, 9, "#555555")


def _frame_look(frame: Frame) -> dict[str, str]:
    return (
        {"style": "dashed,rounded", "color": "#555555"} if frame.times > 1 else {"style": "rounded", "color": "#bbbbbb"}
    )


def _frame_title(frame: Frame) -> str:
    return f"{frame.title} ×{frame.times}".strip() if frame.times > 1 else frame.title


def _trunk(edges: list[Edge]) -> set[Edge]:
    """The edges to keep straight: into a box with one input, or whose others are skips and parameters."""
    readers = Counter(edge.source for edge in edges)
    own = [edge for edge in edges if readers[edge.source] == 1 and (edge.source.reads or edge.source.family == END)]
    rivals = Counter(edge.target for edge in own)
    only = {edge for edge in edges if len(edge.target.reads) == 1}
    return only | {edge for edge in own if rivals[edge.target] == 1}


class _Writer:
    """Writes items as DOT. If it `keeps_room`, the text of frames and arrows is a blank, to be filled in later."""

    def __init__(self, direction: str, keeps_room: bool, names: dict[Box, str] | None = None) -> None:
        self.keeps_room, self.is_upright = keeps_room, direction in ("down", "up")
        self.names, self.numbers = names or {}, count()
        self.frames: dict[str, Frame] = {}
        self.edges: list[Edge] = []
        self.lanes: dict[Edge, int] = {}  # the edges that it leaves out
        self.graph = Digraph(node_attr=NODE, edge_attr=EDGE)
        self.graph.attr(rankdir=DIRECTIONS[direction], fontname=NODE["fontname"], ranksep="0.14", nodesep="0.25")

    def write(self, graph: Digraph, panel: Panel, items: list[Item]) -> None:
        self._items(graph, items)
        boxes = dict.fromkeys(boxes_in(items))
        edges = [edge for edge in panel.edges if edge.source in boxes and edge.target in boxes]
        if self.keeps_room:
            self.lanes = lanes_of(list(boxes), edges)
            edges = [edge for edge in edges if edge not in self.lanes]
        # Graphviz doubles its ranks when an edge has a label, so with none the arrows would be stubs.
        length = "1" if any(edge.label for edge in edges) else "2"
        trunk = _trunk(edges)
        for edge in edges:
            layout = {"id": f"edge{len(self.edges)}", "weight": "4" if edge in trunk else "1", "minlen": length}
            label = f"<  {html(edge.label)}  >" if edge.label else None
            if edge.label and self.keeps_room:
                text = _edge_label(edge, 0)
                label = f"<{cell(text.width + 2 * CLEARANCE + 2, text.height)}>"
            self.graph.edge(self.names[edge.source], self.names[edge.target], label, **_edge_look(edge), **layout)
            self.edges.append(edge)
        for box in boxes:  # a parameter goes below what came before it, or its frame would start too early
            before = panel.makers.get(panel.wiring.source(box.layers[0].inputs[0])) if box.layers else None
            if not box.reads and before in boxes:
                self.graph.edge(self.names[before], self.names[box], style="invis")

    def _items(self, graph: Digraph, items: list[Item]) -> None:
        for item in items:
            if isinstance(item, Box):
                graph.node(self.names.setdefault(item, f"box{len(self.names)}"), **_box_look(item))
                continue
            self.frames[name := f"cluster_{next(self.numbers)}"] = item
            label = html(_frame_title(item), TITLE_SIZE)
            if self.keeps_room:  # wide enough for the title to fit on one side of an arrow
                width = (2 if self.is_upright else 1) * (text_width(_frame_title(item), TITLE_SIZE) + 6)
                label = cell(width, 9)
            with graph.subgraph(name=name) as cluster:
                cluster.attr(label=f"<{label}>", labeljust="l", **_frame_look(item))
                self._items(cluster, item.items)


def _point(text: str) -> Point:
    return Point(*map(float, text.split(",")[-2:]))


def _laid_out(panel: Panel, items: list[Item], direction: str, names: dict[Box, str]) -> Drawing:
    writer = _Writer(direction, keeps_room=True, names=names)
    writer.write(writer.graph, panel, items)
    layout = json.loads(graph_of(writer.graph.source).draw(format="json0", prog="dot"))
    objects, drawing = {each["name"]: each for each in layout["objects"]}, Drawing()
    paths = {each.get("id"): each for each in layout.get("edges", [])}
    for box in boxes_in(items):
        found = objects[names[box]]
        size = INCH * float(found["width"]), INCH * float(found["height"])
        drawing.nodes.append(Node(_point(found["pos"]), *size, _box_look(box), names[box]))
    for index, edge in enumerate(writer.edges):
        tip, *curve = map(_point, paths[f"edge{index}"]["pos"].split())
        drawing.arrows.append(Arrow(names[edge.source], names[edge.target], curve, tip, _edge_look(edge)))
    obstacles = Obstacles(drawing)
    for name, frame in writer.frames.items():
        left, bottom, right, top = map(float, objects[name]["bb"].split(","))
        look = {"label": "", **_frame_look(frame)}
        outline = Node(Point(left + right, bottom + top) / 2, right - left, top - bottom, look)
        title = text_node(_frame_title(frame), 0, TITLE_SIZE, is_bold=not frame.title)
        title.center = Point(left + 5 + title.width / 2, _point(objects[name]["lp"]).imag)
        drawing.nodes += [outline, obstacles.place(title, along(outline, title))]
        obstacles.add_outline(outline)
    for index, (edge, arrow) in enumerate(zip(writer.edges, drawing.arrows, strict=True)):
        if edge.label:
            label = _edge_label(edge, _point(paths[f"edge{index}"]["lp"]))
            drawing.nodes.append(obstacles.place(label, beside(arrow, label)))
    if writer.lanes:
        _add_lanes(drawing, writer, obstacles)
    return drawing


def _add_lanes(drawing: Drawing, writer: _Writer, obstacles: Obstacles) -> None:
    """Their labels lie between the panel and the first lane."""
    nodes, bounds = {node.name: node for node in drawing.nodes}, drawing.bounds()
    room = GAP + max(_edge_label(edge, 0).width for edge in writer.lanes)
    for edge, lane in writer.lanes.items():
        source, target = nodes[writer.names[edge.source]], nodes[writer.names[edge.target]]
        corners = corners_in_lane(source, target, bounds, room + LANE_WIDTH * lane, writer.is_upright)
        drawing.arrows.append(arrow := Arrow.through(source.name, target.name, corners, _edge_look(edge)))
        if edge.label:
            on_arrow = corners_in_lane(source, target, bounds, room / 2, writer.is_upright)[2]
            label = _edge_label(edge, 0)
            label.center = on_arrow + (label.height * 0.7j if writer.is_upright else label.width * 0.6)
            drawing.nodes.append(obstacles.place(label, beside(arrow, label)))


def _u_shaped(panel: Panel, names: dict[Box, str]) -> Drawing | None:
    """The way down on the left and the way up on the right, with each skip level between them."""
    skips = skips_of(panel)
    if not skips:
        return None
    places = {box: index for index, item in enumerate(panel.items) for box in boxes_in([item])}
    between = range(places[skips[-1].source], places[skips[-1].target])
    areas = {index: panel.area(panel.items[index].layers[-1].output) for index in between if panel.items[index].layers}
    if not areas:
        return None
    turn = 1 + min(reversed(areas), key=lambda index: areas[index])
    down, up = _laid_out(panel, panel.items[:turn], "down", names), _laid_out(panel, panel.items[turn:], "up", names)
    nodes = {node.name: node for node in down.nodes + up.nodes}
    rungs = [(nodes[names[skip.source]], nodes[names[skip.target]]) for skip in skips]
    offset = Point(
        down.bounds().right + BETWEEN_LEGS - up.bounds().left, (rungs[0][0].center - rungs[0][1].center).imag
    )
    up.move(lambda point: point + offset)
    for above, rung in pairwise(rungs):
        drop = (rung[0].center - rung[1].center).imag
        side = 0 if drop > 0 else 1
        if not _stretched((down, up)[side], above[side], rung[side], abs(drop)):
            return None
    crossing = [edge for edge in panel.edges if places[edge.source] < turn <= places[edge.target]]
    links = _crossings(crossing, names, down, up)
    down.add(up)
    for arrow in links.arrows:
        others = [node for node in down.nodes if node.look["label"] and node.name not in (arrow.tail, arrow.head)]
        if any(node.holds(point) for point in arrow.points() for node in others):
            return None
    down.add(links)
    return down


def _stretched(leg: Drawing, above: Node, node: Node, drop: float) -> bool:
    """Lower `node` and all below it, by a cut under `above` that passes through no box and the fewest frames."""
    cuts = {
        y: [other for other in leg.nodes if other.bottom < y < other.top]
        for y in (each.top + 1 for each in leg.nodes)
        if node.top < y < above.bottom
    }
    clear = [y for y, cut in cuts.items() if not any(other.look["label"] for other in cut)]
    if not clear:
        return False
    cut = min(clear, key=lambda y: len(cuts[y]))
    heads = [arrow.tip - arrow.curve[-1] for arrow in leg.arrows]
    leg.move(lambda point: point - drop * 1j if point.imag < cut else point)
    for arrow, head in zip(leg.arrows, heads, strict=True):  # the cut may have passed through an arrowhead
        arrow.curve[-1] = arrow.tip - head
    return True


def _crossings(edges: list[Edge], names: dict[Box, str], down: Drawing, up: Drawing) -> Drawing:
    nodes = {node.name: node for node in down.nodes + up.nodes}
    left, right, links = down.bounds(), up.bounds(), Drawing()
    lowest = [min((node for node in leg.nodes if node.name), key=lambda node: node.bottom) for leg in (down, up)]
    for edge in edges:
        source, target = nodes[names[edge.source]], nodes[names[edge.target]]
        start, end = Point(source.right, source.center.imag), Point(target.left, target.center.imag)
        label_at = Point((left.right + right.left) / 2, start.imag + 8)
        if [source, target] == lowest:
            floor = min(left.bottom, right.bottom) - 20
            start, end = Point(source.center.real, source.bottom), Point(target.center.real, target.bottom)
            corners, label_at = [Point(start.real, floor), Point(end.real, floor)], Point(label_at.real, floor + 8)
        elif abs(start.imag - end.imag) < 1:
            corners = []
        else:
            start += 4j if end.imag > start.imag else -4j  # clear of the skip from the same box
            corners = [Point(left.right + 12, start.imag), Point(left.right + 12, end.imag)]
            label_at = Point(label_at.real, end.imag + 8)
        links.arrows.append(Arrow.through(source.name, target.name, [start, *corners, end], _edge_look(edge)))
        if edge.label:
            links.nodes.append(_edge_label(edge, label_at))
    return links


def _titled(drawing: Drawing, panel: Panel) -> Drawing:
    inner = drawing.bounds()
    remarks = [
        line for remark in panel.remarks for line in wrap(remark, max(28, int(inner.width / text_width("n", 9))))
    ]
    for index, line in enumerate(reversed(remarks)):
        drawing.nodes.append(text_node(line, Point(inner.center.real, inner.top + 10 + 12 * index), 9, GREY))
    at = Point(inner.center.real, inner.top + 13 + 12 * len(remarks))
    drawing.nodes.append(text_node(panel.title, at, 13, is_bold=True))
    outer, look = drawing.bounds(), {"label": "", "style": "rounded", "color": "#888888"}
    drawing.nodes.insert(0, Node(outer.center, outer.width + 2 * PADDING, outer.height + 2 * PADDING, look))
    return drawing
